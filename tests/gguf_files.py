"""Writes a transformers model as GGUF, with the names, order of rows and metadata of llama.cpp's converter."""

import copy
import json
import math
from functools import cache

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from tests.support import byte_tokenizer

# What the converter does with each model type. tests/models/test_families.py can hold this against the real one.
ARCHITECTURES = {  # others keep their model type
    "mistral": "llama",
    "ministral": "llama",
    "mixtral": "llama",
    "olmo3": "olmo2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "qwen3_moe": "qwen3moe",
    "gpt_oss": "gpt-oss",
    "lfm2_moe": "lfm2moe",
    "glm4_moe": "glm4moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
INTERLEAVED = {"llama", "smollm3", "granite", "granitemoe"}
WITH_WINDOW = {"phi3", "olmo2", "gemma2", "gemma3", "gemma4", "gpt-oss"}
WITH_PATTERN = {"olmo2", "gemma4"}
OFFSET_NORMS = {"gemma2", "gemma3", "qwen35", "qwen35moe"}
COPIED = {  # a config's key, and the metadata that has its value
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "num_dense_layers": "leading_dense_block_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "conv_L_cache": "shortconv.l_cache",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
RENAMED = {  # the ends of tensors' names that the gguf package's table doesn't give
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "sinks": "attn_sinks.weight",
    "expert_bias": "exp_probs_b.bias",
    "e_score_correction_bias": "exp_probs_b.bias",
    "dt_bias": "ssm_dt.bias",
}
SCALES = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def rounded(weight, kind):
    """The bytes of `weight` in a GGUF type, and the floats that they stand for."""
    if kind == Type.Q6_K:  # the package can't make these, so they are random: levels, scales, then one half
        data = np.random.default_rng(0).integers(0, 256, (len(weight), weight.shape[1] // 256, 210), np.uint8)
        data[..., 208:] = np.array([1e-4], np.float16).view(np.uint8)
        data = data.reshape(len(weight), -1)
    else:
        data = gguf.quantize(weight, kind)
    return data, gguf.dequantize(data, kind)


def interleaved(rows, heads):
    first, second = np.split(rows.reshape(heads, -1, *rows.shape[1:]), 2, axis=1)
    return np.stack([first, second], axis=2).reshape(rows.shape)


def vocabulary(tokenizer, pre="gpt-2"):
    """The metadata of a byte-level tokenizer."""
    words, added = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))), tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": words,
        "tokenizer.ggml.token_type": [(3 if added[n].special else 4) if n in added else 1 for n in range(len(words))],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in merges],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def tiny_vocabulary():
    """`byte_tokenizer`'s, but that byte 255, which no text holds, gives way to a merge: a file needs one."""
    metadata = vocabulary(byte_tokenizer())
    words = metadata["tokenizer.ggml.tokens"]
    words[words.index("ÿ")] = "qz"
    return metadata | {"tokenizer.ggml.merges": ["q z"]}


def add_metadata(writer, metadata):
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_settings(writer, model):
    config = model.config
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if writer.arch == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    if writer.arch == "gemma4":  # its last layer has no window, and so has the wider heads
        config = config.per_layer_config[config.num_hidden_layers - 1]
    add_attention_settings(writer, model, config)
    writer.add_layer_norm_rms_eps(getattr(config, "norm_eps", None) or config.rms_norm_eps)
    own = {key: getattr(config, setting) for setting, key in COPIED.items() if hasattr(config, setting)}
    own |= {"feed_forward_length": getattr(config, "intermediate_size", None)} | particular_settings(writer, model)
    for key in own:
        writer.kv_data[0].pop(f"{writer.arch}.{key}", None)
    add_metadata(writer, {f"{writer.arch}.{key}": value for key, value in own.items()})


def particular_settings(writer, model):
    config, layers = model.config, model.model.layers
    if writer.arch == "gpt-oss":
        return {"expert_feed_forward_length": config.intermediate_size}
    if writer.arch.startswith("qwen35"):
        return {
            "ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads,
            "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types],
        }
    if writer.arch == "glm4moe":
        scale, normalise = config.routed_scaling_factor, config.norm_topk_prob
        return {"expert_gating_func": 2, "expert_weights_scale": scale, "expert_weights_norm": normalise}
    if writer.arch.startswith("lfm2"):
        return {
            "attention.head_count_kv": [config.num_key_value_heads * (kind != "conv") for kind in config.layer_types],
            "feed_forward_length": layers[0].feed_forward.w1.out_features,
            "expert_gating_func": 2 if writer.arch == "lfm2moe" else None,
        }
    if writer.arch == "gemma4":
        turning = model.model.rotary_emb.full_attention_inv_freq.numpy() > 0
        writer.add_tensor("rope_freqs.weight", np.where(turning, 1, 1e30).astype(np.float32))
        return {
            "attention.head_count_kv": [each.num_key_value_heads for each in config.per_layer_config],
            "attention.key_length_swa": layers[0].self_attn.head_dim,
            "rope.dimension_count": layers[-1].self_attn.head_dim,
            "feed_forward_length": [layer.mlp.intermediate_size for layer in layers],
        }
    return {}


