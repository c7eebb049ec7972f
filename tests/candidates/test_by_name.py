"""A checkpoint's name alone gives the drafter of its kind."""

import pytest
import torch

import foredraft
from foredraft import InputError, Target
from foredraft.candidates.head.file import HeadConfig, Identity, Sizes
from foredraft.candidates.head.network import Head
from foredraft.candidates.registry import check_spec, has_plugin, make_drafter
from foredraft.kernels.native.backend import NativeBackend
from foredraft.loading.hub import Folder
from tests.candidates.published import dflash
from tests.candidates.published.eagle3 import save, target
from tests.gguf_files import write_gguf
from tests.support import tiny_llama


def kind_of(spec):
    return type(make_drafter(str(spec), Target(NativeBackend.from_model(target())))).__name__


def test_published_heads_are_told_apart(tmp_path):
    assert kind_of(save(tmp_path)) == "Eagle3Drafter"
    assert kind_of(save(tmp_path, dflash.CONFIG, dflash.random_weights())) == "DFlashDrafter"


def test_our_head_a_model_and_a_gguf_file_draft(tiny_folder, tmp_path):
    plain = foredraft.load(tiny_folder, draft="none")
    head = Head(Sizes(48, 32, 16), torch.Generator().manual_seed(0))
    head.vocabulary.copy_(torch.arange(16))
    head.state_scale.fill_(1), head.token_scale.fill_(1)
    head.save(tmp_path)
    HeadConfig(Identity.of(plain.target), head.sizes).save(tmp_path)
    write_gguf(tmp_path / "draft.gguf", tiny_llama())
    options = {"max_new_tokens": 9, "end_tokens": []}
    for spec, name in (
        (tmp_path, "head"),
        (f"{tiny_folder}[max_tokens=2]", "model"),
        (tmp_path / "draft.gguf", "model"),
    ):
        engine = foredraft.load(tiny_folder, draft=str(spec), budget=4)
        result = engine.generate("abc", **options)
        assert engine.drafter.name == name and result.counters.drafted
        assert result.text == plain.generate("abc", **options).text


def test_a_folder_may_be_a_bare_word_or_hold_a_plus_but_not_replace_a_built_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("mine", "a+b", "lookup"):
        (tmp_path / name).mkdir()
        save(tmp_path / name)
    assert [kind_of(name) for name in ("mine", "a+b", "lookup")] == ["Eagle3Drafter", "Eagle3Drafter", "LookupDrafter"]
    merged = make_drafter("suffix+mine[dtype=int4]", Target(NativeBackend.from_model(target())))
    assert merged.name == "suffix+head" and merged.members[1].dtype == "int4"
    assert not has_plugin("suffix+mine") and has_plugin("mine+dir/mine.py:Mine")


def test_a_name_on_the_hub_is_looked_up_only_when_the_drafter_is_made(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "foredraft.loading.model_name.Repository", lambda name, *_: asked.append(name) or Folder(tmp_path)
    )
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: tmp_path)
    save(tmp_path)
    check_spec("someone/head")
    assert not asked
    assert kind_of("someone/head") == "Eagle3Drafter" and asked == ["someone/head"]


def test_errors_name_the_cause(tiny_folder, tmp_path):
    save(tmp_path, dflash.CONFIG, dflash.random_weights())
    for spec, cause in (
        (str(tmp_path), "DFlash head in .* is for a model of 8 layers, not 2"),
        (f"{tmp_path}[max_tokens=2]", "drafter head:.*max_tokens.*it takes dtype"),
        (f"{tmp_path}/absent", "there is no model folder"),
        ("absent.gguf", "there is no GGUF file"),
    ):
        with pytest.raises(InputError, match=cause):
            foredraft.load(tiny_folder, draft=spec)
