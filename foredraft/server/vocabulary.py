"""The bytes of each token, which grammars and logprobs both need."""

from __future__ import annotations

import threading

from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer

from foredraft.api.engine import Engine
from foredraft.engine.errors import InputError


class Vocabulary:
    """Built on first use, since that takes up to a second and most requests don't need it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._table: LLTokenizer | str | None = None  # or why there is none

    def table(self) -> LLTokenizer:
        table = self._built()
        if isinstance(table, str):
            raise InputError(f"this model's tokenizer can't follow a grammar: {table}")
        return table

    def bytes_of(self, token: int) -> bytes:
        table = self._built()
        if isinstance(table, str) or table.is_special_token(token):
            known = token < len(self._engine.tokenizer)  # models pad their vocabularies
            return self._engine.tokenizer.decode([token]).encode() if known else b""
        return table.decode_bytes([token])

    def _built(self) -> LLTokenizer | str:
        with self._lock:
            if self._table is None:
                self._table = self._build()
            return self._table

    def _build(self) -> LLTokenizer | str:
        engine = self._engine
        if not engine.end_tokens:
            return "it has no end token"
        size = max(engine.backend.vocab_size, len(engine.tokenizer))
        try:
            return from_tokenizer(engine.tokenizer, size, sorted(engine.end_tokens))
        except ValueError as error:
            return str(error)