def add_attention_settings(writer, model, config):
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(rope["rope_theta"])
    if "sliding_attention" in config.rope_parameters:
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    writer.add_rope_dimension_count(int(head_dim * rope.get("partial_rotary_factor", 1)))
    if getattr(config, "head_dim", None):
        writer.add_key_length(head_dim)
        writer.add_value_length(head_dim)
    if writer.arch in WITH_WINDOW and hasattr(config, "sliding_window"):
        writer.add_sliding_window(config.sliding_window or 0)
        if writer.arch in WITH_PATTERN and hasattr(config, "layer_types"):
            writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])
    if hasattr(config, "no_rope_layers"):
        writer.add_array(f"{writer.arch}.attention.rope_pattern", [bool(each) for each in config.no_rope_layers])
    for setting, key in SCALES.items():
        if hasattr(config, setting):
            writer.add_float32(f"{writer.arch}.{key}", getattr(config, setting))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if "attention_factor" in rope:
        writer.add_rope_scaling_yarn_attn_factor(rope["attention_factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    if rope["rope_type"] == "longrope":
        original = rope["original_max_position_embeddings"]
        writer.add_rope_scaling_attn_factors(math.sqrt(math.log(config.max_position_embeddings, original)))
        for length in ("long", "short"):
            writer.add_tensor(f"rope_factors_{length}.weight", np.array(rope[f"{length}_factor"], np.float32))


def tiled(data, axis, config, start=0):
    """Moves a delta net's value heads, which lie from `start` on, from the order a0 a1 b0 b1 to a0 b0 a1 b1."""
    heads = np.arange(start, data.shape[axis]).reshape(config.linear_num_value_heads, -1)
    order = heads.reshape(config.linear_num_key_heads, -1, heads.shape[1]).swapaxes(0, 1).ravel()
    return data.take([*range(start), *order], axis)


def converted(old, data, family, config):
    """The converter's tensors for one of the model's, by name. `data` is already [outputs, inputs]."""
    layer = next((part for part in old.split(".") if part.isdigit()), None)
    if "experts.gate_up_proj" in old:
        gate, up = (data[:, ::2], data[:, 1::2]) if family == "gpt-oss" else np.split(data, 2, axis=1)
        end = "bias" if old.endswith("_bias") else "weight"
        return {f"blk.{layer}.ffn_gate_exps.{end}": gate, f"blk.{layer}.ffn_up_exps.{end}": up}
    if family in OFFSET_NORMS and old.endswith("norm.weight") and "linear_attn" not in old:
        data = data + 1
    if old.endswith(("conv.conv.weight", "conv1d.weight", "shared_expert_gate.weight")):
        data = data.squeeze()
    if "linear_attn" in old and not old.endswith("norm.weight"):
        start = 2 * config.linear_num_key_heads * config.linear_key_head_dim if "qkv" in old or "conv" in old else 0
        data = tiled(-np.exp(data) if old.endswith("A_log") else data, int("out_proj" in old), config, start)
    if family in INTERLEAVED and (module := old.split(".")[-2]) in ("q_proj", "k_proj"):
        data = interleaved(data, config.num_attention_heads if module == "q_proj" else config.num_key_value_heads)
    for end, name in RENAMED.items():
        if old.endswith(end):
            return {f"blk.{layer}.{name}": data}
    if family == "glm4moe" and old.endswith("post_attention_layernorm.weight"):
        return {f"blk.{layer}.post_attention_norm.weight": data}
    if old.endswith(".mlp.gate.weight"):
        return {f"blk.{layer}.ffn_gate_inp.weight": data}
    return {name_map(family, config.num_hidden_layers).get_name(old, (".weight", ".bias")): data}


@cache
def name_map(family, layers):
    [architecture] = [each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == family]
    return gguf.get_tensor_name_map(architecture, layers)


def write_gguf(path, model, kind="F32", kinds=None, metadata=None, tensors=None, **options):
    """Returns a copy of `model` with the weights that the file holds.

    Matrices are of type `kind`, or of `kinds[part]` if their name has that part. `metadata` and `tensors` add to the
    file's, or with None take from them.
    """
    model, config = copy.deepcopy(model), model.config
    family = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, family, **options)
    add_settings(writer, model)
    if family not in WITH_WINDOW and getattr(config, "sliding_window", None):
        model.config.sliding_window = config.max_position_embeddings  # the file has no window
    metadata, tensors = tiny_vocabulary() | (metadata or {}), tensors or {}
    for key in metadata:
        writer.kv_data[0].pop(key, None)
    add_metadata(writer, metadata)
    buffers = [(name, each) for name, each in model.named_buffers() if name.endswith(tuple(RENAMED))]
    for old, parameter in [*model.named_parameters(), *buffers]:
        is_matrix = parameter.ndim > 1 and not old.endswith(("_bias", "conv.conv.weight", "conv1d.weight"))
        is_transposed = is_matrix and (".c_" in old or (family == "gpt-oss" and "experts" in old))
        weight = (parameter.mT if is_transposed else parameter).detach().float().contiguous().numpy()
        name = next(iter(converted(old, weight, family, config)))
        chosen = next((each for part, each in (kinds or {}).items() if part in name), kind)
        chosen = Type[chosen] if is_matrix and "ffn_gate_inp" not in name else Type.F32
        data, floats = rounded(weight, chosen)
        parameter.data = torch.from_numpy((floats.swapaxes(-1, -2) if is_transposed else floats).copy())
        for name, part in converted(old, data, family, config).items():
            if name not in tensors:
                writer.add_tensor(name, np.ascontiguousarray(part), raw_dtype=chosen)
    for name, data in tensors.items():
        if data is not None:
            writer.add_tensor(name, data)
    finish(writer)
    return model
