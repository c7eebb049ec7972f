"""However a file stores a role, a source gives it in the one layout of the spec."""

import copy
import mmap
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from foredraft import InputError, UnsupportedModelError
from foredraft.engine.backend import Feed
from foredraft.kernels.native.backend import NativeBackend
from foredraft.loading.gguf_file import GgufFile
from foredraft.loading.gguf_weights import GgufWeights
from foredraft.loading.in_memory import ModelWeights
from foredraft.models.spec import Role
from tests.gguf_files import write_gguf
from tests.loading.folders import edit_config, folder_weights
from tests.support import family_model, tiny_llama
from tests.zoo import FAMILIES

TOKENS = list(range(10, 50))


def values(source, role):
    return np.concatenate([part.floats() for part in source.parts(role)])


def assert_same_model(first, second):
    assert first.spec == second.spec
    for role in first.spec.shapes():
        assert np.array_equal(values(first, role), values(second, role)), role


def resaved(model, folder, change):
    """The model's folder, with the tensors that `change` makes of the saved ones."""
    model.save_pretrained(folder)
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def gguf_weights(path, model, **options):
    write_gguf(path, model, **options)
    return GgufWeights(GgufFile(path))


def logits_of(source):
    backend = NativeBackend.from_weights(source)
    return backend.forward([Feed(backend.open(), TOKENS, outputs=len(TOKENS))]).logits


def test_the_first_gpt2_checkpoints_have_no_prefix_and_hold_their_masks(tmp_path):
    def as_published(tensors):
        masks = {"h.0.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.bool), "h.1.attn.masked_bias": torch.ones(())}
        return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()} | masks

    model = family_model("gpt2")
    assert_same_model(folder_weights(resaved(model, tmp_path, as_published)), ModelWeights(model))


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen3_moe", "lfm2_moe", "glm4_moe", "qwen3_5_moe_text"])
def test_experts_may_be_saved_as_transformers_holds_them(name, tmp_path):
    (model := family_model(name)).save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert_same_model(folder_weights(tmp_path), ModelWeights(model))


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss", "mixtral"])
def test_the_views_of_a_model_in_memory_have_the_values_of_its_parts(name):
    source = ModelWeights(family_model(name))
    for role, shape in source.spec.shapes().items():
        of_experts = role.name.startswith("expert_")
        whole = torch.cat(source.tensors(role), int(of_experts))
        assert whole.shape == shape and np.array_equal(whole.flatten(), values(source, role).ravel())
        if of_experts:
            assert np.array_equal(whole[3], values(source, last := role._replace(expert=3)))
            assert torch.equal(whole[3], torch.cat(source.tensors(last)))


@pytest.mark.parametrize(("shape", "message"), [(None, "lacks the tensor"), ((80, 47), r"\[80, 47\], which doesn't")])
def test_every_expert_is_checked(shape, message, tmp_path):
    def damaged(tensors):
        del tensors[name := "model.layers.1.block_sparse_moe.experts.4.w3.weight"]
        return tensors | ({name: torch.ones(shape)} if shape else {})

    with pytest.raises(InputError, match=message):
        folder_weights(resaved(family_model("mixtral"), tmp_path, damaged))


