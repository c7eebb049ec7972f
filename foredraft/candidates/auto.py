"""The default: the best drafting that needs no download and no setting."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from foredraft.candidates.head.drafter import HeadDrafter
from foredraft.candidates.head.finding import head_drafter, registered_head
from foredraft.candidates.merged import MergedDrafter
from foredraft.candidates.mtp import MtpDrafter
from foredraft.candidates.recycle import RecycleDrafter
from foredraft.candidates.self_draft import SelfDrafter
from foredraft.candidates.suffix import SuffixDrafter
from foredraft.candidates.warmed_table import find_warmed_table
from foredraft.engine.budget import Allowance
from foredraft.engine.capabilities import HasLowBitCopy
from foredraft.engine.drafter import CandidateGenerator
from foredraft.engine.errors import InputError, UnsupportedModelError, require_count
from foredraft.engine.request import Request
from foredraft.engine.step import Verified
from foredraft.engine.target import Target

_SMALLEST_FOR_SELF = 64 << 20  # bytes of weights; below this, Python outweighs what a copy saves
_INT4_BITS = 4.5  # of a weight in the copy, with its share of the scales
# A guess costs about the copy's share of the target's bytes. If nine in ten are right, a share of 0.69 (Q6_K) can gain
# an eighth, and one of 0.82 (Q5_K) too little to be worth the memory.
_LARGEST_SHARE = 0.7


class AutoDrafter(MergedDrafter):
    """`suffix+recycle`, a head if one was trained for the model, its MTP layer if it has one, and `self` where the
    backend has it and its copy fits in `max_copy_mb`.
    `head` may name another head, and `table` another table than that of `foredraft warm`; false means none."""

    name = "auto"

    def __init__(
        self, table: str | Path | bool | None = None, max_copy_mb: int = 5000, head: str | Path | bool = True
    ) -> None:
        require_count("max_copy_mb", max_copy_mb, 0)
        if not isinstance(head, (str, Path, bool)):
            raise InputError(f"head must be a folder, or false for no head, not {head!r}")
        named = [] if isinstance(head, bool) else [head_drafter(head)]
        self._for_any_target = [SuffixDrafter(), _AutoRecycle(table), *named]
        self.max_copy_mb, self._find_head, self._table = max_copy_mb, head is True, table
        super().__init__(self._for_any_target)

    def bind(self, target: Target) -> None:
        self.set_members(self._for_any_target)
        super().bind(target)
        found = registered_head(target) if self._find_head else None, self._int4_copy(target)
        members = [*self.members, *filter(None, found)]
        if self._table is None and _head_fills_the_tree(members, target):
            members = [member for member in members if not isinstance(member, RecycleDrafter)]
        self.set_members(members, target.backend.vocab_size)
        if not self.wants_layers and (mtp := self._mtp(target)):  # an EAGLE-3 head reads other layers
            self.set_members([*self.members, mtp], target.backend.vocab_size)

    def _mtp(self, target: Target) -> CandidateGenerator | None:
        try:
            mtp = MtpDrafter()
            mtp.bind(target)
            return mtp
        except (InputError, UnsupportedModelError) as error:
            logging.getLogger("foredraft").debug("auto drafts without an MTP layer: %s", error)
            return None

    def _int4_copy(self, target: Target) -> CandidateGenerator | None:
        backend = target.backend
        if not isinstance(backend, HasLowBitCopy) or backend.weight_bytes < _SMALLEST_FOR_SELF:
            return None
        share = _INT4_BITS / backend.weight_bits
        if share > _LARGEST_SHARE or share * backend.weight_bytes > self.max_copy_mb * 1e6:
            return None
        try:
            copy = SelfDrafter()
            copy.bind(target)
            return copy
        except UnsupportedModelError as error:
            logging.getLogger("foredraft").info("auto drafts without an int4 copy: %s", error)
            return None


def _head_fills_the_tree(members: Sequence[CandidateGenerator], target: Target) -> bool:
    """At four bits only a few nodes repay their rows. Beside a trained head, `recycle` then only takes time."""
    four_bits = isinstance(target.backend, HasLowBitCopy) and target.backend.dtype == "int4"
    return four_bits and any(isinstance(member, HeadDrafter) for member in members)


class _AutoRecycle(RecycleDrafter):
    """Finds a warmed table by itself, after the first token. It skips the steps in which the budget left drafting out,
    since learning from a step takes time too."""

    _drafted = _searched = False

    def __init__(self, table: str | Path | bool | None) -> None:
        super().__init__(None if isinstance(table, bool) else table)
        self._find_table = table is None or table is True

    def bind(self, target: Target) -> None:
        super().bind(target)
        self._warmed, self._searched = None, False

    def continue_setup(self, seconds: float) -> None:
        if self._find_table and self._target and not self._searched:
            self._searched = True
            self._warmed = find_warmed_table(self._target)

    def start(self, requests: Sequence[Request], allowance: Allowance) -> None:
        self._drafted = True
        super().start(requests, allowance)

    def observe(self, verified: Sequence[Verified]) -> None:
        drafted, self._drafted = self._drafted, False
        super().observe(verified if drafted else [entry for entry in verified if entry.prefill])
