"""Each family of the zoo computes what transformers computes, on both backends and from every source."""

import ast
import dataclasses
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from foredraft import UnsupportedModelError
from foredraft.engine.backend import Feed
from foredraft.kernels.native.backend import NativeBackend
from foredraft.kernels.static import weights as static_weights
from foredraft.kernels.static.backend import StaticBackend
from foredraft.loading.gguf_file import GgufFile
from foredraft.loading.gguf_weights import GgufWeights
from foredraft.loading.in_memory import ModelWeights
from foredraft.models import families
from foredraft.models.config import Config
from foredraft.models.family import all_families, family_of
from foredraft.models.features import features_of
from tests.gguf_files import ARCHITECTURES, write_gguf
from tests.loading.folders import edit_config, folder_weights
from tests.support import REAL_MODEL, family_model, saved, tiny_llama
from tests.zoo import FAMILIES, LOST_IN_GGUF

TOKENS = random.Random(0).choices(range(259), k=75)
BACKENDS = {"native": NativeBackend.from_weights, "static": StaticBackend.from_weights}
DOCS = Path(__file__).parents[2] / "docs"


def has_gguf(name):
    model_type = name.split("/")[0]
    is_converted = model_type in ARCHITECTURES or family_of({"model_type": model_type}).gguf is not None
    return is_converted and name not in LOST_IN_GGUF


