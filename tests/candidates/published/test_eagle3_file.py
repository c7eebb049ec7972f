"""What isn't a plain EAGLE-3 head for this very target is refused, by name."""

import os
import shutil
from fnmatch import fnmatch

import pytest
import torch
from safetensors.torch import save_file

from foredraft import InputError, Target, UnsupportedModelError, check_drafter
from foredraft.candidates.head.finding import head_drafter
from foredraft.candidates.published.eagle3 import Eagle3Drafter
from foredraft.candidates.published.eagle3_config import Eagle3Config, is_eagle3
from foredraft.candidates.published.file import PublishedFile
from foredraft.kernels.static.backend import StaticBackend
from tests.candidates.published.eagle3 import CONFIG, random_weights, save, target
from tests.candidates.published.test_eagle3 import run
from tests.support import tiny_llama

IDS = "eagle_aux_hidden_state_layer_ids"


def test_a_config_says_whether_it_is_eagle3(tmp_path):
    older = {key: value for key, value in CONFIG.items() if key != "draft_vocab_size"}
    assert is_eagle3(CONFIG) and is_eagle3({"speculators_model_type": "eagle3"})
    assert is_eagle3(older | {"architectures": ["LlamaForCausalLMEagle3"]})
    assert not (is_eagle3(older) or is_eagle3({}) or is_eagle3({"architectures": None}))
    with pytest.raises(UnsupportedModelError, match="EAGLE-1 and 2"):
        head_drafter(save(tmp_path, older))


def opened(folder):
    return PublishedFile(Eagle3Config, folder)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_is_read(tmp_path, zipped):
    weights = random_weights(CONFIG)
    (save(tmp_path) / "model.safetensors").unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    file = opened(tmp_path)
    assert all(torch.equal(file[name.removeprefix("midlayer.")], weight) for name, weight in weights.items())
    assert run(StaticBackend(target()), head_drafter(tmp_path), count=3)[0].counters.drafted > 0


def test_a_pickle_with_more_than_tensors_is_refused_and_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (save(tmp_path) / "model.safetensors").unlink()
    path, weights = tmp_path / "pytorch_model.bin", random_weights(CONFIG)
    for content, cause in (({"fc.weight": MakesAFolder()}, "could run code"), ({"state": weights}, "tensors by name")):
        torch.save(content, path)
        with pytest.raises(UnsupportedModelError, match=cause):
            head_drafter(tmp_path)
    assert not (tmp_path / "made").exists()
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(InputError, match=r"pytorch_model\.bin is truncated"):
        head_drafter(tmp_path)


@pytest.mark.parametrize("published", [["pytorch_model.bin"], ["pytorch_model.bin", "model.safetensors"]])
def test_the_hub_is_asked_for_a_pickle_only_if_there_is_nothing_else(tmp_path, monkeypatch, published):
    torch.save(random_weights(CONFIG), save(tmp_path) / "pytorch_model.bin")
    (cache := tmp_path / "cache").mkdir()

    def download(name, allow_patterns, **_):
        for file in ["config.json", *published]:
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                shutil.copy(tmp_path / file, cache)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert isinstance(head_drafter("someone/head"), Eagle3Drafter)
    assert {path.name for path in cache.iterdir()} == {"config.json", published[-1]}


def test_a_bad_dtype_is_refused(tmp_path):
    with pytest.raises(InputError, match="auto, int8 or int4, not 'int3'"):
        head_drafter(save(tmp_path), dtype="int3")


