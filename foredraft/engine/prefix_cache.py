"""Keeps the caches of past requests, so that a prompt that starts alike skips that prefill."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.engine.backend import Backend, Cache


@dataclass(eq=False, slots=True)
class _Entry:
    tokens: list[int]
    salt: str
    cache: Cache
    size: int


class PrefixCache:
    """A least-recently-used set of forks, bounded in bytes.

    Each entry is counted whole, even where forks share memory, so `size` is an upper bound.
    """

    def __init__(self, backend: Backend, max_bytes: int) -> None:
        self.backend, self.max_bytes = backend, max_bytes
        self._entries: list[_Entry] = []  # the most recently used last

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self._entries)

    def find(self, tokens: Sequence[int], salt: str = "") -> Cache | None:
        """A new cache that holds the longest stored prefix of `tokens`."""
        matches = [(shared_length(e.tokens, tokens), e) for e in self._entries if e.salt == salt]
        length, entry = max(matches, key=lambda match: match[0], default=(0, None))
        if entry is None or length == 0:
            return None
        self._entries.remove(entry)
        self._entries.append(entry)
        return self.backend.fork(entry.cache, length)

    def store(self, tokens: Sequence[int], cache: Cache, salt: str = "") -> None:
        """Remember a fork of `cache`, which holds a prefix of `tokens`."""
        tokens = list(tokens[: cache.length])
        if not tokens or self.backend.cache_bytes(cache)[0] > self.max_bytes:
            return
        for entry in [entry for entry in self._entries if entry.salt == salt]:
            shared = shared_length(entry.tokens, tokens)
            if shared == len(tokens):
                return
            if shared == len(entry.tokens):
                self._drop(entry)
        fork = self.backend.fork(cache, len(tokens))
        self._entries.append(_Entry(tokens[: fork.length], salt, fork, self.backend.cache_bytes(fork)[1]))
        while self.size > self.max_bytes:
            self._drop(self._entries[0])

    def clear(self) -> None:
        while self._entries:
            self._drop(self._entries[0])

    def _drop(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        self.backend.close(entry.cache)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the longest common prefix."""
    for length, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return length
    return min(len(first), len(second))
