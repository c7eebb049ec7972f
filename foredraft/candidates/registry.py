"""Turns a draft spec, such as `lookup[max_ngram=3]+model:NAME`, into a drafter."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from foredraft.candidates.adapter import TransformersDrafter
from foredraft.candidates.auto import AutoDrafter
from foredraft.candidates.by_name import drafter_by_name, names_a_checkpoint
from foredraft.candidates.head.finding import head_drafter
from foredraft.candidates.lookup import LookupDrafter
from foredraft.candidates.merged import MergedDrafter
from foredraft.candidates.model import ModelDrafter
from foredraft.candidates.mtp import MtpDrafter
from foredraft.candidates.plugins import check_arguments, find_plugin, loading, set_parameter
from foredraft.candidates.recycle import RecycleDrafter
from foredraft.candidates.self_draft import SelfDrafter
from foredraft.candidates.spec import Part, parse_spec
from foredraft.candidates.suffix import SuffixDrafter
from foredraft.engine.drafter import CandidateGenerator, DrafterWrapper, NoDrafter, blame
from foredraft.engine.errors import InputError
from foredraft.engine.target import Target

DraftChoice = str | CandidateGenerator

_BUILT_IN = {
    "none": NoDrafter,
    "auto": AutoDrafter,
    "lookup": LookupDrafter,
    "suffix": SuffixDrafter,
    "recycle": RecycleDrafter,
    "self": SelfDrafter,
    "mtp": MtpDrafter,
}
_WITH_A_NAME: dict[str, Callable[..., CandidateGenerator]] = {"model": ModelDrafter, "head": head_drafter}


class WrappedDrafter(DrafterWrapper):
    """The drafter that a spec names, as a base class. A subclass changes or adds to its trees in `propose`."""

    def __init__(self, draft: DraftChoice) -> None:
        super().__init__(NoDrafter())
        self._choice = draft

    @property
    def name(self) -> str:
        return type(self).__name__

    def bind(self, target: Target) -> None:
        self.drafter = inner = make_drafter(self._choice, target)
        self.wants_hidden = inner.wants_hidden or type(self).wants_hidden
        self.wants_layers = inner.wants_layers or type(self).wants_layers
        self.observed_layers = inner.observed_layers


def check_spec(draft: DraftChoice) -> None:
    """Refuse a bad spec before any model is loaded."""
    if not isinstance(draft, str):
        _as_drafter(draft, "draft")
        return
    for part in parse_spec(draft):
        _checked_factory(part)


def make_drafter(draft: DraftChoice, target: Target) -> CandidateGenerator:
    """The drafter that `draft=` asks for, bound to `target`."""
    if isinstance(draft, str):
        members = [_make(part) for part in parse_spec(draft)]
        members = [member for member in members if not isinstance(member, NoDrafter)] or [NoDrafter()]
        draft = members[0] if len(members) == 1 else MergedDrafter(members)
    drafter = _as_drafter(draft, "draft")
    with blame(drafter, "bind"):
        drafter.bind(target)
    return drafter


def with_parameter(spec: str, key: str, value: str) -> str | None:
    """`spec` with `key=value` in each part that takes such a parameter; None if no part does."""
    return set_parameter(spec, key, value, _factory)


def has_plugin(spec: str) -> bool:
    """Whether any part of a spec is a file's or another package's."""
    others = [part.name for part in parse_spec(spec) if part.name.partition(":")[0] not in (*_BUILT_IN, *_WITH_A_NAME)]
    return not all(map(names_a_checkpoint, others))


def _make(part: Part) -> CandidateGenerator:
    factory = _checked_factory(part)
    if isinstance(factory, type) and _has_transformers_style(factory):
        return TransformersDrafter(factory, **part.arguments)
    with loading("drafter", part.name):
        return _as_drafter(factory(**part.arguments), part.name)


def _as_drafter(value: Any, origin: str) -> CandidateGenerator:
    if isinstance(value, CandidateGenerator):
        return value
    if _has_transformers_style(value):
        return TransformersDrafter(value)
    what = f"the class {value.__name__}" if isinstance(value, type) else f"an object of type {type(value).__name__}"
    raise InputError(f"{origin} must be a spec or an instance of foredraft.CandidateGenerator, not {what}")


def _has_transformers_style(value: Any) -> bool:
    ours = isinstance(value, type) and issubclass(value, CandidateGenerator)
    return hasattr(value, "get_candidates") and not ours


def _checked_factory(part: Part) -> Callable[..., Any]:
    factory = _factory(part.name)
    if isinstance(factory, type) and not (issubclass(factory, CandidateGenerator) or _has_transformers_style(factory)):
        raise InputError(f"drafter {part.name} must derive from foredraft.CandidateGenerator or define get_candidates")
    check_arguments("drafter", part, factory)
    return factory


def _factory(name: str) -> Any:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    kind, _, which = name.partition(":")
    if kind in _WITH_A_NAME and which.strip():
        return partial(_WITH_A_NAME[kind], which.strip())
    if names_a_checkpoint(name):
        return partial(drafter_by_name, name)
    return find_plugin("drafter", name, [*_BUILT_IN, "model:NAME", "head:DIR", "NAME_OR_FOLDER"])
