"""Turns committed tokens into text that is safe to show, and finds stop strings in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

_CONTEXT = 12  # the most tokens decoded before new ones, since a tokenizer's spaces depend on neighbours
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"

Decode = Callable[[list[int]], str]


class TextStream:
    """Decodes one token at a time. It never hands out half a character or part of a stop string."""

    def __init__(self, decode: Decode, context: Sequence[int] = (), stop: Sequence[str] = ()) -> None:
        """`context` is the text's left neighbour, such as a raw prompt, and is not part of it."""
        self._decode, self._stop = decode, stop
        self._context, self._context_text = _last_characters(decode, context)
        self._held: list[int] = []  # the tokens since the text last ended in a whole character
        self._shown = 0  # how many of their characters are in `text`
        self._taken = 0
        self.text = ""
        """All whole characters so far, up to any stop string."""
        self.stopped = False

    def push(self, token: int) -> bool:
        """Add a token; true once the text has reached a stop string."""
        self._held.append(token)
        new = self._held_text()
        whole = new.rstrip(_INCOMPLETE)
        self._append(whole[self._shown :])
        self._shown = max(self._shown, len(whole))
        if whole == new:
            self._settle(new)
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
            new = self._held_text()
            self._append(new[self._shown :])
            self._settle(new)

    def _held_text(self) -> str:
        joined = self._decode(self._context + self._held)
        if joined.startswith(self._context_text):
            return joined[len(self._context_text) :]
        # Under byte fallback, a character that isn't whole spoils the good bytes before it.
        self._context, self._context_text = [], ""
        return self._decode(self._held)

    def _settle(self, new: str) -> None:
        """The held tokens, which gave the text `new`, become context."""
        held, self._held, self._shown = self._held, [], 0
        if self._context_text and not new:
            return  # special tokens
        self._context += held
        self._context_text += new
        if len(self._context) > _CONTEXT and (alone := self._decode(held)):
            self._context, self._context_text = held, alone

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


def _last_characters(decode: Decode, tokens: Sequence[int]) -> tuple[list[int], str]:
    """A few tokens from near the end that spell whole characters, and their text."""
    tail = list(tokens[-_CONTEXT:])
    for end in range(len(tail), 0, -1):
        for start in range(end - 1, -1, -1):
            if (text := decode(tail[start:end])) and _INCOMPLETE not in text:
                return tail[start:end], text
    return [], ""
