"""Chains on a transformers model, a cache for each sequence."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch

from foredraft.engine.backend import Backend, Cache, Feed, Output


class _Cache(Cache):
    past: Any = None
    pending = 0


class TransformersBackend(Backend):
    name = "transformers"
    drafting = "chain"

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.vocab_size = model.config.vocab_size
        self.context_limit = model.config.max_position_embeddings

    def open(self, source: Any = None) -> Cache:
        return _Cache()

    @torch.no_grad()
    def forward(self, feeds: Sequence[Feed], *, hidden: bool = False) -> Output:
        logits, states = [], []
        for feed in feeds:
            cache: Any = feed.cache
            ids = torch.tensor([[*feed.tokens, *feed.nodes]], device=self.model.device)
            out = self.model(ids, past_key_values=cache.past, use_cache=True, output_hidden_states=hidden)
            cache.past = out.get("cache", out.get("past_key_values"))
            cache.length += len(feed.tokens)
            cache.pending += len(feed.nodes)
            first = ids.shape[1] - feed.outputs
            logits.append(out.logits[0, first:].float())
            if hidden:
                states.append(out.hidden_states[-1][0, first:].float())
        return Output(torch.cat(logits), torch.cat(states) if hidden else None)

    def keep(self, cache: Any, path: Sequence[int]) -> None:
        self.crop(cache, cache.length + len(path))

    def crop(self, cache: Any, length: int) -> None:
        if extra := cache.length + cache.pending - length:
            cache.past.crop(-extra)
        cache.length, cache.pending = length, 0

    def fork(self, cache: Cache, length: int) -> Cache:
        fork = copy.deepcopy(cache)
        self.crop(fork, length)
        return fork

    def close(self, cache: Any) -> None:
        cache.past = None

    def cache_bytes(self, cache: Any) -> tuple[int, int]:
        size = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.past.layers) if cache.past else 0
        return size, size