@pytest.fixture(scope="module", params=["memory", "safetensors", "gguf"])
def source_kind(request):
    return request.param


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, source_kind, tmp_path_factory):
    """A source of weights, and what transformers computes with those weights."""
    model, folder = family_model(request.param), tmp_path_factory.mktemp("family")
    if source_kind == "memory":
        source = ModelWeights(model)
    elif source_kind == "safetensors":
        model.save_pretrained(folder)
        source = folder_weights(folder)
    elif not has_gguf(request.param):
        pytest.skip("the family has no GGUF form")
    else:
        model = write_gguf(folder / "m.gguf", model)
        source = GgufWeights(GgufFile(folder / "m.gguf"))
    with torch.no_grad():
        return source, model(torch.tensor([TOKENS]), output_hidden_states=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_are_those_of_transformers(case, backend):
    source, expected = case
    if backend == "static" and (missing := set(features_of(source.spec)) - static_weights.FEATURES):
        with pytest.raises(UnsupportedModelError, match=missing.pop().value):
            BACKENDS[backend](source)
        return
    backend = BACKENDS[backend](source)
    output = backend.forward([Feed(cache := backend.open(), TOKENS, outputs=len(TOKENS))], hidden=True)
    assert (output.logits - expected.logits[0]).abs().max() < 1e-4
    assert (output.hidden - expected.hidden_states[-1][0]).abs().max() < 1e-4

    backend.crop(cache, len(TOKENS) - 3)  # the last three again, two of them as a path in a tree
    first, second, third = TOKENS[-3:]
    tree = backend.forward([Feed(cache, [first], [7, second, 9, third], [-1, -1, 0, 1], outputs=5)])
    assert (tree.logits[[0, 2, 4]] - expected.logits[0, -3:]).abs().max() < 1e-4


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_partial_rope_of_odd_size_is_rounded_up_as_in_transformers(backend, tmp_path):
    (model := tiny_llama("glm4_moe", **FAMILIES["glm4_moe"] | {"head_dim": 14})).save_pretrained(tmp_path)
    expected = model(torch.tensor([TOKENS]), output_hidden_states=True)
    test_logits_are_those_of_transformers((folder_weights(tmp_path), expected), backend)


def test_each_family_is_in_the_zoo():
    assert {family.model_type for family in all_families()} == {name.split("/")[0] for name in FAMILIES}


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_guides_family_is_one_file_and_one_line(backend, tmp_path, monkeypatch, request):
    file, line = re.findall(r"```python\n(.*?)```", (DOCS / "adding-a-family.md").read_text(), re.S)
    (tmp_path / "seed_oss.py").write_text(file)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    all_families.cache_clear()
    request.addfinalizer(all_families.cache_clear)
    [(name, settings)] = ast.literal_eval(f"{{{line}}}").items()
    (model := tiny_llama(name, **settings)).save_pretrained(tmp_path)
    expected = model(torch.tensor([TOKENS]), output_hidden_states=True)
    for source in (ModelWeights(model), folder_weights(tmp_path)):
        test_logits_are_those_of_transformers((source, expected), backend)
    test_a_config_that_leaves_everything_out_gets_the_defaults_of_transformers(family_of({"model_type": name}))
    test_every_setting_that_transformers_defines_is_read_or_leaves_the_logits_alone(family_of({"model_type": name}))


@pytest.mark.parametrize("family", all_families(), ids=lambda family: family.model_type)
def test_a_config_that_leaves_everything_out_gets_the_defaults_of_transformers(family):
    complete = transformers.AutoConfig.for_model(family.model_type).to_dict()
    assert family.spec({}) == family.spec(complete)


@pytest.mark.parametrize("family", all_families(), ids=lambda family: family.model_type)
def test_every_setting_that_transformers_defines_is_read_or_leaves_the_logits_alone(family):
    """This fails when a new release of transformers gives a family a new option."""
    harmless = {"initializer_range", "use_cache", "pretraining_tp", "bos_token_id", "eos_token_id", "pad_token_id"}
    harmless |= {"output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "reorder_and_upcast_attn"}
    harmless |= {f"summary_{each}" for each in ("type", "use_proj", "activation", "proj_to_labels")}
    harmless |= {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    defined = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[family.model_type])}
    variants = [family_model(name).config.to_dict() for name in FAMILIES if name.split("/")[0] == family.model_type]
    for values in ({}, *variants):
        family.from_config(config := Config(values, family.defaults, family.renamed))
        defined -= config.keys_read
    assert [key for key in defined - harmless if not key.endswith(("dropout", "pdrop"))] == []


CONVERT = """
import sys
from pathlib import Path
from conversion import get_model_class
import gguf, json

for folder in map(Path, sys.argv[1:]):
    converter = get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    converter.set_vocab = lambda self: None  # it knows only the tokenizers of published models
    converter.no_mtp = True  # Qwen3.5's checkpoints have a head that predicts further tokens, and ours don't
    converter(folder, gguf.LlamaFileType.ALL_F32, folder / "theirs.gguf").write()
"""


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="needs LLAMA_CPP, the path of llama.cpp's source")
def test_the_files_of_llama_cpps_own_converter_give_the_same_logits(tmp_path):
    folders = {name: tmp_path / name.replace("/", "-") for name in FAMILIES if has_gguf(name)}
    for name, folder in folders.items():
        saved(family_model(name), folder)
        # The converter expects these as the models were published.
        if name == "ministral":
            edit_config(folder, architectures=["MistralForCausalLM"])
        if name == "gemma4_unified_text":
            edit_config(folder, architectures=["Gemma4UnifiedForConditionalGeneration"])
        if name == "gpt2":
            edit_config(folder, n_ctx=family_model(name).config.n_positions)
    source = Path(os.environ["LLAMA_CPP"])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(source), str(source / "gguf-py")])}
    done = subprocess.run([sys.executable, "-c", CONVERT, *folders.values()], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    for name, folder in folders.items():
        model, theirs = (
            write_gguf(folder / "ours.gguf", family_model(name)),
            GgufWeights(GgufFile(folder / "theirs.gguf")),
        )
        expected = model(torch.tensor([TOKENS])).logits[0].detach().numpy()
        for kind in ["native", *(["static"] if static_weights.FEATURES.issuperset(features_of(theirs.spec)) else [])]:
            backend = BACKENDS[kind](theirs)
            logits = backend.forward([Feed(backend.open(), TOKENS, outputs=len(TOKENS))]).logits
            assert np.abs(logits.numpy() - expected).max() < 1e-4, name


def test_the_example_on_the_architectures_page_prints_what_it_says(tiny_folder, capsys):
    [example] = re.findall(r"```python\n(.*?)```", (DOCS / "architectures.md").read_text(), re.S)
    exec(example.replace(REAL_MODEL, tiny_folder), {})
    assert capsys.readouterr().out == example.rpartition("# ")[2]
