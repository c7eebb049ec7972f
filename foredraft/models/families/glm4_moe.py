"""GLM-4.5: partial RoPE, and in all but the first layers experts that a sigmoid chooses, beside a shared one."""

from foredraft.engine.errors import UnsupportedModelError
from foredraft.models.config import Config
from foredraft.models.family import Family, Gguf
from foredraft.models.metadata import Metadata
from foredraft.models.names import GGUF_NAMES, TRANSFORMERS_NAMES, Names
from foredraft.models.settings import Settings
from foredraft.models.spec import Attention, Experts, ModelSpec, Router

DEFAULTS = {
    "vocab_size": 151552,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
}
_MLP = "model.layers.{}.mlp"
# A dense layer and a shared expert have the same roles, under different names.
NAMES: Names = TRANSFORMERS_NAMES | {
    "gate_up": [(f"{module}.gate_proj", f"{module}.up_proj") for module in (_MLP, f"{_MLP}.shared_experts")],
    "down": [(f"{_MLP}.down_proj",), (f"{_MLP}.shared_experts.down_proj",)],
    "router_preference": (f"{_MLP}.gate.e_score_correction_bias",),
}
_GGUF_NAMES: Names = GGUF_NAMES | {
    "feed_forward_input_norm": ("blk.{}.post_attention_norm",),
    "gate_up": [("blk.{}.ffn_gate", "blk.{}.ffn_up"), ("blk.{}.ffn_gate_shexp", "blk.{}.ffn_up_shexp")],
    "down": [("blk.{}.ffn_down",), ("blk.{}.ffn_down_shexp",)],
    "router_preference": ("blk.{}.exp_probs_b.bias",),
}
_EPS = 1e-20
_SIGMOID = 2  # in llama.cpp's list of gating functions


def _check_groups(settings: Settings, groups_key: str, chosen_key: str) -> None:
    """The router may first choose some groups of experts. If it keeps them all, the groups change nothing."""
    if (chosen := settings.count(chosen_key, 1)) != (groups := settings.count(groups_key, 1)):
        raise UnsupportedModelError(f"its router chooses {chosen} of {groups} groups of experts")


def _experts(settings: Settings, size_key: str, shared_key: str, *, normalise: bool, scale: float) -> Experts:
    size, shared = settings.count(size_key), settings.count(shared_key, least=0)
    if not shared:
        raise UnsupportedModelError(f"{settings.label(shared_key)} is 0")
    router = Router("sigmoid", normalise=normalise, eps=_EPS, scale=scale, preference=True)
    return settings.experts(settings.dense(size), router=router, shared=settings.dense(size * shared))


def _model(settings: Settings, attention: Attention, experts: Experts, dense_layers: int) -> ModelSpec:
    dense = settings.dense()
    parts = (dense if index < dense_layers else experts for index in range(settings.layer_count))
    return settings.model(settings.layer(attention, part) for part in parts)


def from_config(config: Config) -> ModelSpec:
    _check_groups(config, "n_group", "topk_group")
    config.get("num_mtp_layers")  # the logits don't depend on those layers, and their tensors tell where they are
    qk_norm = config.norm if config.flag("use_qk_norm") else None
    attention = config.attention(
        rope=config.rope(partial=True), qk_norm=qk_norm, qkv_bias=config.flag("attention_bias")
    )
    normalise, scale = config.flag("norm_topk_prob"), config.number("routed_scaling_factor", 1)
    experts = _experts(config, "moe_intermediate_size", "n_shared_experts", normalise=normalise, scale=scale)
    return _model(config, attention, experts, config.count("first_k_dense_replace", least=0))


def from_metadata(metadata: Metadata) -> ModelSpec:
    _check_groups(metadata, "expert_group_count", "expert_group_used_count")
    if (gating := metadata.count("expert_gating_func", _SIGMOID)) != _SIGMOID:
        raise UnsupportedModelError(f"{metadata.label('expert_gating_func')} is {gating}")
    qk_norm = metadata.norm if metadata.has("blk.0.attn_q_norm.weight") else None
    attention = metadata.attention(rope=metadata.rope(partial=True), qk_norm=qk_norm)
    normalise, scale = bool(metadata.get("expert_weights_norm")), metadata.number("expert_weights_scale", 1)
    experts = _experts(metadata, "expert_feed_forward_length", "expert_shared_count", normalise=normalise, scale=scale)
    return _model(metadata, attention, experts, metadata.count("leading_dense_block_count", 0, least=0))


FAMILY = Family(
    "glm4_moe",
    ("Glm4MoeForCausalLM",),
    from_config,
    DEFAULTS,
    NAMES,
    Gguf("glm4moe", from_metadata, _GGUF_NAMES, mtp=True),
    renamed={"num_local_experts": "n_routed_experts"},
    mtp=True,
)
