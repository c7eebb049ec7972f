"""What a head is told of the text so far: the token that followed its longest earlier match."""

from __future__ import annotations

from collections.abc import Sequence

# Stored heads were trained on these numbers.
LENGTHS = (12, 6, 4, 3, 2, 1)
LONGEST = LENGTHS[0]
KINDS = 1 + 2 * len(LENGTHS)
"""No match; then each length, in the prompt and in the answer."""
WINDOW = 1024
"""The pointer looks at this many of the latest tokens."""


class Matches:
    """The latest successor of each suffix of a growing text."""

    def __init__(self, prompt_size: int) -> None:
        self._prompt_size = prompt_size
        self._successors: dict[tuple[int, ...], tuple[int, int]] = {}
        self.indexed = 0

    def index(self, tokens: Sequence[int], end: int) -> None:
        """Catch up with the first `end` of `tokens`."""
        for place in range(self.indexed, end):
            tail, answered = tuple(tokens[max(place - LONGEST, 0) : place]), place >= self._prompt_size
            for rank, length in enumerate(LENGTHS):
                if length <= place:
                    self._successors[tail[-length:]] = tokens[place], 1 + 2 * rank + answered
        self.indexed = end

    def after(self, tail: tuple[int, ...]) -> tuple[int, int]:
        """The token to copy after a text that ends in `tail`, and the kind of match. With none, its last token."""
        for length in LENGTHS:
            if match := self._successors.get(tail[-length:]):
                return match
        return tail[-1], 0
