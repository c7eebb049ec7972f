"""Runs a small transformers model as a draft network, whose inputs are vectors and not tokens."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count, islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from foredraft.engine.arrays import Array, to_numpy, to_torch
from foredraft.engine.backend import Cache, Feed
from foredraft.engine.capabilities import Linear
from foredraft.engine.output import Output
from foredraft.kernels.transformers.architectures import Architecture
from foredraft.kernels.transformers.pooled import PooledRunner


class DraftLayers:
    """It takes over the model's embedding, and needs a model that verifies trees."""

    def __init__(self, model: Any) -> None:
        self._embedding = model.get_input_embeddings()
        self._runner = PooledRunner(model, Architecture.of(model), trees=True)
        self.pool = self._runner.pool

    def open(self) -> Cache:
        return self._runner.open(None)

    @torch.no_grad()
    def forward_vectors(self, feeds: Sequence[Feed], vectors: np.ndarray) -> Output:
        """The vectors become the embedding for this pass, and each row's token is its number."""
        self._embedding.weight = torch.nn.Parameter(to_torch(vectors).to(self._embedding.weight), requires_grad=False)
        rows = count()
        numbered = [
            Feed(f.cache, [*islice(rows, len(f.tokens))], [*islice(rows, len(f.nodes))], f.parents, f.outputs)
            for f in feeds
        ]
        logits, hidden, _ = zip(*self._runner.forward(numbered, True, ()), strict=True)
        return Output(torch.cat(logits).float(), to_numpy(torch.cat(hidden).float()))

    def keep(self, cache: Any, path: Sequence[int]) -> None:
        self._runner.select(cache, cache.length, path)
        cache.cut(cache.length, path)

    def close(self, cache: Any) -> None:
        self._runner.close(cache)

    def linear(self, weight: Array, *, dtype: str) -> Linear:
        """Like the layers, it is in the model's dtype whatever `dtype` says: there are no low-bit kernels here."""
        matrix = to_torch(weight).to(self._embedding.weight)
        return lambda rows: F.linear(to_torch(rows).to(matrix), matrix).float()
