"""How much of the cache limit a sequence takes."""

from __future__ import annotations

from dataclasses import dataclass

from foredraft.api.engine import Engine, Options
from foredraft.engine.backend import Feed
from foredraft.engine.errors import InputError
from foredraft.engine.request import Request

_SLACK = 64  # tokens: a step's drafted nodes, and the unfilled end of a page
_PROBE = 2


@dataclass(frozen=True)
class Room:
    """A cache's size is `base + per_token * tokens` bytes."""

    limit: int
    base: int
    per_token: int

    @classmethod
    def measure(cls, engine: Engine, limit: int) -> Room:
        backend, sizes = engine.backend, []
        with backend.lock:
            cache = backend.open(engine.request([0], Options()).source)
            try:
                for _ in range(2):
                    backend.forward([Feed(cache, [0] * _PROBE)])
                    sizes.append(backend.cache_bytes(cache)[0])
            finally:
                backend.close(cache)
        per_token = max((sizes[1] - sizes[0]) // _PROBE, 1)
        room = cls(limit, max(sizes[0] - per_token * _PROBE, 0), per_token)
        if room.longest < 2:
            least = room.base + per_token * (_SLACK + 2)
            raise InputError(f"a cache limit of {limit} bytes holds no sequence; this model needs at least {least}")
        return room

    @property
    def longest(self) -> int:
        """The most tokens of a sequence that has the whole cache to itself."""
        return (self.limit - self.base) // self.per_token - _SLACK

    def taken_by(self, request: Request, *, ahead: bool = False) -> int:
        """Its bytes now, or with room to grow for a while."""
        tokens = len(request.tokens) + len(request.source or ()) + _SLACK
        return self.base + self.per_token * (tokens + (min(request.remaining, _SLACK) if ahead else 0))
