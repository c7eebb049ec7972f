"""What the config.json of a published EAGLE-3 head says, in the spellings of its authors, SpecForge and Speculators."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from foredraft.engine.errors import InputError, UnsupportedModelError, require, require_count

_ARCHITECTURES = (
    "LlamaForCausalLM",
    "LlamaForCausalLMEagle3",
    "Eagle3LlamaForCausalLM",
    "Eagle3Speculator",
    "Eagle3DraftModel",
)
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_ROPES = ("default", "linear", "llama3", "yarn")
# Each of these makes another network, unless it is absent or has the value here.
_PLAIN = {
    "num_hidden_layers": 1,
    "hidden_act": "silu",
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "fc_norm": False,  # this and the next are EAGLE 3.1
    "norm_output": False,
    "norm_before_fc": False,
    "parallel_drafting": False,
    "use_sliding_window": False,
    "layer_types": ["full_attention"],
    "partial_rotary_factor": 1,
    "logit_scale": 1,
    "quantization_config": None,
}


def is_eagle3(config: dict[str, Any]) -> bool:
    """Whether a config.json is that of an EAGLE-3 head, of a layout that loads or not."""
    # The authors' own are called LlamaForCausalLM, and differ from EAGLE-2's only by the draft vocabulary.
    names = f"{config.get('architectures')} {config.get('speculators_model_type')}"
    return "eagle3" in names.lower() or "draft_vocab_size" in config


@dataclass(frozen=True, eq=False)
class Eagle3Config:
    vocab_size: int
    draft_vocab_size: int
    hidden: int
    target_hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    norm_before_residual: bool
    inv_freq: Tensor  # [head_dim / 2], float32
    rope_scale: float
    named_layers: tuple[int, ...] | None

    @classmethod
    def read(cls, config: dict[str, Any]) -> Eagle3Config:
        """Or say what in it is wrong, or not wholly understood."""
        inner, eagle = _section(config, "transformer_layer_config"), _section(config, "eagle_config")
        settings = {key: value for part in (inner, eagle, config) for key, value in part.items() if value is not None}
        _check_layout(settings)

        def size(key: str, default: int | None = None) -> int:
            value: Any = settings.get(key, default)
            require_count(key, value, 1)
            return value

        vocab_size, hidden, heads = size("vocab_size"), size("hidden_size"), size("num_attention_heads")
        kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
        if heads % kv_heads or head_dim % 2:
            raise InputError(f"{heads} heads of size {head_dim} can't be rotated and share {kv_heads} key-value heads")
        norm_eps = settings.get("rms_norm_eps", 1e-6)
        require("rms_norm_eps", norm_eps, Real, lambda eps: eps > 0, "above 0")
        inv_freq, rope_scale = _rope(settings, head_dim)
        return cls(
            vocab_size=vocab_size,
            draft_vocab_size=size("draft_vocab_size", vocab_size),
            hidden=hidden,
            target_hidden=size("target_hidden_size", hidden),
            intermediate=size("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            norm_eps=norm_eps,
            norm_before_residual=bool(settings.get("norm_before_residual", bool(inner))),  # as vLLM reads it
            inv_freq=inv_freq,
            rope_scale=rope_scale,
            named_layers=_named_layers(config.get(_LAYER_IDS), eagle.get(_LAYER_IDS)),
        )

    def layers(self, count: int) -> tuple[int, ...]:
        """The three layers whose inputs it reads, in a target of `count` layers."""
        return self.named_layers or (2, count // 2, count - 3)


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key) or {}
    require(key, section, dict, lambda _: True, "a JSON object")
    return section


def _check_layout(settings: dict[str, Any]) -> None:
    names = settings.get("architectures", [])
    require("architectures", names, list, lambda _: True, "a list")
    flaws = [f"the architecture {name}" for name in names if name not in _ARCHITECTURES]
    flaws += [f"{key}={settings[key]!r:.40}" for key, plain in _PLAIN.items() if settings.get(key, plain) != plain]
    flaws += [key for key in settings if key.endswith("layer_ids") and key != _LAYER_IDS]
    if flaws:
        raise UnsupportedModelError(f"a layout with {flaws[0]} is not supported; use a plain EAGLE-3 head")


def _named_layers(outer: Any, nested: Any) -> tuple[int, ...] | None:
    """vLLM's ids, at the top of a config, name the layers whose inputs are read. SpecForge's, inside
    `eagle_config`, name those whose outputs are, so the usual low one is 1; a 2 there is vLLM's count."""
    if not (ids := nested or outer):
        return None

    def are_three(ids: list[Any]) -> bool:
        return all(type(each) is int and each >= 0 for each in ids) and len(ids) == len(set(ids)) == 3

    require(_LAYER_IDS, ids, list, are_three, "three different layers")
    shift = 1 if nested and min(ids) != 2 else 0
    return tuple(sorted(each + shift for each in ids))


def _rope(settings: dict[str, Any], head_dim: int) -> tuple[Tensor, float]:
    """A head has a RoPE of its own: the authors' rotate by 10000, whatever their targets do."""
    rope = _section(settings, "rope_parameters") or _section(settings, "rope_scaling")
    kind = rope.get("rope_type", rope.get("type", "default"))
    theta = rope.get("rope_theta", settings.get("rope_theta", 10000.0))
    require("rope_theta", theta, Real, lambda theta: theta > 0, "above 0")
    if kind not in _ROPES or rope.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedModelError(f"its RoPE is {rope}, not a whole one of type {', '.join(_ROPES)}")
    with torch.device("cpu"):
        if kind == "default":
            return 1.0 / theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim), 1.0
        from transformers import LlamaConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        try:
            one_head = LlamaConfig(
                hidden_size=head_dim,
                num_attention_heads=1,
                max_position_embeddings=settings.get("max_position_embeddings", 2048),
                rope_parameters=rope | {"rope_type": kind, "rope_theta": theta},
            )
            inv_freq, scale = ROPE_INIT_FUNCTIONS[kind](one_head)
        except Exception as error:  # transformers' checks raise errors of several unrelated kinds
            raise InputError(f"its RoPE settings {rope} are wrong: {' '.join(str(error).split())}") from None
    return inv_freq.float(), float(scale)
