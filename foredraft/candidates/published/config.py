"""What the config.json of every published head says: the shape of its layers, and how it fits its target."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from foredraft.engine.errors import InputError, UnsupportedModelError, require
from foredraft.models.config import Config

EMBEDDING, OUTPUT = "embed_tokens.weight", "lm_head.weight"
UNUSED = "unused"

Shapes = dict[str, list[int]]

_WITHOUT_DEFAULTS = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "num_attention_heads"])
_ROPES = ("default", "linear", "llama3", "yarn")
_PLAIN = {"hidden_act": "silu", "partial_rotary_factor": 1, "quantization_config": None}


class PublishedConfig(Config):
    """The config of a Llama model of a few layers, and what a head adds to it."""

    kind: ClassVar[str]
    """What errors call such a head."""
    architectures: ClassVar[Collection[str]]
    plain: ClassVar[Mapping[str, Any]]
    """Each of these keys makes another network, unless it is absent or has the value here."""

    def __init__(self, config: dict[str, Any], *sections: dict[str, Any]) -> None:
        """Speculators nests the layers' settings, and a kind may have `sections` of its own. Later ones win."""
        self.nested = section(config, "transformer_layer_config")
        parts = self.nested, config, *sections
        settings = {key: value for part in parts for key, value in part.items() if value is not None}
        self._check_layout(settings)
        super().__init__(settings, _WITHOUT_DEFAULTS)
        self.intermediate = self.count("intermediate_size")
        if self.heads % self.kv_heads:
            raise InputError(f"its {self.heads} heads can't share {self.kv_heads} key-value heads")
        self.draft_vocab_size = self.count("draft_vocab_size", self.vocab_size)
        self.target_hidden = self.count("target_hidden_size", self.hidden)
        self.target_name = section(section(config, "speculators_config"), "verifier").get("name_or_path")
        """The model that it was trained for, if it says."""

        sliding = self.sliding_layers([self.flag("use_sliding_window")] * self.layer_count)
        self.windows = [self.count("sliding_window") if each else 0 for each in sliding]
        """For each layer; 0 where it attends to everything."""

        # A head has a RoPE of its own: those of EAGLE-3's authors rotate by 10000, whatever their targets do.
        rope = self.table("rope_parameters") or self.table("rope_scaling")
        rope = section(rope, "sliding_attention") or rope  # of a table for each type of layer, Speculators uses this
        if (kind := rope.get("rope_type", rope.get("type", "default"))) not in _ROPES:
            raise UnsupportedModelError(f"its RoPE type is {kind!r}, not one of {', '.join(_ROPES)}")
        self.rotary = self.rope({"rope_theta": self.get("rope_theta")} | rope)

    @abstractmethod
    def layers(self, count: int) -> tuple[int, ...]:
        """The layers whose inputs it reads, if any, in a target of `count` layers."""

    @abstractmethod
    def tensor_name(self, key: str) -> str:
        """What `shapes` calls the tensor that a file has under `key`, or UNUSED."""

    @abstractmethod
    def shapes(self, present: Collection[str]) -> Shapes:
        """Its tensors, given the names of those that its files have."""

    def refusal(self, flaw: str) -> UnsupportedModelError:
        return UnsupportedModelError(f"a layout with {flaw} is not supported; use a plain {self.kind} head")

    def _check_layout(self, settings: dict[str, Any]) -> None:
        names = settings.get("architectures", [])
        require("architectures", names, list, lambda _: True, "a list")
        for name in names:
            if name not in self.architectures:
                raise self.refusal(f"the architecture {name}")
        for key, plain in {**_PLAIN, **self.plain}.items():
            if settings.get(key, plain) != plain:
                raise self.refusal(f"{key}={settings[key]!r:.40}")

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


def section(config: dict[str, Any], key: str) -> dict[str, Any]:
    part = config.get(key) or {}
    require(key, part, dict, lambda _: True, "a JSON object")
    return part


def are_different_layers(ids: list[Any]) -> bool:
    return all(type(each) is int and each >= 0 for each in ids) and len(ids) == len(set(ids))