def test_shards_are_read_and_a_missing_one_is_noticed(tmp_path):
    items = list(random_weights(CONFIG).items())
    (save(tmp_path) / "model.safetensors").unlink()
    save_file(dict(items[1:]), tmp_path / "model-00002-of-00002.safetensors")
    with pytest.raises(InputError, match=r"lacks fc\.weight"):
        opened(tmp_path)
    save_file(dict(items[:1]), tmp_path / "model-00001-of-00002.safetensors")
    assert torch.equal(opened(tmp_path)["fc.weight"], items[0][1])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"architectures": ["PEagleDraftModel"]}, UnsupportedModelError, "architecture PEagleDraftModel"),
        ({"num_hidden_layers": 2}, UnsupportedModelError, "num_hidden_layers=2"),
        ({"hidden_act": "gelu"}, UnsupportedModelError, "hidden_act='gelu'"),
        ({"fc_norm": True}, InputError, r"lacks fc_norm\.0\.weight"),
        ({"norm_before_fc": True}, InputError, r"lacks input_norm\.weight"),
        ({"transformer_layer_config": {"model_type": "qwen3"}}, InputError, r"lacks self_attn\.q_norm"),
        ({"layer_types": ["sliding_attention"]}, InputError, "sliding_window must be a whole number"),
        ({"layer_types": ["linear_attention"]}, UnsupportedModelError, "linear_attention"),
        ({"norm_output": "yes"}, InputError, "norm_output must be true or false"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, UnsupportedModelError, "use_aux_hidden_state=False"),
        ({"quantization_config": {"bits": 4}}, UnsupportedModelError, "quantization_config"),
        ({"target_layer_ids": [1, 2, 3]}, UnsupportedModelError, "target_layer_ids"),
        ({"rope_scaling": {"type": "mrope"}}, UnsupportedModelError, "mrope"),
        ({"rope_scaling": {"type": "llama3"}}, InputError, "RoPE parameter factor must be"),
        ({"rope_theta": "big"}, InputError, "rope_theta must be"),
        ({IDS: [1, 2]}, InputError, "three different layers"),
        ({IDS: [1, 1, 2]}, InputError, "three different layers"),
        ({"eagle_config": 3}, InputError, "eagle_config must be a JSON object"),
        ({"hidden_size": None}, InputError, "hidden_size must be a whole number"),
        ({"num_key_value_heads": 4}, InputError, "share 4 key-value heads"),
        ({"intermediate_size": 65}, InputError, r"gate_proj.weight has shape \[64, 48\].* \[65, 48\]"),
    ],
)
def test_a_config_that_is_wrong_or_not_understood_is_refused(tmp_path, changes, error, message):
    with pytest.raises(error, match=f"{tmp_path.name}: .*{message}"):
        Eagle3Drafter(save(tmp_path, CONFIG | changes))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("midlayer.self_attn.q_proj.bias", torch.ones(48), "tensor midlayer.self_attn.q_proj.bias"),
        ("input_norm.weight", torch.ones(144), "tensor input_norm.weight"),
        ("mask_hidden", torch.ones(48), "tensor mask_hidden"),
        ("fc.weight", torch.ones(48, 144).to(torch.float8_e4m3fn), "F8_E4M3"),
        ("lm_head.weight", None, "lacks lm_head.weight"),
        ("d2t", None, "lacks d2t"),
        ("d2t", torch.arange(100) * 2, "not offsets"),
        ("d2t", -torch.arange(100), "not offsets"),
        ("d2t", torch.full([100], -1), "not offsets"),
    ],
)
def test_tensors_that_are_wrong_or_not_understood_are_refused(tmp_path, name, tensor, message):
    weights = {key: value for key, value in (random_weights(CONFIG) | {name: tensor}).items() if value is not None}
    with pytest.raises(InputError, match=message):
        Eagle3Drafter(save(tmp_path, CONFIG, weights))


def test_a_head_of_another_width_needs_its_own_embedding(tmp_path):
    config = CONFIG | {"hidden_size": 24, "target_hidden_size": 48}
    with pytest.raises(InputError, match="lacks embed_tokens"):
        Eagle3Drafter(save(tmp_path, config, random_weights(config)))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_refused(tmp_path, name):
    path = save(tmp_path) / name
    path.write_bytes(path.read_bytes()[:-9])
    for cause in (f"{name} is truncated", f"has no {name}"):
        with pytest.raises(InputError, match=f"{cause}.*download it again"):
            head_drafter(tmp_path)
        path.unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"hidden_size": 32}, {}, "hidden size 48 with 259 tokens, not 32 with 259"),
        ({"vocab_size": 300}, {}, "hidden size 48 with 259 tokens, not 48 with 300"),
        ({}, {}, r"layers \(2, 1, -1\), and the model has 2"),
        ({}, {IDS: [0, 1, 2]}, r"layers \(0, 1, 2\), and the model has 2"),
    ],
)
def test_a_target_that_it_does_not_fit_is_refused(tmp_path, settings, changes, message):
    with pytest.raises(InputError, match=message):
        Eagle3Drafter(save(tmp_path, CONFIG | changes)).bind(Target(StaticBackend(tiny_llama(**settings))))


def test_a_backend_that_hides_its_layers_is_refused(tmp_path):
    with pytest.raises(UnsupportedModelError, match="toy backend can't show"):
        check_drafter(Eagle3Drafter(save(tmp_path)))
