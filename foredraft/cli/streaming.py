"""Shows an answer as it is generated, and can colour each token by the drafter that guessed it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import groupby
from typing import TYPE_CHECKING

from foredraft.cli.terminal import printable, show

if TYPE_CHECKING:
    from foredraft.api.engine import Engine, Result, TextRequest
    from foredraft.engine.request import Request
    from foredraft.engine.step import Step

_COLORS = (32, 36, 35, 33, 34, 31)  # ANSI green, cyan, magenta, yellow, blue, red


class Palette:
    """A colour for each drafter, in the order in which they are first right."""

    def __init__(self) -> None:
        self._colors: dict[str, int] = {}

    def paint(self, text: str, drafter: str | None) -> str:
        if drafter is None:
            return text
        color = self._colors.setdefault(drafter, _COLORS[len(self._colors) % len(_COLORS)])
        return f"\x1b[{color}m{text}\x1b[0m"

    def show_legend(self) -> None:
        names = [self.paint(printable(drafter), drafter) for drafter in self._colors]
        show(f"[guessed by: {', '.join(names) or 'no drafter'}]\n")


class Painter:
    """Knows which drafter guessed each character of one request's text."""

    def __init__(self, request: TextRequest, drafter: str, palette: Palette) -> None:
        self._request, self._drafter, self._palette = request, drafter, palette
        self._guessers: list[str | None] = []  # by token; None for the target's own
        self._ends: list[int] = []  # by token: the text's length after it
        self._painted = 0
        request.stop_rules = [*request.stop_rules, self._mark_end]

    def _mark_end(self, request: Request) -> bool:
        self._ends.append(len(self._request.text.text))
        return False

    def observe(self, step: Step) -> None:
        for entry in step.verified:
            guessers = [entry.tree.sources[node] if entry.tree.sources else self._drafter for node in entry.path]
            self._guessers += [*guessers, None][: len(entry.tokens)]

    def paint(self, piece: str) -> str:
        """The text's next piece. A character of several tokens goes to the one that completed it."""
        runs = groupby(enumerate(piece, self._painted), lambda placed: self._guesser(placed[0]))
        self._painted += len(piece)
        return "".join(self._palette.paint(printable("".join(c for _, c in run)), drafter) for drafter, run in runs)

    def _guesser(self, place: int) -> str | None:
        # A stop string shortens the text, so the last token's end is left out of the search.
        return self._guessers[bisect_right(self._ends, place, hi=len(self._ends) - 1)]


def stream_answer(
    engine: Engine, request: TextRequest, palette: Palette | None = None, cancelled: Callable[[], bool] = bool
) -> Result:
    """Run a request, writing its text to standard output, until it ends or `cancelled()`."""
    loop, last = engine.loop(), "\n"
    render: Callable[[str], str] = printable
    if palette:
        painter = Painter(request, engine.drafter.name, palette)
        loop.register_pass_hook(painter.observe)
        render = painter.paint
    try:
        with closing(loop.run([request])) as steps:
            for _ in steps:
                if cancelled():
                    loop.cancel(request)
                if piece := request.take_text():
                    show(render(piece))
                    last = piece[-1]
    except BaseException:
        if last != "\n":
            with suppress(OSError):
                show("\n")  # so that the error has a line of its own
        raise
    if last != "\n":
        show("\n")
    return request.result()
