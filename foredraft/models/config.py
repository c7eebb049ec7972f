"""Reads the plain dict of a config.json as transformers would."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from foredraft.engine.errors import InputError, UnsupportedModelError, require, require_count
from foredraft.models import rope
from foredraft.models.settings import LARGEST, Settings, Values
from foredraft.models.spec import Activation, Rope

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
"""Llama's. A family lists those of its own that differ."""

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_ORIGINAL = "original_max_position_embeddings"
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_OLDER_SIZES = ("n_embd", "n_layer", "n_head", "d_model", "n_layers", "n_heads", "num_heads", "num_kv_heads")


class Config(Settings):
    # transformers heeds these in its masks, caches and loaders, whatever the family. It ignores the keys that a
    # family's own code doesn't read, which published configs are full of, and so do we.
    neutral: ClassVar[Mapping[str, Any]] = {
        "quantization_config": None,
        "per_layer_config": None,
        "is_causal": True,
        "sliding_window": None,
        "layer_types": None,
        "attention_chunk_size": None,
        "num_kv_shared_layers": None,
    }

    dense_size_key = "intermediate_size"

    def __init__(
        self, values: Mapping[str, Any], defaults: Mapping[str, Any], renamed: Mapping[str, str] | None = None
    ) -> None:
        """`renamed` maps keys of Llama's config to the family's own. Such a value is asked for by Llama's key."""
        self._renamed = renamed or {}
        own_defaults = {self._renamed.get(key, key): value for key, value in DEFAULTS.items()}
        super().__init__({**own_defaults, **defaults, **values})
        self.vocab_size, self.hidden = self.count("vocab_size"), self.count("hidden_size")
        self.layer_count = self.count("num_hidden_layers", most=LARGEST)
        self.heads = self.count("num_attention_heads")
        self.head_dim = self.count("head_dim", self.hidden // self.heads, most=LARGEST)
        self.context_limit = stretched_context(self.count("max_position_embeddings"), self.values)
        self.norm = self._rms_norm("rms_norm_eps")
        self.tied = self.flag("tie_word_embeddings")
        activation = self.get("hidden_act", "silu")
        if not isinstance(activation, str) or activation not in _ACTIVATIONS:
            raise UnsupportedModelError(f"its activation is {activation!r}, not one of {', '.join(_ACTIVATIONS)}")
        self.activation = _ACTIVATIONS[activation]

    def label(self, key: str) -> str:
        return f"its config's {self._renamed.get(key, key)}"

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(self._renamed.get(key, key), default)

    @property
    def kv_heads(self) -> int:
        return self.count("num_key_value_heads", self.heads)

    def expert_counts(self) -> tuple[int, int]:
        either = self.get("num_local_experts"), self.get("num_experts")  # transformers takes one name for the other
        count = self.count("num_local_experts" if either[1] is None else "num_experts", most=LARGEST)
        return count, self.count("num_experts_per_tok", most=count)

    def flag(self, key: str) -> bool:
        value = self.get(key, False)
        if value not in (True, False):
            raise InputError(f"{self.label(key)} must be true or false, not {value!r:.80}")
        return bool(value)

    def table(self, key: str) -> dict[str, Any]:
        value = self.get(key) or {}
        require(self.label(key), value, dict, lambda _: True, "a JSON object")
        return dict(value)

    def window(self) -> int:
        return self.count("sliding_window", 0, least=0)

    def sliding_layers(self, default: Iterable[bool]) -> list[bool]:
        """Which layers have the window: `layer_types` tells, or else `default`."""
        return self.layers_of_type("sliding_attention", default)

    def layers_of_type(self, special: str, default: Iterable[bool]) -> list[bool]:
        """Which layers `layer_types` calls `special`, or else `default`. The others must have full attention."""
        kinds = self.per_layer("layer_types", (special if each else "full_attention" for each in default))
        if unknown := [kind for kind in kinds if kind not in ("full_attention", special)]:
            raise UnsupportedModelError(f"it has layers of type {unknown[0]!r}")
        return [kind == special for kind in kinds]

    def layer_numbers(self, key: str, default: Iterable[int] = ()) -> list[int]:
        numbers = self.get(key, list(default))
        require(self.label(key), numbers, list, lambda _: True, "a list of layers")
        return list(numbers)

    def rope_parameters(self) -> dict[str, Any]:
        """In one table, wherever an older config has put them."""
        newer, older = self.table("rope_parameters"), self.table("rope_scaling")
        parameters = {key: self.get(key) for key in ("rope_theta", "partial_rotary_factor")} | (older or newer)
        parameters.setdefault("rope_type", parameters.get("type", "default"))
        return parameters | {_ORIGINAL: self.get(_ORIGINAL, parameters.get(_ORIGINAL))}

    def rope_parameters_by_type(self, sliding_theta: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """For the layers without a window, and for those with one. An older config's `rope_theta` and `rope_scaling`
        apply only to the first."""
        tables: dict[str, Any] = {"full_attention": {}, "sliding_attention": {}} | self.table("rope_parameters")
        if len(tables) > 2 or not all(isinstance(table, dict) for table in tables.values()):
            raise UnsupportedModelError("its rope_parameters are not a table for each type of layer")
        full = {"rope_theta": self.get("rope_theta")} | tables["full_attention"] | self.table("rope_scaling")
        return full, {"rope_theta": sliding_theta} | tables["sliding_attention"]

    @np.errstate(all="ignore")  # frequencies that overflow are refused at the end
    def rope(self, parameters: Mapping[str, Any] | None = None, *, partial: bool = False, head_dim: int = 0) -> Rope:
        given = _RopeParameters(self.rope_parameters() if parameters is None else parameters)
        kind = given.get("rope_type", given.get("type", "default"))
        if kind not in _ROPE_TYPES:
            raise UnsupportedModelError(f"its RoPE type is {kind!r}, not one of {', '.join(_ROPE_TYPES)}")
        theta = given.number("rope_theta", above=1)
        head_dim, share = head_dim or self.head_dim, given.number("partial_rotary_factor", 1)
        size = head_dim if kind == "proportional" and share <= 1 else int(head_dim * share)
        rounds_up = partial and kind == "default"  # transformers then rotates an odd size as one more dimension
        self._check_rotated(size + size % 2 if rounds_up else size, head_dim, partial)
        if kind == "proportional":
            return rope.proportional(theta, size, share, given.number("factor", 1))
        if kind in ("default", "linear"):
            return rope.plain(theta, size, given.number("factor") if kind == "linear" else 1)
        context = self.count("max_position_embeddings")
        original = given.number(_ORIGINAL, context, above=1)
        factor = given.number("factor", None if kind == "llama3" else context / original)
        if kind == "llama3":
            low, high = given.number("low_freq_factor"), given.number("high_freq_factor")
            return rope.llama3(theta, size, factor, original, low, high)
        if kind == "yarn":
            return given.yarn(theta, size, factor, original)
        return given.longrope(theta, size, factor, original)


class _RopeParameters(Values):
    def label(self, key: str) -> str:
        return f"its config's RoPE parameter {key}"

    def yarn(self, theta: float, size: int, factor: float, original: float) -> Rope:
        scale = rope.yarn_scale(factor)
        if self.get("mscale") and self.get("mscale_all_dim"):
            above, below = (rope.yarn_scale(factor, self.number(key)) for key in ("mscale", "mscale_all_dim"))
            scale = above / below
        return rope.yarn(
            theta,
            size,
            factor,
            original,
            scale=self.number("attention_factor", scale),
            beta_fast=self.number("beta_fast") if self.get("beta_fast") else 32,
            beta_slow=self.number("beta_slow") if self.get("beta_slow") else 1,
            truncate=bool(self.get("truncate", True)),
        )

    def longrope(self, theta: float, size: int, factor: float, original: float) -> Rope:
        def fits(divisors: list[Any]) -> bool:
            return len(divisors) == size // 2 and all(isinstance(each, Real) and float(each) > 0 for each in divisors)

        for key in ("short_factor", "long_factor"):
            require(self.label(key), self.get(key), list, fits, f"a list of {size // 2} numbers above 0")
        scale = self.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1)) / math.log(original)))
        return rope.longrope(theta, self.get("short_factor"), self.get("long_factor"), int(original), scale)


