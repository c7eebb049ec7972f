"""The KV cache of a published head, whose rows are made from the target's hidden states."""

from __future__ import annotations

from bisect import bisect_left

import torch.nn.functional as F
from torch import Tensor

from foredraft.engine.backend import Cache

BACKLOG = 32
"""The most unread rows. Reading many at once is cheap, but their states are larger than their keys."""


class Context(Cache):
    """One request's rows: `length` that have keys and values, then those that only have the target's states."""

    def __init__(self, layers: list[Tensor]) -> None:
        self._layers = layers  # each [2, kv_heads, capacity, head_dim]: keys and values of the rows, then of guesses
        self.positions: list[int] = []
        """Of all the rows, rising. There are gaps where the target's states were never seen."""
        self.states: list[Tensor] = []
        """For each row after the first `length`, [layers read * target hidden]."""

    @property
    def unread(self) -> list[int]:
        return self.positions[self.length :]

    def add(self, start: int, states: Tensor) -> None:
        self.forget(start)
        self.positions += range(start, start + len(states))
        self.states += states.unbind()

    def forget(self, position: int) -> None:
        """Drop the rows from this position on."""
        count = self.rows_before(position)
        self.length = min(self.length, count)
        del self.positions[count:], self.states[count - self.length :]

    def rows_before(self, position: int) -> int:
        return bisect_left(self.positions, position)

    def mark_read(self, count: int) -> None:
        """The first `count` unread rows now have keys and values."""
        self.length += count
        del self.states[:count]

    def write(self, layer: int, start: int, entries: Tensor) -> Tensor:
        """Put [rows, 2, kv_heads, head_dim] in a layer from the row `start` on, and give all rows up to their end."""
        self._layers[layer] = kv = with_rows(self._layers[layer], start, entries)
        return kv[:, :, : start + len(entries)]


def with_rows(kv: Tensor, start: int, entries: Tensor) -> Tensor:
    """`kv` with [rows, 2, kv_heads, head_dim] written from the row `start` on. If they don't fit, a larger copy."""
    end = start + len(entries)
    if end > (capacity := kv.shape[2]):
        kv = F.pad(kv, (0, 0, 0, end + end // 4 + 32 - capacity))
    kv[:, :, start:end] = entries.permute(1, 2, 0, 3)
    return kv
