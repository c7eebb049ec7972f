"""Drafts with a published EAGLE-3 head (arXiv 2503.01840)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from foredraft.candidates.neural import FeatureDrafter, PendingTree
from foredraft.candidates.published.context import BACKLOG
from foredraft.candidates.published.eagle3_config import Eagle3Config
from foredraft.candidates.published.eagle3_network import Eagle3Network, TreeContext
from foredraft.candidates.published.file import PublishedFile
from foredraft.candidates.published.parts import Parts, check_dtype
from foredraft.engine.arrays import memory_errors, to_torch
from foredraft.engine.backend import Feed
from foredraft.engine.drafter import CachedTokens
from foredraft.engine.guesser import Cost
from foredraft.engine.request import Request
from foredraft.engine.target import Target


class Eagle3Drafter(FeatureDrafter):
    """It attends to the tokens whose states it was shown: not to those that a request's cache came with."""

    name = "head"
    cost = Cost("pass", max_tokens=8, min_confidence=0.1)
    logit_error = 1.0  # it is trained on the target's distributions
    backend: Eagle3Network

    def __init__(self, source: Any, dtype: str = "int8") -> None:
        """`source` is the head's folder, or the head as a transformers model."""
        super().__init__()
        check_dtype(dtype)
        self._file, self.dtype = PublishedFile(Eagle3Config, source), dtype
        self._contexts: dict[Request, TreeContext] = {}

    def bind(self, target: Target) -> None:
        self.wants_layers = self._file.layers_in(target.backend)
        self.backend = Eagle3Network(Parts(self._file, target.backend, self.dtype))
        self.vocab_size = self.input_size = target.backend.vocab_size

    def observe_cached(self, added: Sequence[CachedTokens]) -> None:
        feeds = []
        for each in added:
            request, context = each.request, self._context(each.request)
            context.add(each.start, to_torch(each.states))
            # A prompt is read along with the target's prefill. The last row waits: it is the next tree's root.
            if len(context.states) > (1 if each.start < request.prompt_size else BACKLOG):
                feeds.append(Feed(context, _next_tokens(request, context)[:-1], outputs=0))
        try:
            if feeds:
                self.backend.forward(feeds)
        except memory_errors():  # it can draft from what comes later
            for each in added:
                del self._contexts[each.request]

    def release(self, request: Request) -> None:
        if request.finish_reason or request.cache is None:
            self._contexts.pop(request, None)
        else:  # only rewound, and the states of its prompt won't be shown again
            self._context(request).forget(request.cache.length - 1)

    def open_tree(self, request: Request) -> PendingTree | None:
        context = self._context(request)
        if context.unread[-1:] != [len(request.tokens) - 2]:  # it hasn't seen the state that the root came from
            return None
        return PendingTree(context, _next_tokens(request, context))

    def _context(self, request: Request) -> TreeContext:
        if request not in self._contexts:
            self._contexts[request] = self.backend.open()
        return self._contexts[request]


def _next_tokens(request: Request, context: TreeContext) -> list[int]:
    """The token that each unread row is paired with."""
    return [request.tokens[position + 1] for position in context.unread]
