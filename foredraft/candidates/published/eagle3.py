"""Drafts with a published EAGLE-3 head (arXiv 2503.01840)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from foredraft.candidates.neural import FeatureDrafter, PendingTree
from foredraft.candidates.published.context import Contexts
from foredraft.candidates.published.eagle3_config import Eagle3Config
from foredraft.candidates.published.eagle3_network import Eagle3Network, TreeContext
from foredraft.candidates.published.file import PublishedFile
from foredraft.candidates.published.parts import Parts, check_dtype
from foredraft.engine.backend import Feed
from foredraft.engine.drafter import CachedTokens
from foredraft.engine.guesser import Cost
from foredraft.engine.request import Request
from foredraft.engine.target import Target


class Eagle3Drafter(FeatureDrafter):
    """It attends only to tokens whose hidden states it was shown, which leaves out a prefix-cache hit."""

    name = "head"
    cost = Cost("pass", max_tokens=8, min_confidence=0.1)
    logit_error = 1.0  # it is trained on the target's distributions
    backend: Eagle3Network

    def __init__(self, source: Any, dtype: str = "int8") -> None:
        """`source` is the head's folder, or the head as a transformers model."""
        super().__init__()
        check_dtype(dtype)
        self._file, self.dtype = PublishedFile(Eagle3Config, source), dtype

    def bind(self, target: Target) -> None:
        self.wants_layers = self._file.layers_in(target.backend)
        with self._file.named():
            self.backend = Eagle3Network(Parts(self._file, target.backend, self.dtype))
        self._contexts = Contexts(self.backend.open)
        self.vocab_size = self.input_size = target.backend.vocab_size

    def observe_cached(self, added: Sequence[CachedTokens]) -> None:
        self._contexts.add(added, self._read)

    def release(self, request: Request) -> None:
        self._contexts.release(request, lookahead=1)  # a row is paired with the next token

    def open_tree(self, request: Request) -> PendingTree | None:
        context = self._contexts[request]
        if context.unread[-1:] != [len(request.tokens) - 2]:  # it hasn't seen the state that the root came from
            return None
        return PendingTree(context, _next_tokens(request, context))

    def _read(self, requests: Sequence[Request]) -> None:
        """Give keys and values to all unread rows but the last, which waits to be the next tree's root."""
        pairs = [(request, self._contexts[request]) for request in requests]
        feeds = [Feed(context, _next_tokens(request, context)[:-1], outputs=0) for request, context in pairs]
        if feeds := [feed for feed in feeds if feed.tokens]:
            self.backend.forward(feeds)


def _next_tokens(request: Request, context: TreeContext) -> list[int]:
    """The token that each unread row is paired with."""
    return [request.tokens[position + 1] for position in context.unread]
