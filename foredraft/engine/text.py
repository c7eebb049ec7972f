"""Turns committed tokens into text that is safe to show, and finds stop strings in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

_CONTEXT = 6  # tokens decoded before new ones, since a tokenizer's spaces depend on neighbours
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """Decodes one token at a time. It never hands out half a character or part of a stop string."""

    def __init__(
        self, decode: Callable[[list[int]], str], context: Sequence[int] = (), stop: Sequence[str] = ()
    ) -> None:
        """`context` is the text's left neighbour, such as a raw prompt, and is not part of it."""
        self._decode, self._stop = decode, stop
        self._window = list(context[-_CONTEXT:])
        self._shown = len(decode(self._window)) if self._window else 0  # characters of the window
        self._held = 0  # tokens at the window's end that aren't wholly text yet
        self._taken = 0
        self.text = ""
        """All whole characters so far, up to any stop string."""
        self.stopped = False

    def push(self, token: int) -> bool:
        """Add a token; true once the text has reached a stop string."""
        self._window.append(token)
        self._held += 1
        decoded = self._decode(self._window)
        whole = decoded.rstrip(_INCOMPLETE)
        if self._held > _CONTEXT:  # a character has at most four bytes: the earlier ones are just invalid
            whole = decoded[: max(len(whole), len(decoded) - 3)]
        self._append(whole[self._shown :])
        self._shown = max(self._shown, len(whole))
        if whole == decoded:
            # Tokens that decode to nothing are no context: keep the last ones that showed.
            if len(self._window) > 2 * _CONTEXT and (tail := self._decode(self._window[-self._held :])):
                self._window, self._shown = self._window[-self._held :], len(tail)
            self._held = 0
        return self.stopped

    def take(self, *, final: bool = False) -> str:
        """The text that hasn't been taken yet and can no longer turn out to begin a stop string."""
        if final:
            self.flush()
        end = len(self.text) if final or self.stopped else len(self.text) - self._possible_stop()
        piece, self._taken = self.text[self._taken : end], end
        return piece

    def flush(self) -> None:
        """No more tokens will come: a character that is still incomplete becomes U+FFFD."""
        if self._held:
            self._append(self._decode(self._window)[self._shown :])
            self._held = 0

    def _append(self, piece: str) -> None:
        if self.stopped:
            return
        old = len(self.text)
        self.text += piece
        found = [at for stop in self._stop if (at := self.text.find(stop, max(old - len(stop) + 1, 0))) >= 0]
        if found:
            self.text, self.stopped = self.text[: min(found)], True

    def _possible_stop(self) -> int:
        """The length of the longest end of the text that a stop string starts with."""
        sizes = (n for stop in self._stop for n in range(1, len(stop)) if self.text.endswith(stop[:n]))
        return max(sizes, default=0)
