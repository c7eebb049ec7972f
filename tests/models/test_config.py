"""A config.json is read as transformers reads it, or refused in a line that names the key."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from foredraft import InputError, UnsupportedModelError
from foredraft.models.config import check_sizes
from foredraft.models.family import all_families, family_of

SMALL = {"hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2, "head_dim": 12}
FACTORS = {"short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 3, 4, 5, 6]}
ORIGINAL = "original_max_position_embeddings"


def spec_of(kind="llama", **settings):
    config = {"model_type": kind} | SMALL | settings
    return family_of(config).spec(config)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"rope_theta": 130000, "rope_scaling": None, "rope_interleaved": False, "is_llama_config": True}),
        ("llama", {"rope_theta": 1e5, "rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama", {"num_key_value_heads": None, "head_dim": None, "pretraining_tp": 2}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"], "architectures": ["MistralForCausalLM"]}),
        ("qwen2", {"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 1}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}),
        ("qwen3", {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0, ORIGINAL: 32768}}),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("phi3", {"rope_scaling": {"type": "su", **FACTORS}, "max_position_embeddings": 131072, ORIGINAL: 2048}),
        ("phi3", {"rope_scaling": {"type": "yarn", **FACTORS}, "max_position_embeddings": 131072}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8}),
        ("olmo3", {"rope_theta": 1e5, "rope_scaling": {"rope_type": "yarn", "factor": 8.0, ORIGINAL: 64}}),
        ("olmo3", {"num_hidden_layers": 8}),
        ("gemma2", {"hidden_act": "gelu_pytorch_tanh", "rope_theta": 1e4, "query_pre_attn_scalar": 144}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "num_hidden_layers": 7}),
        ("gemma3_text", {"rope_theta": 1e5, "rope_local_base_freq": 100.0, "sliding_window_pattern": 2}),
        ("gemma4_text", {"global_head_dim": 24, "num_global_key_value_heads": 1, "num_hidden_layers": 12}),
        ("gemma4_text", {"global_head_dim": 24, "num_global_key_value_heads": 1, "attention_k_eq_v": True}),
        ("gpt_oss", {"rope_theta": 1e5, "rope_scaling": {"rope_type": "yarn", "factor": 8.0, ORIGINAL: 64}}),
        ("qwen3_moe", {"num_experts": 16, "decoder_sparse_step": 2, "sliding_window": None}),
        ("lfm2", {"full_attn_idxs": [1], "block_ff_dim": 900, "tie_embedding": False, "rope_theta": 1e5}),
        ("glm4_moe", {"partial_rotary_factor": 1.0, "rope_theta": 1e6, "num_nextn_predict_layers": 1}),
        ("qwen3_5_text", {"full_attention_interval": 2, "head_dim": 16}),
    ],
)
def test_an_older_config_means_what_transformers_makes_of_it(kind, settings, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | SMALL | settings))
    modern = transformers.AutoConfig.from_pretrained(tmp_path).to_dict()
    assert spec_of(kind, **settings) == family_of(modern).spec(modern)


@pytest.mark.parametrize("head_dim", [64, 96, 128])
@pytest.mark.parametrize(
    "parameters",
    [
        {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4},
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5},
        {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6},
        {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e5, "beta_fast": 16, "beta_slow": 2, "truncate": False},
        {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e5, "mscale": 1.0, "mscale_all_dim": 0.7},
    ],
)
def test_rope_frequencies_are_those_of_transformers_but_for_the_last_bit_of_a_few(parameters, head_dim):
    parameters = parameters | {ORIGINAL: 8192}
    settings = {"head_dim": head_dim, "max_position_embeddings": 32768, "rope_parameters": parameters}
    expected, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](transformers.LlamaConfig(**copy.deepcopy(settings)))
    rope = spec_of(**settings).layers[0].mixer.rope
    np.testing.assert_array_max_ulp(np.array(rope.frequencies, np.float32), expected.numpy(), 2)
    assert (np.array(rope.frequencies) != expected.numpy()).sum() <= 3 and rope.scale == scale


@pytest.mark.parametrize(
    ("settings", "context"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, 256),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, ORIGINAL: 32}}, 128),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, ORIGINAL: 8}}, 64),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 128),
        ({}, 64),
    ],
)
def test_scaled_rope_stretches_the_context(settings, context):
    assert spec_of(max_position_embeddings=64, **settings).context_limit == context


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gemma", {}, "^its model type is 'gemma', which is not a native family$"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "layer 1 has no earlier layer"),
        ("gemma4_text", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size"),
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ("qwen3_5_text", {"linear_num_value_heads": 24}, "24 value heads don't divide"),
        ("glm4_moe", {"n_group": 8, "topk_group": 4}, "chooses 4 of 8 groups of experts"),
        ("glm4_moe", {"n_shared_experts": 0}, "n_shared_experts is 0"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"sliding_window": 8}, "sliding_window is 8"),
        ("granite", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("qwen2", {"attention_chunk_size": 8}, "attention_chunk_size"),
        ("qwen2", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"partial_rotary_factor": 0.5}, "rotates 6"),
        ("llama", {"num_key_value_heads": 3}, "don't divide"),
        ("olmo3", {"rope_parameters": {"rope_type": "yarn"}}, "each type of layer"),
    ],
)
def test_arithmetic_that_the_family_lacks_is_left_to_another_backend(kind, settings, message):
    with pytest.raises(UnsupportedModelError, match=message):
        spec_of(kind, **settings)


@pytest.mark.parametrize("value", [0, -1, 2.5, "4", [4], True, float("nan")])
@pytest.mark.parametrize("key", [*SMALL, "vocab_size", "intermediate_size", "max_position_embeddings"])
def test_a_size_that_is_no_count_is_named(key, value):
    with pytest.raises(InputError, match=f"its config's {key} must be a whole number") as caught:
        spec_of(**{key: value})
    assert not isinstance(caught.value, UnsupportedModelError)


@pytest.mark.parametrize("config", [{"n_head": 0}, {"text_config": {"num_key_value_heads": 0}}, {"hidden_size": -1}])
def test_a_size_of_zero_is_refused_in_a_config_of_any_family(config):
    with pytest.raises(InputError, match="must be a whole number of 1 or more"):
        check_sizes(config)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("family", all_families(), ids=lambda family: family.model_type)
def test_no_value_of_any_key_raises_anything_but_an_input_error(family):
    scaled = {"factor": 2.0, "low_freq_factor": 1, "high_freq_factor": 4, "beta_fast": 8, ORIGINAL: 64} | FACTORS
    complete = transformers.AutoConfig.for_model(family.model_type, **SMALL).to_dict()
    refusals = 0
    for value in (0, -1, 1, 10**12, 1e300, 1e-300, "x", [], [None, None], {"x": 1}, None, float("inf")):
        changes = [{key: value} for key in (*complete, "rope_theta", "rope_scaling", "partial_rotary_factor")]
        for kind in ("linear", "llama3", "yarn", "longrope"):
            changes += [{"rope_scaling": {"type": kind} | scaled | {key: value}} for key in (*scaled, "type")]
        for change in changes:
            try:
                family.spec(complete | change)
            except InputError:
                refusals += 1
    assert refusals > 100


def test_describing_a_model_imports_neither_torch_nor_transformers_nor_gguf():
    code = "import sys, foredraft.loading.safetensors, foredraft.loading.gguf_weights, foredraft.models.family as f;"
    code += "f.all_families(); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "foredraft.models.families.llama" in imported and set(imported).isdisjoint({"torch", "transformers", "gguf"})
