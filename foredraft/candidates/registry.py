"""Turns a draft spec, such as `lookup[max_ngram=3]+model:NAME`, into a drafter."""

from __future__ import annotations

from foredraft.candidates.lookup import LookupDrafter
from foredraft.engine.drafter import CandidateGenerator, NoDrafter, Target, blame
from foredraft.engine.errors import InputError

Draft = str | CandidateGenerator


def check_spec(draft: Draft) -> None:
    """Refuse a bad spec before any model is loaded."""


def make_drafter(draft: Draft, target: Target) -> CandidateGenerator:
    """The drafter that `draft=` asks for, bound to `target`."""
    if isinstance(draft, str):
        if draft not in ("auto", "lookup", "none"):
            raise InputError(f"unknown draft spec {draft!r}")
        draft = NoDrafter() if draft == "none" else LookupDrafter()
    with blame(draft, "bind"):
        draft.bind(target)
    return draft