def stretched_context(limit: int, config: Mapping[str, Any]) -> int:
    """The context of a model of any family, whose config gives `limit`.

    People turn on YaRN or linear scaling by adding its parameters, and leave `max_position_embeddings` as it was.
    Gemma 3 is the exception: it was trained with its scaling, which its limit already counts.
    """
    table = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(table, Mapping) or config.get("model_type") == "gemma3_text":
        return limit
    longest = limit
    for parameters in (table, *table.values()):  # some families have a table for each type of layer
        if not isinstance(parameters, Mapping):
            continue
        kind, factor = parameters.get("rope_type", parameters.get("type")), parameters.get("factor")
        original = config.get(_ORIGINAL) or parameters.get(_ORIGINAL) or limit
        if kind in ("yarn", "linear") and isinstance(factor, int | float) and isinstance(original, int | float):
            longest = max(longest, int(factor * original) if math.isfinite(factor * original) else 0)
    return longest


def check_sizes(config: Mapping[str, Any]) -> None:
    """Refuse a size of zero or less in a config of any family, before a model's code divides by it."""
    for key in (*_SIZES, *_OLDER_SIZES):
        if isinstance(config.get(key), int):
            require_count(f"its config's {key}", config[key], 1)
    if isinstance(text := config.get("text_config"), Mapping):
        check_sizes(text)
