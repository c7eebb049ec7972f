"""Undoes llama.cpp's conversion of a Llama-shaped model: gives its config, and its tensors by their old names."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.kernels.llama import LlamaShape
from foredraft.kernels.native.gguf_file import GgufFile
from foredraft.kernels.native.weights import EMBEDDING, HEAD, Blocks

ARCHITECTURES = ("llama", "phi3", "qwen2", "qwen3")  # Mistral's files say "llama"

_MODULES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling, worked out for each frequency
# Settings that change the arithmetic, and the value at which they don't.
_NEUTRAL = {
    "expert_count": 0,
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}


class GgufModel:
    """The `Tensors` of a GGUF file, with its `config` and `shape`."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, file.require("general.architecture")
        if self.architecture not in ARCHITECTURES:
            raise UnsupportedModelError(
                f"its architecture is {self.architecture!r}, not one of {', '.join(ARCHITECTURES)}"
            )
        if (kind := file.metadata.get("general.type", "model")) != "model":
            raise UnsupportedModelError(f"its type is {kind!r}, not a whole model")
        for key, neutral in _NEUTRAL.items():
            if self._setting(key, neutral) != neutral:
                raise UnsupportedModelError(f"its {self.architecture}.{key} is {self._setting(key)}")
        if "token_embd.weight" not in file.shapes:
            raise InputError(f"{file.path} has no weights; give a whole model's file")
        self.config = self._config()
        self.shape = self._shape()
        self._names = self._tensor_names()
        if unknown := set(file.types) - {*self._names.values(), _ROPE_DIVISORS}:
            raise UnsupportedModelError(f"it has a tensor {min(unknown)}, which the native backend has no place for")

    def __contains__(self, name: str) -> bool:
        return self._names.get(name) in self.file.types

    def __getitem__(self, name: str) -> Tensor | Blocks:
        heads = {"q_proj": self.shape.heads, "k_proj": self.shape.kv_heads}.get(name.split(".")[-2])
        if self.architecture != "llama" or heads is None:
            return self.file.tensor(self._names[name])
        # There, RoPE turns neighbouring rows of a head; here, row i of its first half with row i of its second.
        rows = np.arange(heads * self.shape.head_dim).reshape(heads, -1, 2).swapaxes(1, 2).flatten()
        return self.file.tensor(self._names[name], rows)

    def _setting(self, key: str, default: Any = None) -> Any:
        key = f"{self.architecture}.{key}"
        value = self.file.require(key) if default is None else self.file.metadata.get(key, default)
        if isinstance(value, list):
            raise UnsupportedModelError(f"its {key} differs from layer to layer")
        return value

    def _config(self) -> Any:
        from transformers import AutoConfig

        setting = self._setting
        hidden, heads = setting("embedding_length"), setting("attention.head_count")
        head_dim = setting("attention.key_length", hidden // heads)
        if setting("attention.value_length", head_dim) != head_dim:
            raise UnsupportedModelError("its keys and values differ in size")
        if setting("block_count") > len(self.file.types):
            raise InputError(f"{self.file.path} lacks most of its {setting('block_count')} layers; convert it again")
        return AutoConfig.for_model(
            self.architecture,
            vocab_size=self.file.shapes["token_embd.weight"][0],
            hidden_size=hidden,
            intermediate_size=setting("feed_forward_length"),
            num_hidden_layers=setting("block_count"),
            num_attention_heads=heads,
            num_key_value_heads=setting("attention.head_count_kv", heads),
            head_dim=head_dim,
            max_position_embeddings=setting("context_length"),
            rms_norm_eps=setting("attention.layer_norm_rms_epsilon"),
            rope_parameters=self._rope(head_dim),
            tie_word_embeddings="output.weight" not in self.file.types,
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        )

    def _rope(self, head_dim: int) -> dict[str, Any]:
        setting = self._setting
        if "rope_factors_long.weight" in self.file.types:
            raise UnsupportedModelError("its RoPE type is 'longrope'")
        rope = {"rope_type": "default", "rope_theta": setting("rope.freq_base", 10000.0)}
        if (rotary := setting("rope.dimension_count", head_dim)) != head_dim:
            rope["partial_rotary_factor"] = rotary / head_dim
        kind = setting("rope.scaling.type", "linear")
        factor = setting("rope.scaling.factor", setting("rope.scale_linear", 1.0)) or 1.0
        if kind not in ("none", "linear", "yarn"):
            raise UnsupportedModelError(f"its RoPE type is {kind!r}")
        if kind != "none" and factor != 1:
            rope |= {"rope_type": kind, "factor": factor}
        if rope["rope_type"] == "yarn":
            original = setting("rope.scaling.original_context_length", setting("context_length"))
            rope["original_max_position_embeddings"] = original
            rope["beta_fast"] = setting("rope.scaling.yarn_beta_fast", 32.0)
            rope["beta_slow"] = setting("rope.scaling.yarn_beta_slow", 1.0)
        return rope

    def _shape(self) -> LlamaShape:
        """The config's shape, with what only the tensors tell or the architecture's config can't say."""
        shape, present = LlamaShape.from_config(self.config), self.file.types
        if _ROPE_DIVISORS in present:
            divisors = self.file.tensor(_ROPE_DIVISORS)
            if not isinstance(divisors, Tensor) or divisors.shape != shape.inv_freq.shape:
                raise UnsupportedModelError(f"its {_ROPE_DIVISORS} doesn't fit its heads")
            shape = replace(shape, inv_freq=shape.inv_freq / divisors)
        # Qwen's windows cover only some layers, and are off in every released model.
        window = self._setting("attention.sliding_window", 0) if self.architecture in ("llama", "phi3") else 0
        return replace(
            shape,
            windows=(window,) * shape.layers,
            qkv_bias="blk.0.attn_q.bias" in present or "blk.0.attn_qkv.bias" in present,
            output_bias="blk.0.attn_output.bias" in present,
            mlp_bias="blk.0.ffn_down.bias" in present,
        )

    def _tensor_names(self) -> dict[str, str]:
        """For each tensor that the shape calls for, its name in the file."""
        shape = self.shape
        names = {EMBEDDING: "token_embd.weight", HEAD: "output.weight", "model.norm.weight": "output_norm.weight"}
        norms = [module for module in _MODULES if "layernorm" in module or (shape.qk_norm and "_norm" in module)]
        for layer in range(shape.layers):
            prefix = f"model.layers.{layer}."
            wanted = [(norm, "weight") for norm in norms]
            for role, modules in shape.projections(layer).items():
                kinds = ("weight", "bias") if shape.has_bias(role) else ("weight",)
                wanted += [(module.removeprefix(prefix), kind) for module in modules for kind in kinds]
            names |= {f"{prefix}{module}.{kind}": f"blk.{layer}.{_MODULES[module]}.{kind}" for module, kind in wanted}
        return names
