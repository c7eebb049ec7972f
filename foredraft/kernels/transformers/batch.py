"""Lays ragged rows out as the rectangle that a transformers model takes.

    row 0:  . . . p p p | n n n n        p: cached tokens, pushed right
    row 1:  p p p p p p | n . . .        n: new tokens, pushed left

No row has a hole in it, so a model that measures distance in columns still measures it right.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from foredraft.kernels.transformers.pool import TRASH, ZEROS, Index, Pool, PoolLayer

_CHEAP_PADDING = 32  # tokens of padding in a row that cost less than a second pass


@dataclass(slots=True)
class Row:
    """One sequence's part of a pass. Its last `len(parents)` tokens, cached or new, are a tree's nodes."""

    past: np.ndarray
    tokens: Sequence[int]
    slots: np.ndarray
    """Where the new tokens' keys and values go."""
    parents: Sequence[int]
    outputs: int
    offset: int = 0
    """Added to every position."""

    @property
    def size(self) -> int:
        return len(self.past) + len(self.tokens)

    @property
    def committed(self) -> int:
        return self.size - len(self.parents)

    @property
    def branches(self) -> bool:
        return any(parent != node - 1 for node, parent in enumerate(self.parents))

    def positions(self) -> np.ndarray:
        """Of all its tokens, cached and new."""
        positions = np.arange(self.size)
        first = self.committed
        for node, parent in enumerate(self.parents):
            positions[first + node] = positions[first + parent] + 1 if parent >= 0 else first
        return positions

    def visible(self) -> np.ndarray:
        """[new, size]: a token sees those before it, and a node only its ancestors among the nodes."""
        nodes, new = len(self.parents), len(self.tokens)
        ancestors = np.eye(nodes, dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent >= 0:
                ancestors[node] |= ancestors[parent]
        visible = np.tri(new, self.size, len(self.past), dtype=bool)
        if count := min(nodes, new):
            visible[-count:, -nodes:] = ancestors[-count:]
        return visible


def split(rows: Sequence[Row], max_columns: int) -> list[list[int]]:
    """Groups of rows to run together: a prompt must not pad a batch of single tokens to its length."""
    groups: list[list[int]] = []
    width = past = 0
    for place in sorted(range(len(rows)), key=lambda place: -len(rows[place].tokens)):
        new, old = len(rows[place].tokens), len(rows[place].past)
        if not groups or width - new > max(new, _CHEAP_PADDING) or max(past, old) + width > max_columns:
            groups.append([])
            width, past = new, 0
        groups[-1].append(place)
        past = max(past, old)
    return [sorted(group) for group in groups]


class Batch:
    def __init__(self, rows: Sequence[Row], device: torch.device) -> None:
        self.rows, self.device = rows, device
        self.past, self.width = max(len(row.past) for row in rows), max(len(row.tokens) for row in rows)
        self._slots = np.full((len(rows), self.past + self.width), ZEROS)
        inputs = np.empty((2, len(rows), self.width), np.int64)
        for place, row in enumerate(rows):
            new = len(row.tokens)
            self._slots[place, self.past - len(row.past) : self.past] = row.past
            self._slots[place, self.past : self.past + new] = row.slots
            inputs[0, place, :new], inputs[1, place, :new] = row.tokens, row.positions()[-new:] + row.offset
            inputs[:, place, new:] = inputs[:, place, new - 1 : new]  # padding repeats what is known to be in range
        self.tokens, self.positions = torch.from_numpy(inputs).to(device)  # [rows, width] each
        self.branches = any(row.branches for row in rows)

    def cache(self, pool: Pool, windows: Sequence[int | None]) -> Cache:
        new = self._slots[:, self.past :]
        write = Index(np.where(new == ZEROS, TRASH, new))
        skips = {window: self._skip(window) for window in set(windows)}
        reads = {window: (Index(self._slots[:, skip:]), skip) for window, skip in skips.items()}
        return Cache([PoolLayer(pool, i, window, self.past, write, *reads[window]) for i, window in enumerate(windows)])

    def _skip(self, window: int | None) -> int:
        """How many columns at the left no new token can see."""
        if window is None:
            return 0
        cached_nodes = max(len(row.parents) - len(row.tokens) for row in self.rows) if self.branches else 0
        return max(self.past - max(cached_nodes, 0) - window + 1, 0)

    def mask(self, windows: Sequence[int | None], dtype: torch.dtype) -> Tensor | dict[str, Tensor] | None:
        """The least that tells the model what each token sees: nothing, the padding, or the whole tree."""
        if self.branches:
            masks = {
                "sliding_attention" if window else "full_attention": self._tree_mask(window, dtype)
                for window in set(windows)
            }
            return masks if len(masks) > 1 else masks.popitem()[1]
        starts = np.array([self.past - len(row.past) for row in self.rows])
        if not starts.any():
            return None
        return torch.from_numpy((np.arange(self.past + self.width) >= starts[:, None]).astype(np.int64)).to(self.device)

    def _tree_mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        hidden = np.ones((len(self.rows), 1, self.width, self.past + self.width), bool)
        for place, row in enumerate(self.rows):
            new, visible = len(row.tokens), row.visible()
            if window:
                positions = row.positions()
                visible &= positions > positions[-new:, None] - window
            hidden[place, 0, :new, self.past - len(row.past) : self.past + new] = ~visible
            hidden[place, 0, new:, self.past] = False  # padding must see something, or its softmax is NaN
        blocked = torch.from_numpy(hidden[..., self._skip(window) :]).to(self.device)
        # Additive, since eager attention adds whatever it is given.
        return torch.zeros(blocked.shape, dtype=dtype, device=self.device).masked_fill_(blocked, torch.finfo(dtype).min)

    def output_columns(self) -> list[int]:
        """The columns in which some row wants logits; at least one."""
        wanted = {column for row in self.rows for column in range(len(row.tokens) - row.outputs, len(row.tokens))}
        return sorted(wanted) or [self.width - 1]

    def outputs(self, states: Tensor) -> list[Tensor]:
        """Each row's part of [rows, width or output columns, size]."""
        columns = range(self.width) if states.shape[1] == self.width else self.output_columns()
        ends = [columns.index(len(row.tokens) - 1) + 1 if row.outputs else 0 for row in self.rows]
        return [states[place, end - self.rows[place].outputs : end] for place, end in enumerate(ends)]
