"""The target's answers with what it thought at each token, kept on disk in shards. It needs no torch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from foredraft.engine.errors import InputError

FORMAT, VERSION = "foredraft-head-corpus", 2
CHOICES = 8
"""How many of the target's best tokens are kept at each position."""
LARGEST = 6e4
"""States are kept in 16 bits, so larger values are clipped to this."""


class RecordedAnswer(NamedTuple):
    """One request of a shard."""

    tokens: np.ndarray
    hidden: np.ndarray
    choices: np.ndarray
    scores: np.ndarray
    middle: np.ndarray

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)


@dataclass
class Shard:
    """Some finished requests. A row is a generated token; the rows of each request are side by side."""

    tokens: np.ndarray  # int32 [all their tokens, prompts too]
    sizes: np.ndarray  # [requests, 2]: prompt tokens, generated tokens
    hidden: np.ndarray  # float16 [rows, hidden]: the state that the token was chosen from
    choices: np.ndarray  # int32 [rows, CHOICES]: the best tokens there, best first
    scores: np.ndarray  # float16 [rows, CHOICES]: their logits, less the best one
    middle: np.ndarray  # float16 [rows, hidden]: what entered the middle layer there; [rows, 0] if that is unknown

    @classmethod
    def of(cls, answers: Sequence[RecordedAnswer]) -> Shard:
        sizes = np.array([(len(each.tokens) - len(each.hidden), len(each.hidden)) for each in answers], np.int64)
        tokens, *rows = map(np.concatenate, zip(*answers, strict=True))
        return cls(tokens, sizes, *rows)

    def answers(self) -> list[RecordedAnswer]:
        texts, ends = np.split(self.tokens, self.sizes.sum(1).cumsum()[:-1]), self.sizes[:-1, 1].cumsum()
        rows = (np.split(array, ends) for array in (self.hidden, self.choices, self.scores, self.middle))
        return list(map(RecordedAnswer, texts, *rows))

    def to_bytes(self) -> bytes:
        return save(vars(self), {"format": FORMAT, "version": str(VERSION)})

    @classmethod
    def load(cls, path: Path) -> Shard:
        try:
            with safe_open(path, "np") as file:
                about = file.metadata() or {}
                if about.get("format") == FORMAT and about.get("version") not in ("1", str(VERSION)):
                    raise InputError(f"{path} has format version {about.get('version')}; upgrade Foredraft to read it")
                arrays = {name: file.get_tensor(name) for name in ("tokens", "sizes", "hidden", "choices", "scores")}
                middle = arrays["hidden"][:, :0] if about.get("version") == "1" else file.get_tensor("middle")
                return cls(**arrays, middle=middle)
        except SafetensorError:
            raise InputError(f"{path} is truncated or not training text; delete it") from None


def read_answers(paths: Iterable[Path]) -> Iterator[RecordedAnswer]:
    """Passes over a shard that is gone, since a recording deletes its oldest while a head learns from it."""
    for path in paths:
        with suppress(FileNotFoundError):
            yield from Shard.load(path).answers()
