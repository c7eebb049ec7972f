"""One HTTP request's sequences, and the mailbox through which the worker thread reports on them."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from time import monotonic

from foredraft.api.engine import TextRequest
from foredraft.server.errors import ApiError
from foredraft.server.logprobs import LogprobRecorder, Position


@dataclass(slots=True)
class Delta:
    """What one choice has gained."""

    index: int
    text: str
    tokens: list[int]
    logprobs: list[Position] | None
    finish_reason: str | None

    def extend(self, later: Delta) -> None:
        self.text += later.text
        self.tokens += later.tokens
        if self.logprobs is not None:
            self.logprobs += later.logprobs or ()
        self.finish_reason = later.finish_reason


class Mailbox:
    """The event loop's side of a job. Unread deltas merge, so the worker never waits for a reader."""

    def __init__(self, choices: int) -> None:
        self.loop = asyncio.get_running_loop()
        self._unfinished = choices
        self._unread: dict[int, Delta] = {}
        self._error: ApiError | None = None
        self._arrived = asyncio.Event()

    def put(self, news: Delta | ApiError) -> None:
        if isinstance(news, ApiError):
            self._error = self._error or news
        else:
            self._unfinished -= news.finish_reason is not None
            if self._unread.setdefault(news.index, news) is not news:
                self._unread[news.index].extend(news)
        self._arrived.set()

    @property
    def done(self) -> bool:
        return not self._unfinished and not self._unread

    async def take(self) -> Iterable[Delta]:
        await self._arrived.wait()
        if self._error:
            raise self._error
        self._arrived.clear()
        unread, self._unread = self._unread, {}
        return unread.values()


@dataclass(eq=False)
class Choice:
    """One sequence of a job. From submission until it finishes, only the worker thread touches it."""

    index: int
    request: TextRequest
    recorder: LogprobRecorder | None = None
    alone: bool = False
    """It was in a pass that failed, so it now runs with no neighbour."""
    started: bool = False
    _reported: int = 0
    _first_hits: int | None = None

    @property
    def prompt_tokens(self) -> int:
        """An encoder-decoder model's prompt is its source."""
        return len(self.request.source or ()) or self.request.prompt_size

    @property
    def cached_tokens(self) -> int:
        """What the prefix cache spared at its first start. After an eviction it may find more, too late."""
        return self.request.counters.prefix_hits if self._first_hits is None else self._first_hits

    def note_eviction(self) -> None:
        """Call it before the request's cache is closed."""
        if self.request.cache:
            self._first_hits = self.cached_tokens

    def delta(self) -> Delta:
        request = self.request
        text, tokens = request.take_text(), request.tokens[request.prompt_size + self._reported :]
        self._reported += len(tokens)
        logprobs = self.recorder.take(text, final=request.finish_reason is not None) if self.recorder else None
        return Delta(self.index, text, tokens, logprobs, request.finish_reason)


@dataclass(eq=False)
class Job:
    choices: Sequence[Choice]
    """Each prompt's `n` samples in turn."""
    stream: bool = False
    prediction: Sequence[int] = ()
    echoes: Sequence[str] = ()
    """Text to put before each prompt's answers."""
    arrived: float = field(default_factory=monotonic)
