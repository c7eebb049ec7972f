"""A tiny random fp32 model of each architecture that Foredraft has a route for."""

from functools import cache

import torch
import transformers

VOCAB = 259
IMAGE = 250
_IDS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.15}
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
_LLAMA = _SHAPE | {"intermediate_size": 48, "num_key_value_heads": 2}
_HEADS = _LLAMA | {"head_dim": 8}
_MIXED = _HEADS | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 3, "num_decoder_layers": 2, "num_heads": 4}
_BART = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "init_std": 0.3,
    "decoder_start_token_id": 1,
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 48),
}
_TEXT_BART = _BART | {"max_position_embeddings": 128, "forced_eos_token_id": None}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 8, "patch_size": 4}
_MROPE = _LLAMA | _IDS | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_QWEN_VL = {"image_token_id": IMAGE, "video_token_id": 251, "vision_start_token_id": 252, "vision_end_token_id": 253}
_QWEN_VISION = {"depth": 1, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1, "spatial_merge_size": 2}

# name: (route, settings). A name is a model_type, and after a slash what is special about this one.
DECODERS = {
    "llama": ("tree", _LLAMA),
    "llama/eager": ("tree", _LLAMA | {"attn_implementation": "eager"}),
    "cohere": ("tree", _LLAMA | {"logit_scale": 1.0}),
    "deepseek_v3": (
        "tree",
        _LLAMA
        | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 16, "first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 8}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6},
    ),
    "falcon": ("tree", _SHAPE),
    "gemma": ("tree", _HEADS),
    "gemma2": ("tree", _MIXED),
    "gemma3_text": ("tree", _MIXED),
    "glm": ("tree", _HEADS),
    "glm4": ("tree", _HEADS),
    "gpt2": ("tree", _SHAPE),
    "gpt_bigcode": ("tree", _SHAPE),
    "gpt_neox": ("tree", _SHAPE | {"intermediate_size": 48}),
    "gpt_oss": ("tree", _MIXED | _LOCAL_EXPERTS),
    "granite": ("tree", _LLAMA),
    "mistral": ("tree", _HEADS | {"sliding_window": 6}),
    "mixtral": ("tree", _HEADS | _LOCAL_EXPERTS),
    "olmo": ("tree", _LLAMA),
    "olmo2": ("tree", _LLAMA),
    "olmo3": ("tree", _MIXED),
    "olmoe": ("tree", _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2}),
    "opt": ("tree", _SHAPE | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3}),
    "phi": ("tree", _LLAMA),
    "phi3": ("tree", _LLAMA | {"sliding_window": 6}),
    "qwen2": ("tree", _MIXED | {"use_sliding_window": True}),
    "qwen2_moe": ("tree", _LLAMA | _EXPERTS | {"shared_expert_intermediate_size": 16}),
    "qwen3": ("tree", _HEADS),
    "qwen3_moe": ("tree", _HEADS | _EXPERTS),
    "smollm3": ("tree", _LLAMA | {"no_rope_layers": [1, 0]}),
    "stablelm": ("tree", _LLAMA),
    "starcoder2": ("tree", _LLAMA | {"sliding_window": 6}),
    "bloom": ("chain", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "codegen": ("chain", _SHAPE | {"rotary_dim": 4}),
    "falcon/alibi": ("chain", _SHAPE | {"alibi": True}),
    "gpt_neo": ("chain", _SHAPE | {"attention_types": [[["global", "local"], 1]], "window_size": 6, "num_layers": 2}),
    "gptj": ("chain", _SHAPE | {"rotary_dim": 4}),
    "mpt": ("chain", {"d_model": 32, "n_layers": 2, "n_heads": 4, "max_seq_len": 128, "use_cache": True}),
    "mamba": ("recorded", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "mamba2": (
        "recorded",
        {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "num_heads": 4, "head_dim": 16}
        | {"n_groups": 1, "chunk_size": 8},
    ),
    "jamba": (
        "recorded",
        _LLAMA | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
    ),
    "lfm2": ("recorded", _LLAMA | {"layer_types": ["conv", "full_attention"]}),
    "qwen3_next": ("recorded", _HEADS | _EXPERTS | _LINEAR | {"shared_expert_intermediate_size": 16}),
    "xglm": ("tree", {"d_model": 32, "num_layers": 2, "attention_heads": 4, "ffn_dim": 48, "init_std": 0.3}),
}
SEQ2SEQ = {
    "bart": ("tree", _TEXT_BART),
    "marian": ("tree", _TEXT_BART | {"decoder_vocab_size": VOCAB}),
    "mbart": ("tree", _TEXT_BART),
    "pegasus": ("tree", _TEXT_BART),
    "whisper": (
        "tree",
        _BART
        | {"num_mel_bins": 4, "max_source_positions": 8, "max_target_positions": 128, "begin_suppress_tokens": None},
    ),
    "mt5": ("chain", _T5 | {"decoder_start_token_id": 0}),
    "t5": ("chain", _T5 | {"decoder_start_token_id": 0}),
    "m2m_100": ("recorded", _TEXT_BART),
}
VISION = {
    "llava": (
        "tree",
        {"text_config": _LLAMA | _IDS | {"model_type": "llama"}, "image_token_id": IMAGE, "vision_feature_layer": -1}
        | {"vision_config": _VISION | {"model_type": "clip_vision_model"}, "image_seq_length": 4},
    ),
    "gemma3": (
        "tree",
        {"text_config": _MIXED | _IDS, "vision_config": _VISION, "mm_tokens_per_image": 4, "image_token_id": IMAGE},
    ),
    "qwen2_vl": (
        "tree",
        _QWEN_VL | {"text_config": _MROPE, "vision_config": _QWEN_VISION | {"embed_dim": 16, "hidden_size": 32}},
    ),
    "qwen2_5_vl": (
        "tree",
        _QWEN_VL
        | {"text_config": _MROPE}
        | {"vision_config": _QWEN_VISION | {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}},
    ),
}
ZOO = DECODERS | SEQ2SEQ | VISION


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **parameters}}


