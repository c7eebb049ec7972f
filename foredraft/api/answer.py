"""An answer as text: on its way through the loop, streamed, and finished."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from foredraft.engine.counters import GenerationCounters
from foredraft.engine.loop import Loop
from foredraft.engine.request import FinishReason, Request
from foredraft.engine.text import TextStream


@dataclass(frozen=True)
class Result:
    text: str
    """Without special tokens, and up to any stop string."""
    tokens: list[int]
    """All the new tokens, an end token or a stop string's included."""
    finish_reason: FinishReason
    counters: GenerationCounters


@dataclass(eq=False)
class TextRequest(Request):
    """A request that turns its tokens into text as they are committed."""

    text: TextStream = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stop_rules = [TextRequest._reaches_stop_string, *self.stop_rules]  # type: ignore[list-item]

    def _reaches_stop_string(self) -> bool:
        return self.tokens[-1] not in self.end_tokens and self.text.push(self.tokens[-1])

    def take_text(self) -> str:
        """The text that is new since the last call."""
        return self.text.take(final=self.finish_reason is not None)

    def result(self) -> Result:
        assert self.finish_reason is not None
        self.text.flush()
        return Result(self.text.text, self.new_tokens, self.finish_reason, self.counters)


class Stream(Iterator[str]):
    """An answer's text, piece by piece. `result` is set once the last piece has been taken."""

    def __init__(self, loop: Loop, request: TextRequest) -> None:
        self.result: Result | None = None
        self._request = request
        self._steps = loop.run([request])
        # If it is left open, its cache must be closed before the collector or the exit frees the backend.
        weakref.finalize(self, loop.close)

    def __next__(self) -> str:
        for _ in self._steps:
            piece = self._request.take_text()
            if self._request.finish_reason:
                self.close()
            if piece:
                return piece
        raise StopIteration

    def close(self) -> None:
        """Stop now and free the cache. `result` holds the answer so far."""
        self._steps.close()
        self._request.finish_reason = self._request.finish_reason or "cancelled"
        self.result = self._request.result()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
