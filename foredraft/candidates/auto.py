"""The default: the best drafting that needs no download and no setting."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from foredraft.candidates.merged import MergedDrafter
from foredraft.candidates.recycle import RecycleDrafter
from foredraft.candidates.self_draft import SelfDrafter
from foredraft.candidates.suffix import SuffixDrafter
from foredraft.engine.drafter import Target
from foredraft.engine.errors import UnsupportedModelError
from foredraft.engine.sampler import require_count
from foredraft.engine.step import Verified

_SMALLEST_FOR_SELF = 64 << 20  # bytes of weights; below this, Python outweighs what a copy saves
_INT4_SHARE = 18 / 64  # of 16-bit weights


class AutoDrafter(MergedDrafter):
    """`suffix+recycle`, and `self` too where the backend has it and its copy fits in `max_copy_mb`."""

    name = "auto"

    def __init__(self, table: str | Path | None = None, max_copy_mb: int = 5000) -> None:
        require_count("max_copy_mb", max_copy_mb, 0)
        super().__init__([SuffixDrafter(), RecycleDrafter(table)])
        self.max_copy_mb = max_copy_mb

    def bind(self, target: Target) -> None:
        del self.members[2:]  # a copy of an earlier target
        super().bind(target)
        size = getattr(target.backend, "weight_bytes", 0)
        if size >= _SMALLEST_FOR_SELF and size * _INT4_SHARE <= self.max_copy_mb * 1e6:
            try:
                copy = SelfDrafter()
                copy.bind(target)
                self.members.append(copy)
            except (UnsupportedModelError, MemoryError) as error:
                logging.getLogger("foredraft").info("auto drafts without an int4 copy: %s", str(error) or "no memory")

    def observe(self, verified: Sequence[Verified]) -> None:
        # Learning takes time too, which the budget can't hold back while it leaves the drafter out.
        super().observe([entry for entry in verified if entry.prefill or entry.request in self._drafts])
