"""The layout of Gemma 4's assistant, and how its config.json gives it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from foredraft.candidates.published.layout import OUTPUT, UNUSED, HeadLayout, Shapes, merged, section
from foredraft.engine.errors import InputError
from foredraft.models.config import Config
from foredraft.models.family import family_of
from foredraft.models.spec import Dense, ModelSpec, RmsNorm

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


class AssistantLayout(HeadLayout):
    kind, architectures, plain = "Gemma 4 assistant", _ARCHITECTURES, _PLAIN

    clusters = best_clusters = 0
    """If not 0, the tokens are in `clusters` groups of one size, and only those in the best few are scored."""

    def __init__(self, spec: ModelSpec, target_hidden: int) -> None:
        """`spec` describes its layers as those of a Gemma 4 model, in which each would have a KV cache of its own."""
        assert isinstance(spec.final_norm, RmsNorm)
        self.vocab_size = self.draft_vocab_size = spec.vocab_size
        self.hidden, self.target_hidden, self.norm = spec.hidden, target_hidden, spec.final_norm
        self.attentions = list(spec.attentions.values())
        self._mlp_sizes = [layer.feed_forward.size for layer in spec.layers if isinstance(layer.feed_forward, Dense)]
        if len(self._mlp_sizes) < len(spec.layers):
            raise self.refusal("experts")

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
        for index, (attention, mlp_size) in enumerate(zip(self.attentions, self._mlp_sizes, strict=True)):
            queries = attention.heads * attention.head_dim
            layer = {f"{name}_layernorm.weight": [hidden] for name in LAYER_NORMS} | {
                "self_attn.q_proj.weight": [queries, hidden],
                "self_attn.q_norm.weight": [attention.head_dim],
                "self_attn.o_proj.weight": [hidden, queries],
                "mlp.gate_proj.weight": [mlp_size, hidden],
                "mlp.up_proj.weight": [mlp_size, hidden],
                "mlp.down_proj.weight": [hidden, mlp_size],
                "layer_scalar": [1],
            }
            shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
        return shapes


class AssistantConfig(AssistantLayout):
    def __init__(self, config: dict[str, Any]) -> None:
        text = section(config, "text_config") | {"architectures": None, "model_type": _FAMILIES[config["model_type"]]}
        self._check_plain(merged(text, config))
        own = Config(config, {})
        super().__init__(family_of(text).spec(text | {"num_kv_shared_layers": 0}), own.count("backbone_hidden_size"))
        self._tied = bool(config.get("tie_word_embeddings", True))
        if own.flag("use_ordered_embeddings"):
            self.clusters = own.count("num_centroids", 2048)
            self.best_clusters = own.count("centroid_intermediate_top_k", 32, most=self.clusters)
            if self.vocab_size % self.clusters:
                raise InputError(f"its {self.vocab_size} tokens don't divide into {self.clusters} clusters")

    def tensor_name(self, key: str) -> str:
        if key == "model.embed_tokens.weight":  # its inputs are embedded by the target
            return OUTPUT if self._tied else UNUSED
        return key.removeprefix("model.")
