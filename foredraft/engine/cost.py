"""A running estimate of what a verify pass costs, by its number of nodes."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque

_SAMPLES = 9
_EXACT_KNOTS = 16
_DRIFT = 0.25


class CostCurve:
    """Seconds a pass, as a slowly learnt shape times a quickly moving level.

    Kernels work in tiles, so the shape is a staircase and is kept point by point. The level
    follows the context's length and the machine's load, which keeps old points comparable.
    """

    def __init__(self, requests: int) -> None:
        self._hopeful_slope = 1 / (requests + 11)  # what is unmeasured looks cheap, so it gets tried
        self._level = 0.0
        self._knots = [0]
        self._shape = [1.0]
        self._samples: list[deque[float]] = [deque(maxlen=_SAMPLES)]

    @property
    def measured(self) -> bool:
        return self._level > 0

    def __call__(self, nodes: int) -> float:
        knots, shape = self._knots, self._shape
        above = bisect_left(knots, nodes)
        if above == len(knots):
            slope = self._hopeful_slope * shape[0]
            if knots[-1] >= 4:
                slope = max((shape[-1] - shape[0]) / knots[-1], slope / 16)
            return self._level * (shape[-1] + slope * (nodes - knots[-1]))
        if knots[above] == nodes:
            return self._level * shape[above]
        share = (nodes - knots[above - 1]) / (knots[above] - knots[above - 1])
        return self._level * (shape[above - 1] + share * (shape[above] - shape[above - 1]))

    def record(self, nodes: int, seconds: float) -> None:
        if not self.measured:
            self._level = max(seconds, 1e-9)
        knot = nodes if nodes <= _EXACT_KNOTS else nodes - nodes % (1 << nodes.bit_length() - 3)
        surprise = seconds / self(nodes)
        expected = self(knot) / self._level
        place = bisect_left(self._knots, knot)
        if place == len(self._knots) or self._knots[place] != knot:
            self._knots.insert(place, knot)
            self._shape.insert(place, expected)
            self._samples.insert(place, deque([expected], maxlen=_SAMPLES))
        samples = self._samples[place]
        samples.append(max(expected * surprise, 1e-9))
        # The lower median: noise only ever adds time, and one slow pass must not bar a count.
        self._shape[place] = sorted(samples)[(len(samples) - 1) // 2]
        if len(samples) > 3:
            self._level *= min(max(surprise, 0.5), 1.5) ** _DRIFT
