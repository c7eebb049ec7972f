"""Lays ragged trees out as one padded table of integers, which is all that a step sends to the device.

Number a sequence's tokens and nodes in depth-first order. Each one's descendants are then a range of
those numbers, [enter, leave), and the whole tree mask is two comparisons.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foredraft.engine.tree import ROOT
from foredraft.kernels.static.pool import BLANK, TRASH, Slots

SLOT, POSITION, ENTER, LEAVE = range(4)
TOKEN = LEAVE
"""A plan's columns. Keys need no token and rows no end of range, so the two share one."""

ROW_BUCKETS = (1, 4, 8, 16, 32, 64)
MIN_SPAN = 256
_PROMPT_STEP = 32
_MAX_ROWS = 256  # about where a GPU's matmul stops being bound by reading the weights, and padding costs
_MAX_KEYS = 1 << 17  # bounds the keys that attention gathers at once
_NEVER = np.iinfo(np.int32).max


@dataclass(slots=True)
class Lane:
    """One sequence in a pass."""

    slots: Slots
    """Of its committed tokens, then of its pending nodes, those of this pass included."""
    parents: Sequence[int]
    """Of all its pending nodes."""
    rows: Sequence[int]
    """The tokens to run, which are the last of `slots`."""


class Bucket(NamedTuple):
    """The padded shape of a step."""

    batch: int
    rows: int
    span: int

    @classmethod
    def holding(cls, lanes: Sequence[Lane]) -> Bucket:
        rows, keys = max(len(lane.rows) for lane in lanes), max(len(lane.slots) for lane in lanes)
        if rows > ROW_BUCKETS[-1]:  # a prompt, not captured; it is rounded because libraries plan for each shape
            return cls(len(lanes), rows + -rows % _PROMPT_STEP, keys + -keys % MIN_SPAN)
        rows = next(bucket for bucket in ROW_BUCKETS if bucket >= rows)
        return cls(_power_of_two(len(lanes)), rows, max(_power_of_two(keys), MIN_SPAN))

    @property
    def recurs(self) -> bool:
        """Whether this is one of the few shapes that are worth capturing."""
        return self.rows <= ROW_BUCKETS[-1]


def split(lanes: Sequence[Lane]) -> list[list[int]]:
    """Which lanes share a step, so that one long lane doesn't pad all the others."""
    groups: list[list[int]] = []
    for index in sorted(range(len(lanes)), key=lambda index: -len(lanes[index].rows)):
        if groups:
            joined = Bucket.holding([lanes[member] for member in (*groups[-1], index)])
            if joined.recurs and joined.batch * joined.rows <= _MAX_ROWS and joined.batch * joined.span <= _MAX_KEYS:
                groups[-1].append(index)
                continue
        groups.append([index])
    return groups


def make_plan(lanes: Sequence[Lane], bucket: Bucket) -> NDArray[np.int32]:
    """[batch, span + rows, 4]: for each sequence its keys, then its rows."""
    plan = np.zeros((bucket.batch, bucket.span + bucket.rows, 4), np.int32)
    keys, rows = plan[:, : bucket.span], plan[:, bucket.span :]
    keys[..., SLOT], rows[..., SLOT] = BLANK, TRASH
    keys[:, 0, LEAVE] = _NEVER  # padding rows see one key, since a softmax over none is NaN
    for lane, lane_keys, lane_rows in zip(lanes, keys, rows, strict=False):
        end, count = len(lane.slots), len(lane.rows)
        length = end - len(lane.parents)
        lane_keys[:end, SLOT] = lane.slots
        lane_keys[:length, POSITION] = lane_keys[:length, ENTER] = np.arange(length)
        lane_keys[:length, LEAVE] = _NEVER
        if lane.parents:
            lane_keys[length:end, POSITION:] = length + np.array(_tour(lane.parents))
        lane_rows[:count] = lane_keys[end - count : end]
        lane_rows[:count, TOKEN] = lane.rows
    return plan


def _tour(parents: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each node's (position, enter, leave), counted from the first place after the root."""
    sizes = [1] * len(parents)
    for node in reversed(range(len(parents))):
        if parents[node] != ROOT:
            sizes[parents[node]] += sizes[node]
    tour: list[tuple[int, int, int]] = []
    unused = {ROOT: 0}  # the first number that a node's children haven't taken
    for node, parent in enumerate(parents):
        enter = unused[parent]
        unused[parent], unused[node] = enter + sizes[node], enter + 1
        tour.append((0 if parent == ROOT else tour[parent][0] + 1, enter, enter + sizes[node]))
    return tour


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
