"""What the config.json of Gemma 4's assistant says."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from foredraft.candidates.published.config import OUTPUT, UNUSED, PublishedConfig, Shapes, section
from foredraft.engine.errors import InputError
from foredraft.models.family import family_of
from foredraft.models.spec import ModelSpec

_FAMILIES = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}
_ARCHITECTURES = ("Gemma4AssistantForCausalLM", "Gemma4UnifiedAssistantForCausalLM")
_PLAIN = {
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": False,
    "use_double_wide_mlp": False,
    "attention_bias": False,
}
LAYER_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")
CENTROIDS, ORDERING = "masked_embedding.centroids.weight", "masked_embedding.token_ordering"


def is_assistant(config: dict[str, Any]) -> bool:
    return str(config.get("model_type")) in _FAMILIES


class AssistantConfig(PublishedConfig):
    kind, architectures, plain = "Gemma 4 assistant", _ARCHITECTURES, _PLAIN

    def __init__(self, config: dict[str, Any]) -> None:
        text = section(config, "text_config") | {"architectures": None, "model_type": _FAMILIES[config["model_type"]]}
        super().__init__(text, config)
        self.target_hidden = self.count("backbone_hidden_size")
        self.tied = bool(config.get("tie_word_embeddings", True))
        # The family refuses layers that share a cache which none of them fills, so they are read as if each had one.
        self.attentions = list(family_of(text).spec(text | {"num_kv_shared_layers": 0}).attentions.values())

        self.clusters = self.count("num_centroids", 2048) if self.flag("use_ordered_embeddings") else 0
        """If not 0, the tokens are in this many clusters of one size, and only those in the best few are scored."""
        if self.clusters:
            self.best_clusters = self.count("centroid_intermediate_top_k", 32, most=self.clusters)
            if self.vocab_size % self.clusters:
                raise InputError(f"its {self.vocab_size} tokens don't divide into {self.clusters} clusters")

    def layers(self, count: int) -> tuple[int, ...]:
        return ()

    def lenders(self, target: ModelSpec) -> list[int]:
        """For each of its layers, the target's layer whose keys and values it attends to: the last of its type."""
        last = {bool(attention.window): index for index, attention in target.attentions.items()}
        for own in self.attentions:
            lent = target.attentions.get(last.get(bool(own.window), -1))
            if lent is None or (lent.kv_heads, lent.head_dim) != (own.kv_heads, own.head_dim):
                found = f"{lent.kv_heads} of size {lent.head_dim}" if lent else "no such layer"
                raise InputError(
                    f"it reads {own.kv_heads} key-value heads of size {own.head_dim} from a layer "
                    f"{'with' if own.window else 'without'} a window, and the model has {found}; "
                    "use the assistant that was published for this model"
                )
        return [last[bool(own.window)] for own in self.attentions]

    def tensor_name(self, key: str) -> str:
        if key == "model.embed_tokens.weight":  # its inputs are embedded by the target
            return OUTPUT if self.tied else UNUSED
        return key.removeprefix("model.")

    def shapes(self, present: Collection[str]) -> Shapes:
        hidden = self.hidden
        shapes = {
            "pre_projection.weight": [hidden, 2 * self.target_hidden],
            "post_projection.weight": [self.target_hidden, hidden],
            "norm.weight": [hidden],
            OUTPUT: [self.vocab_size, hidden],
        }
        if self.clusters:
            shapes |= {CENTROIDS: [self.clusters, hidden], ORDERING: [self.vocab_size]}
        for index, attention in enumerate(self.attentions):
            queries = attention.heads * attention.head_dim
            layer = {f"{name}_layernorm.weight": [hidden] for name in LAYER_NORMS} | {
                "self_attn.q_proj.weight": [queries, hidden],
                "self_attn.q_norm.weight": [attention.head_dim],
                "self_attn.o_proj.weight": [hidden, queries],
                "mlp.gate_proj.weight": [self.intermediate, hidden],
                "mlp.up_proj.weight": [self.intermediate, hidden],
                "mlp.down_proj.weight": [hidden, self.intermediate],
                "layer_scalar": [1],
            }
            shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
        return shapes
