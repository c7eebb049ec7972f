"""Notes what the target thought of each token that it committed. Verification has computed that already."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from foredraft.engine.arrays import to_numpy
from foredraft.engine.drafter import CandidateGenerator, DrafterWrapper
from foredraft.engine.request import Request
from foredraft.engine.step import Verified
from foredraft.lab.train.corpus import CHOICES, LARGEST, RecordedAnswer

_Row = tuple[np.ndarray, ...]  # a token's hidden state, choices, scores and middle state


class Recorder(DrafterWrapper):
    """Drafts as `drafter` does, and gives each finished answer to `keep`. Private and salted requests leave nothing."""

    def __init__(self, drafter: CandidateGenerator, keep: Callable[[RecordedAnswer], None], middle: int | None) -> None:
        """`middle` is the target's `middle_layer`."""
        super().__init__(drafter)
        self.wants_hidden, self._keep, self._middle = True, keep, middle
        if middle is not None and middle not in self.observed_layers:
            self.observed_layers += (middle,)
        self._rows: dict[Request, list[_Row]] = {}

    def observe(self, verified: Sequence[Verified]) -> None:
        for entry in verified:
            request = entry.request
            if not (request.private or request.cache_salt):
                rows = self._rows.setdefault(request, [])
                del rows[entry.length - request.prompt_size :]  # of tokens that were taken back
                committed = [0, *(1 + node for node in entry.path)][: len(entry.tokens)]
                rows += [_row(entry, row, self._middle) for row in committed]
        super().observe(verified)

    def release(self, request: Request) -> None:
        if request.finish_reason:  # or else it was preempted or rewound, and goes on
            size = len(request.new_tokens)
            rows = self._rows.pop(request, [])[:size]
            if request.finish_reason != "error" and 1 < len(rows) == size:
                self._keep(RecordedAnswer(np.array(request.tokens, np.int32), *map(np.stack, zip(*rows, strict=True))))
        super().release(request)


def _row(entry: Verified, row: int, layer: int | None) -> _Row:
    (best,) = entry.output.top(slice(entry.row + row, entry.row + row + 1), CHOICES)
    best = best or [(0, 0.0)]  # no logit is finite, and the request fails
    tokens, scores = zip(*best, *[(best[0][0], -math.inf)] * (CHOICES - len(best)), strict=True)
    hidden = to_numpy(entry.hidden_array[row])
    middle = hidden[:0] if layer is None else to_numpy(entry.layer_inputs[layer][row])
    return _half(hidden), np.array(tokens, np.int32), _half(np.array(scores) - scores[0]), _half(middle)


def _half(values: np.ndarray) -> np.ndarray:
    return values.clip(-LARGEST, LARGEST).astype(np.float16)
