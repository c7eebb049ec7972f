"""One store for the keys and values of all sequences, a slot for each token.

A sequence is a list of slots, so that keeping a path, cropping and forking move no tensor. A pass
gathers its batch from the pool, which copies no more than transformers' own cache does to append.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

ZEROS, TRASH = 0, 1
"""Padding is read from the first of these slots, and written to the second."""

NO_SLOTS = np.empty(0, np.int64)


class Pool:
    def __init__(self) -> None:
        self._owners = np.ones(2, np.int32)  # how many sequences hold each slot
        self._stores: dict[tuple[int, int], Tensor] = {}  # (layer, keys or values) -> [slots, heads, head_dim]

    @property
    def slots_in_use(self) -> int:
        return int(np.count_nonzero(self._owners)) - 2

    @property
    def slot_bytes(self) -> int:
        return sum(store.nbytes // len(store) for store in self._stores.values())

    def take(self, count: int) -> np.ndarray:
        """The lowest free slots, so that a lone sequence lies in one piece."""
        free = np.flatnonzero(self._owners == 0)
        if len(free) < count:
            more = count - len(free) + max(len(self._owners) // 4, 256)
            self._owners = np.concatenate([self._owners, np.zeros(more, np.int32)])
            free = np.flatnonzero(self._owners == 0)
        self._owners[free[:count]] = 1
        return free[:count].copy()

    def share(self, slots: np.ndarray) -> None:
        self._owners[slots] += 1

    def release(self, slots: np.ndarray) -> None:
        self._owners[slots] -= 1

    def trim(self) -> None:
        """Give back the memory above the last slot in use, if that is most of it."""
        top = int(np.flatnonzero(self._owners)[-1]) + 1
        if top == 2:
            self._stores.clear()
        elif top > len(self._owners) // 4:
            return
        self._owners = self._owners[:top].copy()  # a store follows when it is next used

    def store(self, layer: int, half: int, like: Tensor) -> Tensor:
        """A layer's keys (half 0) or values, with room for every slot. `like` is [tokens, heads, head_dim]."""
        old, size = self._stores.get((layer, half)), len(self._owners)
        # Passes in and out of autocast bring different dtypes, and the store must round neither.
        dtype = like.dtype if old is None or old.dtype == like.dtype else torch.promote_types(old.dtype, like.dtype)
        if old is not None and len(old) == size and old.dtype == dtype:
            return old
        with torch.inference_mode(False):  # it may outlive a caller's inference mode
            new = torch.empty(size, *like.shape[1:], dtype=dtype, device=like.device)
        if old is None:
            new[ZEROS] = 0
        else:
            new[: len(old)] = old[:size]
        self._stores[layer, half] = new
        return new

    def read(self, slots: np.ndarray, half: int) -> list[Tensor]:
        """[heads, tokens, head_dim] for each layer."""
        index = Index(slots)
        return [index.read(store).transpose(0, 1) for (_, h), store in sorted(self._stores.items()) if h == half]


class Index:
    """Slots, as an index into stores on any device."""

    def __init__(self, slots: np.ndarray) -> None:
        self._slots = slots = slots.reshape(-1)
        in_one_piece = len(slots) and slots[-1] - slots[0] == len(slots) - 1 and (slots[1:] > slots[:-1]).all()
        self._run = slice(int(slots[0]), int(slots[-1]) + 1) if in_one_piece else None
        self._copies: dict[torch.device, Tensor] = {}

    def read(self, store: Tensor) -> Tensor:
        return store[self._run] if self._run else store.index_select(0, self._on(store.device))

    def write(self, store: Tensor, states: Tensor) -> None:
        if self._run:
            store[self._run] = states
        else:
            store.index_copy_(0, self._on(store.device), states.to(store))

    def _on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = torch.from_numpy(np.ascontiguousarray(self._slots)).to(device)
        return self._copies[device]


class PoolLayer(DynamicLayer):
    """What a model's layer takes for its cache, during one pass."""

    def __init__(self, pool: Pool, layer: int, window: int | None, past: int, write: Index, read: Index, skip: int):
        super().__init__()
        self.pool, self.layer, self.past, self.write, self.read, self.skip = pool, layer, past, write, read, skip
        self.is_sliding, self.sliding_window, self.is_initialized = window is not None, window, past > 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Sequence[Tensor]:
        return self._exchange(0, key_states), self._exchange(1, value_states)

    def _exchange(self, half: int, states: Tensor) -> Tensor:
        batch, heads, _, size = states.shape
        new = states.transpose(1, 2).reshape(-1, heads, size)
        store = self.pool.store(self.layer, half, new)
        self.write.write(store, new)
        columns = self.read.read(store).to(states.dtype)
        return columns.view(batch, -1, heads, size).transpose(1, 2)  # [batch, heads, columns, size]

    def get_seq_length(self) -> int:
        return self.past

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.past - self.skip + query_length, self.skip
