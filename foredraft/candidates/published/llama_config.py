"""What the configs of EAGLE-3 and DFlash share: a few Llama layers over the target's hidden states."""

from __future__ import annotations

from typing import Any

from foredraft.candidates.published.layout import EMBEDDING, OUTPUT, HeadLayout, Shapes, merged, section
from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.models.config import Config

_WITHOUT_DEFAULTS = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "num_attention_heads"])
_ROPES = ("default", "linear", "llama3", "yarn")


class LlamaHeadConfig(Config, HeadLayout):
    def __init__(self, config: dict[str, Any], *sections: dict[str, Any]) -> None:
        """A kind may keep settings in `sections` of its own, which win over the rest of `config`."""
        self.nested = section(config, "transformer_layer_config")
        """Where Speculators keeps the layers' settings. It is empty in other layouts."""
        settings = merged(self.nested, config, *sections)
        self._check_plain(settings)
        super().__init__(settings, _WITHOUT_DEFAULTS)
        self.intermediate = self.count("intermediate_size")
        if self.heads % self.kv_heads:
            raise InputError(f"its {self.heads} heads can't share {self.kv_heads} key-value heads")
        self.draft_vocab_size = self.count("draft_vocab_size", self.vocab_size)
        self.target_hidden = self.count("target_hidden_size", self.hidden)
        self.target_name = section(section(config, "speculators_config"), "verifier").get("name_or_path")

        sliding = self.sliding_layers([self.flag("use_sliding_window")] * self.layer_count)
        self.windows = [self.count("sliding_window") if each else 0 for each in sliding]
        """For each layer; 0 where it attends to everything."""

        # A head doesn't inherit its target's RoPE: with no rope_theta, as from EAGLE-3's authors, the base is 10000.
        rope = self.table("rope_parameters") or self.table("rope_scaling")
        rope = section(rope, "sliding_attention") or rope  # Speculators' choice, if each type of layer has its own
        if (kind := rope.get("rope_type", rope.get("type", "default"))) not in _ROPES:
            raise UnsupportedModelError(f"its RoPE type is {kind!r}, not one of {', '.join(_ROPES)}")
        self.rotary = self.rope({"rope_theta": self.get("rope_theta")} | rope)

    def may_lack(self, name: str) -> bool:
        """The target's embedding and output layer stand in where their shapes fit."""
        whole, as_wide = self.draft_vocab_size == self.vocab_size, self.hidden == self.target_hidden
        return {"d2t": whole, EMBEDDING: as_wide, OUTPUT: whole and as_wide}.get(name, False)

    def _end_shapes(self, layers_read: int) -> Shapes:
        """The tensors before and after its layers."""
        return {
            EMBEDDING: [self.vocab_size, self.hidden],
            "fc.weight": [self.hidden, layers_read * self.target_hidden],
            "norm.weight": [self.hidden],
            OUTPUT: [self.draft_vocab_size, self.hidden],
            "d2t": [self.draft_vocab_size],
        }

    def _layer_shapes(self, attention_inputs: int, *, qk_norm: bool) -> Shapes:
        hidden, queries, keys = self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = {
            "input_layernorm.weight": [hidden],
            "self_attn.q_proj.weight": [queries, attention_inputs],
            "self_attn.k_proj.weight": [keys, attention_inputs],
            "self_attn.v_proj.weight": [keys, attention_inputs],
            "self_attn.o_proj.weight": [hidden, queries],
            "post_attention_layernorm.weight": [hidden],
            "mlp.gate_proj.weight": [self.intermediate, hidden],
            "mlp.up_proj.weight": [self.intermediate, hidden],
            "mlp.down_proj.weight": [hidden, self.intermediate],
        }
        if self.flag("attention_bias"):
            shapes |= {f"self_attn.{part}_proj.bias": shapes[f"self_attn.{part}_proj.weight"][:1] for part in "qkvo"}
        return shapes | {f"self_attn.{part}_norm.weight": [self.head_dim] for part in "qk" if qk_norm}


def are_different_layers(ids: list[Any]) -> bool:
    return all(type(each) is int and each >= 0 for each in ids) and len(ids) == len(set(ids))