def longrope(pairs, switch, **parameters):
    factors = {"short_factor": [1 + n / 8 for n in range(pairs)], "long_factor": [1.0 + 2 * n for n in range(pairs)]}
    return rope("longrope", **factors, **parameters) | {"original_max_position_embeddings": switch}


_BIASES = {"attention_bias": True, "mlp_bias": True}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
_SCALES = {"embedding_multiplier": 12, "attention_multiplier": 0.1, "residual_multiplier": 0.22, "logits_scaling": 8}
_WINDOW = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_OLMO3_YARN = {"rope_scaling": {"rope_type": "yarn", "attention_factor": 1.1386294361119891, **_YARN}}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 9}
_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
_GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
_GEMMA4 = _WINDOW | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 3.0, "initializer_range": 0.08}
_GEMMA4_SMALL = {
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCAB,
}
_GEMMA4_LARGE = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24}
_FIVE_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3}
_SMALL_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
_CONV = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_LFM2_EXPERTS = _CONV | _SMALL_EXPERTS | {"num_dense_layers": 1}
_GLM = {"head_dim": 16, "n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
_DELTA = rope("default", partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True) | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}

# The families of `foredraft/models/families`, with the options of their published configs, as settings for
# `tests.support.tiny_llama`. tests/models/test_families.py runs each on both backends, from every source.
FAMILIES = {
    "llama/2": {"num_key_value_heads": 4},
    "llama/3": rope("llama3", **_LLAMA3),
    "llama/tied": {"tie_word_embeddings": True},
    "llama/biases": _BIASES | {"head_dim": 20},
    "llama/linear": rope("linear", factor=4.0),
    "mistral": {"sliding_window": 9},
    "ministral": _WINDOW | {"head_dim": 16},
    "qwen2": {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1},
    "qwen2/yarn": rope("yarn", **_YARN),
    "qwen3": {"head_dim": 24},
    "phi3": {"sliding_window": 40},
    "phi3/partial": rope("default", partial_rotary_factor=0.5),
    "phi3/longrope": longrope(6, switch=128) | {"sliding_window": 262144},
    "phi3/longrope-crossed": longrope(3, switch=32, partial_rotary_factor=0.5) | {"tie_word_embeddings": True},
    "smollm3": {"num_hidden_layers": 4},
    "smollm3/window": {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 9} | _BIASES,
    "granite": _SCALES | _BIASES | {"tie_word_embeddings": True},
    "olmo2": {"attention_bias": True},
    "olmo3": _WINDOW | _OLMO3_YARN,
    "exaone4": _WINDOW | {"sliding_window_pattern": "LG"},
    "exaone4/full": {"sliding_window": None, "layer_types": ["full_attention"] * 2},
    "gpt2": {},
    "gpt2/scales": {"n_inner": 80, "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
    "gemma2": _GEMMA | _CAPS | {"attn_implementation": "eager"},
    "gemma2/scale": _GEMMA | {"query_pre_attn_scalar": 12, "attention_bias": True, "attn_implementation": "eager"},
    "gemma3_text": _GEMMA | {"num_hidden_layers": 6, "rope_parameters": _GEMMA3_ROPES},
    "gemma3_text/scale": _GEMMA | _WINDOW | {"query_pre_attn_scalar": 12, "final_logit_softcapping": 3.0},
    "gemma4_text/small": _GEMMA4 | _GEMMA4_SMALL,
    "gemma4_text/large": _GEMMA4 | _GEMMA4_LARGE,
    "gemma4_text/experts": _GEMMA4 | _GEMMA4_LARGE | _GEMMA4_EXPERTS,
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "granitemoe": _SCALES | _FIVE_EXPERTS | {"tie_word_embeddings": True, "attention_bias": True},
    "mixtral": _FIVE_EXPERTS | {"sliding_window": 33},
    "qwen3_moe": _SMALL_EXPERTS | {"head_dim": 16, "norm_topk_prob": True},
    "qwen3_moe/mixed": _SMALL_EXPERTS | {"mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 9},
    "gpt_oss": _FIVE_EXPERTS | {"head_dim": 16, "sliding_window": 9} | rope("yarn", truncate=False, **_YARN),
    "gpt_oss/clamped": _FIVE_EXPERTS | {"head_dim": 16, "swiglu_limit": 0.8, "max_position_embeddings": 131072},
    "lfm2": _CONV | {"block_multiple_of": 16},
    "lfm2/biases": _CONV | {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": _LFM2_EXPERTS,
    "lfm2_moe/router": _LFM2_EXPERTS
    | {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 0.7},
    "glm4_moe": _GLM | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    "glm4_moe/router": _GLM | {"norm_topk_prob": False, "n_shared_experts": 2, "n_group": 2, "topk_group": 2},
    "qwen3_5_text": _DELTA | {"tie_word_embeddings": True},
    "qwen3_5_text/biases": _DELTA | {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 3, "attention_bias": True},
    "qwen3_5_moe_text": _DELTA | _SMALL_EXPERTS | {"shared_expert_intermediate_size": 40},
}
LOST_IN_GGUF = {
    "gpt2/scales",
    "gemma2/scale",
    "gemma3_text/scale",
    "qwen3_moe/mixed",
    "gpt_oss/clamped",
    "lfm2/biases",
    "lfm2_moe/router",
}
"""Those with a setting that llama.cpp's converter doesn't write."""


def routes(name):
    """The routes that may be found for a model. Older releases of transformers can't record a recurrent state."""
    route, records = ZOO[name][0], hasattr(transformers.DynamicCache, "get_recurrent_states_to_keep")
    return [route] if records or route != "recorded" else [route, "replayed", "none"]


def build(name, seed=0, **changes):
    kind = name.split("/")[0]
    settings = ({} if name in VISION else _IDS) | ZOO[name][1] | changes
    loader = (
        transformers.AutoModelForSpeechSeq2Seq
        if kind == "whisper"
        else transformers.AutoModelForSeq2SeqLM
        if name in SEQ2SEQ
        else transformers.AutoModelForImageTextToText
        if name in VISION
        else transformers.AutoModelForCausalLM
    )
    kernel = {"attn_implementation": settings.pop("attn_implementation")} if "attn_implementation" in settings else {}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = loader.from_config(transformers.AutoConfig.for_model(kind, **settings), **kernel)
        for parameter in model.parameters():
            parameter.data += 0.15 * torch.randn_like(parameter)  # or some would only ever repeat a token
    model.generation_config.update(pad_token_id=0, eos_token_id=2)
    return model.eval()


shared = cache(build)
"""The same, built once. For tests that don't change the model."""
