"""What a caller may ask of one answer."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from foredraft.api.prompts import as_python
from foredraft.engine.errors import InputError, require, require_count
from foredraft.engine.sampler import Sampling


@dataclass(frozen=True, kw_only=True)
class Options(Sampling):
    """The keyword arguments of `Engine.generate` and `Engine.stream`."""

    max_new_tokens: int = 256
    stop: str | Sequence[str] = ()
    end_tokens: Sequence[int] | None = None
    """None for the model's own."""
    raw: bool = False
    prediction: str | None = None
    """Text that the answer is likely to repeat, such as the file being edited."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("max_new_tokens", self.max_new_tokens, 0)
        if not all(isinstance(stop, str) and stop for stop in self.stop_strings):
            raise InputError(f"stop must be text that is not empty, or a list of such, not {self.stop!r}")
        if self.end_tokens is not None:
            require("end_tokens", self.end_tokens, Collection, _are_ids, "a list of token ids")
        if self.prediction is not None:
            require("prediction", self.prediction, str, lambda _: True, "text")

    @classmethod
    def named(cls, options: Mapping[str, Any]) -> Options:
        """`Options(**options)`, with a helpful error for a name that isn't one."""
        return cls(**known_options(cls, options))

    @property
    def stop_strings(self) -> Sequence[str]:
        return self.stop if isinstance(self.stop, (list, tuple)) else () if self.stop is None else [self.stop]  # type: ignore[list-item]


def known_options(kind: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """`options`, if each names a field of the dataclass `kind`."""
    known = [each.name for each in fields(kind)]
    for name in options.keys() - known:
        guesses = get_close_matches(name, known, n=1)
        advice = f"did you mean {guesses[0]}?" if guesses else f"the options are {', '.join(known)}"
        raise InputError(f"unknown option {name!r}; {advice}")
    return options


def _are_ids(tokens: Collection[Any]) -> bool:
    return all(type(token) is int and token >= 0 for token in map(as_python, tokens))
