import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import foredraft
from foredraft import InputError
from foredraft.api.checkpoint import Checkpoint


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """A copy to damage."""
    return Path(shutil.copytree(tiny_folder, tmp_path / "model"))


def test_a_folder_may_be_a_path_or_start_at_home(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert foredraft.load(folder).target.name == foredraft.load("~/model").target.name == str(folder)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("", "name is empty"),
        (None, "not a NoneType"),
        ("./missing", "no model folder './missing'"),
        ("some/missing/folder", "no model folder"),
        (Path("missing"), "no model folder 'missing'"),
        ("model/config.json", "is a file; give the folder"),
        (".", "has no config.json"),
        ("not a name!", "cannot load model 'not a name!'"),
    ],
)
def test_a_bad_name_is_refused(folder, monkeypatch, model, message):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(InputError, match=message):
        foredraft.load(model)


def test_an_unknown_model_gets_one_line(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"^cannot load model 'foredraft-tests/unknown': [^\n]*$"):
        foredraft.load("foredraft-tests/unknown")


def test_cached_files_are_all_read_from_the_commit_of_the_config(folder, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--owner--tiny", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert foredraft.load("owner/tiny").backend.name == "native"
    checkpoint = Checkpoint.find("owner/tiny")
    (repository / "refs/main").write_text("b" * 40)
    assert checkpoint.file("model.safetensors") == repository / "snapshots" / commit / "model.safetensors"
    assert checkpoint.file("adapter_config.json") is None and len(checkpoint.tokenizer()) == 259


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": "lokup"}, "lokup"),
        ({"budget": -1}, "budget must be"),
        ({"prefix_cache": -1}, "prefix_cache must be"),
        ({"verifier": "blok", "budget": 4}, "verifier must be rejection or block"),
        ({"verifier": "block"}, "needs a fixed budget"),
        ({"backend": "fast"}, "unknown backend 'fast'"),
        ({"dtype": "int3"}, "unknown dtype 'int3'"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_a_bad_setting_is_refused_before_the_weights_are_read(folder, options, message):
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match=message):
        foredraft.load(folder, **options)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def drop_a_weight(path):
    save_file({name: weight for name, weight in load_file(path).items() if name != "model.norm.weight"}, path)


@pytest.mark.parametrize("backend", ["auto", "transformers"])
@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config.json", truncate, "config.json"),
        ("generation_config.json", truncate, "generation_config.json"),
        ("tokenizer.json", Path.unlink, "tokenizer"),
        ("model.safetensors", Path.unlink, "safetensors"),
        ("model.safetensors", truncate, "safetensors"),
        ("model.safetensors", drop_a_weight, "model.norm.weight"),
    ],
)
def test_a_damaged_folder_gets_one_line(folder, backend, file, damage, message):
    damage(folder / file)
    with pytest.raises(InputError, match=message) as caught:
        foredraft.load(folder, backend=backend)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "bert", "gemma", "t5"])
def test_a_folder_without_tokenizer_files_is_refused(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    with pytest.raises(InputError, match="needs a tokenizer"):
        foredraft.load(tmp_path)


def test_end_tokens_come_from_the_generation_config_or_else_the_config(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 9]}))
    assert foredraft.load(folder).end_tokens == {2, 9}
    (folder / "generation_config.json").unlink()
    assert foredraft.load(folder).end_tokens == {2}