def test_mixtrals_first_gguf_files_have_tensors_for_each_expert(tmp_path):
    model, tensors = family_model("mixtral"), {}
    stacked = gguf_weights(tmp_path / "stacked.gguf", model)
    for name, tensor in stacked.file.tensors.items():
        if "_exps" in name:
            experts = tensor.read().floats().reshape(tensor.shape)
            tensors |= {name: None} | {name.replace("_exps", f".{n}"): each for n, each in enumerate(experts)}
    assert_same_model(gguf_weights(tmp_path / "separate.gguf", model, tensors=tensors), stacked)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("qwen3_5_moe_text", {"linear_value_head_dim": 16, "shared_expert_intermediate_size": 32}),
        ("gemma4_text/small", {"hidden_size_per_layer_input": 32}),
        ("gemma4_text/experts", {}),
        ("lfm2_moe", {}),
        ("gpt_oss", {}),
    ],
)
def test_a_file_may_mix_floats_and_quantised_types_as_published_ones_do(name, sizes, tmp_path):
    settings = FAMILIES[name] | {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.02} | sizes
    settings |= {"moe_intermediate_size": 32} if "moe_intermediate_size" in settings else {}
    kinds = {"attn_gate": "Q4_0", "ssm_beta": "F32", "ssm_alpha": "F16", "attn_v": "Q5_1", "down_exps": "MXFP4"}
    kinds |= {"ffn_gate_exps": "Q5_0", "per_layer_model_proj": "BF16"}
    kinds |= {"ssm_out": "F16"}  # `write_gguf` moves its columns, which it can't do inside quantised blocks
    model = write_gguf(tmp_path / "m.gguf", tiny_llama(name.split("/")[0], **settings), "Q8_0", kinds)
    expected = model(torch.tensor([TOKENS])).logits[0]
    errors = (logits_of(GgufWeights(GgufFile(tmp_path / "m.gguf"))) - expected).norm(dim=-1) / expected.norm(dim=-1)
    # Rounding the inputs to 8 bits moves the small Gemma's logits by 6% in torch too.
    assert errors.median() < (0.12 if name == "gemma4_text/small" else 0.03)


def test_the_unused_keys_of_a_layer_that_shares_a_cache_are_passed_over(tmp_path):
    unused = {f"model.layers.4.self_attn.{name}.weight": torch.ones(3) for name in ("k_proj", "v_proj", "k_norm")}
    model = family_model("gemma4_text/small")
    assert_same_model(folder_weights(resaved(model, tmp_path, lambda tensors: tensors | unused)), ModelWeights(model))


def test_gpt_oss_experts_in_mxfp4_are_what_transformers_unpacks(tmp_path):
    model = tiny_llama("gpt_oss", hidden_size=64, intermediate_size=96, head_dim=16, num_local_experts=5)
    rng, packed = torch.Generator().manual_seed(0), {}
    for name, parameter in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = parameter.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=rng, dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], generator=rng, dtype=torch.uint8)
            parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}

    def as_published(tensors):
        return {name: tensor for name, tensor in tensors.items() if f"{name}_blocks" not in packed} | packed

    edit_config(resaved(model, tmp_path, as_published), quantization_config={"quant_method": "mxfp4"})
    source = folder_weights(tmp_path)
    assert source.parts(Role("expert_down", 0, 0))[0].format == "MXFP4"
    assert_same_model(source, ModelWeights(model))
    expected = model(torch.tensor([TOKENS])).logits[0]
    assert (logits_of(source) - expected).abs().median() < 0.05 * expected.std()  # the kernels round their inputs


@pytest.mark.parametrize(
    ("name", "joins"),
    [
        ("granitemoe", {"attn_qkv": ("attn_q", "attn_k", "attn_v")}),
        ("qwen3_5_moe_text", {"attn_qkv": ("attn_q", "attn_k", "attn_v")}),
        ("qwen3_5_moe_text", {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}),
        ("qwen3_5_text", {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}),
    ],
)
def test_a_gguf_file_may_hold_joined_tensors(name, joins, tmp_path):
    apart, changes = gguf_weights(tmp_path / "apart.gguf", family_model(name)), {}
    for tensor in apart.file.tensors:
        for whole, parts in joins.items():
            if f".{parts[0]}." in tensor:
                names = [tensor.replace(parts[0], part) for part in parts]
                arrays = [apart.file.tensors[each].read().floats() for each in names]
                joined = np.concatenate(arrays, axis=int("exps" in whole))
                changes |= dict.fromkeys(names) | {tensor.replace(parts[0], whole): joined}
    assert changes
    assert_same_model(gguf_weights(tmp_path / "joined.gguf", family_model(name), tensors=changes), apart)


