"""Prompt lookup: guess that the text goes on as it did when it last ended this way."""

from __future__ import annotations

from collections.abc import Sequence

from foredraft.engine.budget import Allowance
from foredraft.engine.drafter import CandidateGenerator
from foredraft.engine.errors import require_count
from foredraft.engine.request import Request
from foredraft.engine.tree import NO_TREE, Tree

_GAP = -1  # between a request's hints and its tokens; it matches nothing
_LONG_MATCH = 16


def match_confidence(length: int) -> float:
    """The chance that a match of `length` tokens goes on for one more, fitted on chat answers."""
    return 0.22 if length == 1 else min(1 - 1.9 / (length + 2.2), 0.95)


class _Index:
    """Where each n-gram of a growing text last ended, among the places that have a next token."""

    def __init__(self, hints: Sequence[Sequence[int]], max_ngram: int) -> None:
        self.text: list[int] = []
        self.ends: dict[tuple[int, ...], int] = {}
        self.max_ngram = max_ngram
        for hint in hints:
            self.extend([*hint, _GAP])
        self.start = len(self.text)

    def extend(self, tokens: Sequence[int]) -> None:
        text, ends = self.text, self.ends
        for token in tokens:
            end = len(text)
            if token != _GAP:
                for size in range(1, min(self.max_ngram, end) + 1):
                    ends[tuple(text[end - size :])] = end
            text.append(token)

    def longest_match(self) -> tuple[int, int]:
        """The end and the length of the latest earlier place that ends as the text does."""
        text = self.text
        for size in range(min(self.max_ngram, len(text)), 0, -1):
            if end := self.ends.get(tuple(text[-size:])):
                while size < min(end, _LONG_MATCH) and text[end - size - 1] == text[-size - 1]:
                    size += 1
                return end, size
        return 0, 0


class LookupDrafter(CandidateGenerator):
    """Copies what followed the most recent occurrence of the longest n-gram that matches."""

    name = "lookup"

    def __init__(self, max_ngram: int = 6, min_ngram: int = 1, max_tokens: int = 32) -> None:
        require_count("max_ngram", max_ngram, 1)
        require_count("min_ngram", min_ngram, 1)
        require_count("max_tokens", max_tokens, 1)
        self.max_ngram, self.min_ngram, self.max_tokens = max_ngram, min_ngram, max_tokens
        self._indexes: dict[Request, _Index] = {}

    def propose(self, requests: Sequence[Request], allowance: Allowance) -> list[Tree]:
        return [self._copy(request, min(allowance.nodes, self.max_tokens)) for request in requests]

    def release(self, request: Request) -> None:
        self._indexes.pop(request, None)

    def _copy(self, request: Request, nodes: int) -> Tree:
        index = self._indexes.get(request)
        if index is None:
            index = self._indexes[request] = _Index(request.hints, self.max_ngram)
        index.extend(request.tokens[len(index.text) - index.start :])
        end, length = index.longest_match()
        if length < self.min_ngram:
            return NO_TREE
        tokens: list[int] = []
        probs: list[float] = []
        prob, period = 1.0, len(index.text) - end
        for node in range(nodes):
            # A copy that runs into its own start repeats, as a loop in the text would.
            token = index.text[end + node] if node < period else tokens[node - period]
            prob *= match_confidence(length + node)
            if token == _GAP or prob < 0.02:
                break
            tokens.append(token)
            probs.append(prob)
        return Tree(tokens, range(-1, len(tokens) - 1), probs)
