"""Which trained heads a side drafts with. A spec doesn't tell: `auto` takes one from the shelf."""

from __future__ import annotations

import hashlib

from foredraft.candidates.head.drafter import HeadDrafter
from foredraft.candidates.head.file import WEIGHTS
from foredraft.candidates.merged import MergedDrafter
from foredraft.engine.drafter import CandidateGenerator


def describe_heads(side: str, drafter: CandidateGenerator) -> list[dict[str, str]]:
    """The folder of each head in a bound drafter, and a digest of its weights."""
    if isinstance(drafter, MergedDrafter):
        return [head for member in drafter.members for head in describe_heads(side, member)]
    if not isinstance(drafter, HeadDrafter):
        return []
    folder = drafter.folder.resolve()
    digest = hashlib.sha256((folder / WEIGHTS).read_bytes()).hexdigest()
    return [{"side": side, "folder": str(folder), "sha256": digest}]