@pytest.mark.parametrize("name", ["granitemoe", "gpt2", "qwen3_5_moe_text"])
def test_a_quantised_gguf_file_is_rearranged_in_whole_blocks(name, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32, "linear_value_head_dim": 32}
    model = tiny_llama(name, **copy.deepcopy(FAMILIES[name]) | sizes | {"shared_expert_intermediate_size": 32})
    rounded = write_gguf(tmp_path / "q.gguf", model, "Q8_0", {"ffn_up": "Q4_0"})
    source = GgufWeights(GgufFile(tmp_path / "q.gguf"))
    assert source.parts(Role("embedding"))[0].format == "Q8_0"
    assert_same_model(source, gguf_weights(tmp_path / "f.gguf", rounded))


def test_the_last_blocks_of_a_gguf_file_may_be_a_head_that_predicts_further_tokens(tmp_path):
    metadata = {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, True, False]}
    options = {
        "metadata": {f"qwen35.{key}": value for key, value in metadata.items()},
        "tensors": {"blk.3.nextn.enorm.weight": np.ones(48, np.float32)},
    }
    model = family_model("qwen3_5_text")
    assert_same_model(gguf_weights(tmp_path / "a.gguf", model, **options), gguf_weights(tmp_path / "b.gguf", model))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ("blk.0.attn_kv_a_mqa.weight", "'other', and Foredraft has no kernels for its latent attention; load"),
        ("blk.0.ssm_in.weight", "no kernels for its state-space layers"),
        ("blk.0.attn_norm.bias", "families only for .*llama"),
    ],
)
def test_a_gguf_file_of_another_architecture_is_told_what_is_missing(tensor, message, tmp_path):
    options = {"metadata": {"general.architecture": "other"}, "tensors": {tensor: np.ones(4, np.float32)}}
    with pytest.raises(UnsupportedModelError, match=message):
        gguf_weights(tmp_path / "m.gguf", tiny_llama(), **options)


@pytest.mark.parametrize(
    ("name", "module", "setting", "value", "message"),
    [
        ("gpt2", "transformer.h.1.ln_2", "eps", 0.1, "eps"),
        ("gpt2", "transformer.h.1.mlp", "act", torch.nn.SiLU(), "SiLU"),
        ("gemma2", "model.layers.1.self_attn", "attn_logit_softcapping", 9.0, "softcapping"),
        ("mixtral", "model.layers.1.mlp.gate", "top_k", 1, "top_k"),
        ("lfm2_moe", "model.layers.1.feed_forward.gate", "routed_scaling_factor", 2.0, "routed_scaling_factor"),
        ("glm4_moe/router", "model.layers.1.mlp.gate", "topk_group", 1, "topk_group"),
    ],
)
def test_a_module_that_no_longer_follows_the_config_is_refused(name, module, setting, value, message):
    setattr((model := copy.deepcopy(family_model(name))).get_submodule(module), setting, value)
    with pytest.raises(UnsupportedModelError, match=message):
        ModelWeights(model)


def test_a_class_that_ignores_its_configs_layer_types_is_refused():
    model = tiny_llama("mistral", sliding_window=9)
    model.config.layer_types = ["sliding_attention", "full_attention"]  # from a file, this would be Ministral
    with pytest.raises(UnsupportedModelError, match="its class is MistralForCausalLM"):
        ModelWeights(model)


def test_a_gguf_file_is_read_where_mapping_rewinds_it_as_on_windows(tmp_path, monkeypatch):
    expected, map_file = gguf_weights(tmp_path / "m.gguf", tiny_llama()).spec, mmap.mmap

    def rewind_and_map(descriptor, *arguments, **options):
        os.lseek(descriptor, 0, os.SEEK_SET)
        return map_file(descriptor, *arguments, **options)

    monkeypatch.setattr(mmap, "mmap", rewind_and_map)
    assert GgufWeights(GgufFile(tmp_path / "m.gguf")).spec == expected
