"""What each architecture is proven to verify. The tests hold every name here to plain `generate`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from foredraft.engine.backend import Drafting
from foredraft.kernels.transformers.compat import attention_kernel

# These take positions from `position_ids` and what they see from the mask, and from nothing else.
TREES = frozenset(
    """
    bart cohere deepseek_v3 falcon gemma gemma2 gemma3 gemma3_text glm glm4 gpt2 gpt_bigcode gpt_neox gpt_oss granite
    llama llava marian mbart mistral mixtral olmo olmo2 olmo3 olmoe opt pegasus phi phi3 qwen2 qwen2_5_vl
    qwen2_5_vl_text qwen2_moe qwen2_vl qwen2_vl_text qwen3 qwen3_moe smollm3 stablelm starcoder2 whisper
    """.split()  # noqa: SIM905
)
# These measure distance in columns of the cache (ALiBi, T5's bias, GPT-Neo's window), or build their own mask.
CHAINS = frozenset({"bloom", "codegen", "gpt_neo", "gptj", "mpt", "mt5", "t5"})
# These take no `position_ids`, but their table of positions does.
HOOKED_POSITIONS = frozenset({"bart", "marian", "mbart", "pegasus"})

UNLIMITED = 1 << 30
_LIMITS = ("max_target_positions", "max_position_embeddings", "max_seq_len")
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id", "image_token_index", "video_token_index")


@dataclass(frozen=True)
class Architecture:
    drafting: Drafting
    vocab_size: int
    context_limit: int
    windows: tuple[int | None, ...]
    """Each layer's sliding window. Empty where nothing is drafted."""
    rope_switch: int | None
    """Longrope rotates a whole pass differently once it holds more tokens than this."""
    placeholders: frozenset[int]

    @classmethod
    def of(cls, model: Any) -> Architecture:
        config, text = model.config, model.config.get_text_config(decoder=True)
        drafting = _drafting(model, text)
        windows: tuple[int | None, ...] = ()
        if drafting != "none":
            layers = DynamicCache(config=text).layers
            if all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
                windows = tuple(getattr(layer, "sliding_window", None) for layer in layers)
                if depth := getattr(text, "num_decoder_layers", None):  # T5 counts its encoder's layers
                    windows = (None,) * depth
            else:
                drafting = "none"
        limits = [getattr(text, name, None) for name in _LIMITS]
        placeholders = [getattr(config, name, None) for name in _PLACEHOLDERS]
        return cls(
            drafting,
            getattr(model.get_output_embeddings(), "out_features", None) or text.vocab_size,
            next((limit for limit in limits if isinstance(limit, int) and limit > 0), UNLIMITED),
            windows,
            _rope_switch(text),
            frozenset(token for token in placeholders if isinstance(token, int)),
        )


def _drafting(model: Any, text: Any) -> Drafting:
    config = model.config
    kinds = {config.model_type, text.model_type}
    # Remote code may borrow a known model_type, and a subclass may do anything in its forward pass.
    author = next(cls for cls in model.__class__.__mro__ if "forward" in vars(cls))
    known = kinds <= TREES | CHAINS and author.__module__.startswith("transformers.models.")
    causal = getattr(text, "is_causal", True) and not getattr(text, "use_bidirectional_attention", False)
    # The decoder of an encoder-decoder family, used alone, is another model than the one tested.
    halved = bool(kinds & {*HOOKED_POSITIONS, "whisper"}) and not config.is_encoder_decoder
    if not known or not causal or halved or getattr(text, "add_cross_attention", False):
        return "none"
    takes_mask = attention_kernel(text) in ("eager", "sdpa") and not getattr(text, "alibi", False)
    return "tree" if kinds <= TREES and takes_mask else "chain"


def _rope_switch(text: Any) -> int | None:
    rope = getattr(text, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):  # some models have a set for each type of layer
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            return parameters["original_max_position_embeddings"]
    return None
