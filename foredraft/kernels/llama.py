"""What "Llama-shaped" means, for the backends that run such a model with their own code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foredraft.engine.errors import UnsupportedModelError

_FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_STATIC_ROPES = ("default", "linear", "llama3", "yarn")
_FOREIGN_SETTINGS = ("quantization_config", "per_layer_config")


@dataclass(frozen=True, eq=False)
class LlamaShape:
    """Pre-norm layers of rotary grouped-query attention and a SwiGLU, with RMS norms."""

    family: str
    vocab_size: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    context_limit: int
    norm_eps: float
    windows: tuple[int, ...]
    """For each layer, how many positions a token attends to, itself included; 0 for all."""
    inv_freq: Tensor  # [rotary dimensions / 2], float32
    rope_scale: float
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied: bool

    @property
    def layers(self) -> int:
        return len(self.windows)

    @classmethod
    def from_config(cls, config: Any) -> LlamaShape:
        """Read a transformers config, or say what in it is not wholly understood."""
        family = config.model_type
        if family not in _FAMILIES:
            raise UnsupportedModelError(f"its model type is {family!r}, not one of {', '.join(_FAMILIES)}")
        if config.architectures and _FAMILIES[family] not in config.architectures:
            raise UnsupportedModelError(f"its architecture is {config.architectures[0]}, not {_FAMILIES[family]}")
        if config.hidden_act not in ("silu", "swish"):
            raise UnsupportedModelError(f"its activation is {config.hidden_act!r}, not 'silu'")
        if not getattr(config, "is_causal", True):
            raise UnsupportedModelError("its attention is not causal")
        settings = config.to_dict()
        for setting in _FOREIGN_SETTINGS:
            if settings.get(setting):
                raise UnsupportedModelError(f"its config has a {setting}")
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        if heads % kv_heads:
            raise UnsupportedModelError(f"its {heads} heads don't divide among {kv_heads} key-value heads")
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        inv_freq, rope_scale = _rope(config, head_dim)
        attention_bias = family in ("llama", "qwen3") and config.attention_bias
        return cls(
            family=family,
            vocab_size=config.vocab_size,
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            context_limit=config.max_position_embeddings,
            norm_eps=config.rms_norm_eps,
            windows=_windows(config),
            inv_freq=inv_freq,
            rope_scale=rope_scale,
            qk_norm=family == "qwen3",
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=family == "llama" and config.mlp_bias,
            tied=config.tie_word_embeddings,
        )

    def projections(self, layer: int) -> dict[str, list[str]]:
        """The modules whose weights, stacked by rows, make each of a layer's four matrices."""
        fused = self.family == "phi3"
        names = {
            "qkv": ["self_attn.qkv_proj"] if fused else [f"self_attn.{part}_proj" for part in "qkv"],
            "output": ["self_attn.o_proj"],
            "gate_up": ["mlp.gate_up_proj"] if fused else ["mlp.gate_proj", "mlp.up_proj"],
            "down": ["mlp.down_proj"],
        }
        return {role: [f"model.layers.{layer}.{name}" for name in parts] for role, parts in names.items()}

    def has_bias(self, role: str) -> bool:
        return {"qkv": self.qkv_bias, "output": self.output_bias}.get(role, self.mlp_bias)


def _rope(config: Any, head_dim: int) -> tuple[Tensor, float]:
    parameters = config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind not in _STATIC_ROPES:
        raise UnsupportedModelError(f"its RoPE type is {kind!r}, not one of {', '.join(_STATIC_ROPES)}")
    share = parameters.get("partial_rotary_factor", 1.0)
    rotary = int(head_dim * share)
    if rotary % 2 or (share != 1 and config.model_type != "phi3"):
        raise UnsupportedModelError(f"it rotates {rotary} of each head's {head_dim} dimensions")
    with torch.device("cpu"):
        if kind == "default":
            return 1.0 / parameters["rope_theta"] ** (torch.arange(0, rotary, 2, dtype=torch.float32) / rotary), 1.0
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        inv_freq, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return inv_freq.float(), float(scale)


def _windows(config: Any) -> tuple[int, ...]:
    window = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None)
    if config.model_type in ("qwen2", "qwen3") and kinds:
        if len(kinds) != config.num_hidden_layers:
            raise UnsupportedModelError(f"it has {len(kinds)} layer types for {config.num_hidden_layers} layers")
        if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
            raise UnsupportedModelError(f"it has layers of type {min(unknown)!r}")
        return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
    if kinds or (window and config.model_type == "llama"):  # its cache would heed them, its masks not
        raise UnsupportedModelError(f"a {config.model_type} config doesn't define its sliding window or layer types")
    return (window,) * config.num_hidden_layers
