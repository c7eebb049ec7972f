"""The KV cache of a published head, whose rows are made from the target's hidden states."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch.nn.functional as F
from torch import Tensor

from foredraft.engine.arrays import memory_errors, to_torch
from foredraft.engine.backend import Cache
from foredraft.engine.drafter import CachedTokens
from foredraft.engine.request import Request

_BACKLOG = 32
"""The most rows that wait for their keys and values. Making many at once is faster, but waiting takes more memory."""


class Context(Cache):
    """One request's rows: `length` that have keys and values, then unread ones with only the target's states."""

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


Kind = TypeVar("Kind", bound=Context)


class Contexts(dict[Request, Kind]):
    """Each request's context, which is opened when it is first asked for."""

    def __init__(self, open_context: Callable[[], Kind]) -> None:
        self._open = open_context

    def __missing__(self, request: Request) -> Kind:
        return self.setdefault(request, self._open())

    def add(self, added: Sequence[CachedTokens], read: Callable[[list[Request]], None]) -> None:
        """Store the target's states, and call `read` for the requests whose unread rows shouldn't wait for a draft.

        So a prompt is read along with the target's prefill.
        """
        due = []
        for each in added:
            context = self[each.request]
            context.add(each.start, to_torch(each.states))
            if each.start < each.request.prompt_size or len(context.states) > _BACKLOG:
                due.append(each.request)
        try:
            read(due)
        except memory_errors():  # these requests start again, and the head attends only to their later tokens
            for request in due:
                del self[request]

    def release(self, request: Request, *, lookahead: int = 0) -> None:
        """Forget a request that has ended or lost its cache.

        After a rewind the earlier rows stay, since the target won't show their states again. `lookahead` is how many
        later tokens a row depends on.
        """
        if request.finish_reason or request.cache is None:
            self.pop(request, None)
        elif request in self:
            self[request].forget(request.cache.length - lookahead)


def with_rows(kv: Tensor, start: int, entries: Tensor) -> Tensor:
    """`kv` with [rows, 2, kv_heads, head_dim] written from the row `start` on. If they don't fit, a larger copy."""
    end = start + len(entries)
    if end > (capacity := kv.shape[2]):
        kv = F.pad(kv, (0, 0, 0, end + end // 4 + 32 - capacity))
    kv[:, :, start:end] = entries.permute(1, 2, 0, 3)
    return kv
