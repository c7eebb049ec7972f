"""Gemma 4's assistant drafts from its GGUF file as it does from its checkpoint."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from foredraft import InputError, Target, UnsupportedModelError
from foredraft.candidates.published import parts
from foredraft.candidates.published.assistant import AssistantDrafter
from foredraft.candidates.registry import make_drafter
from foredraft.engine.budget import FixedBudget
from foredraft.engine.sampler import Sampling
from foredraft.kernels.native.backend import NativeBackend
from foredraft.loading.gguf_file import GgufFile
from foredraft.loading.hub import Folder
from tests.candidates.published import test_assistant
from tests.candidates.published.test_assistant import BACKENDS, LARGE, PROMPTS, SMALL, Watched, assistant, plain
from tests.candidates.published.test_eagle3 import run
from tests.gguf_files import add_metadata, finish, name_map, rounded, write_gguf
from tests.models.test_families import CONVERT
from tests.support import byte_tokenizer, family_model, tiny_llama

pytestmark = test_assistant.pytestmark
ARCHITECTURE = "gemma4-assistant"


def metadata_of(model):
    config = model.config.text_config
    layers, rope = list(config.per_layer_config), config.rope_parameters
    sliding, full = layers[0].head_dim, layers[-1].head_dim
    return {
        "block_count": len(layers),
        "nextn_predict_layers": len(layers),
        "attention.shared_kv_layers": len(layers),
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "embedding_length_out": model.config.backbone_hidden_size,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [each.num_key_value_heads for each in layers],
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "rope.freq_base": float(rope["full_attention"]["rope_theta"]),
        "rope.freq_base_swa": float(rope["sliding_attention"]["rope_theta"]),
        **dict.fromkeys(["attention.key_length", "attention.value_length", "rope.dimension_count"], full),
        **dict.fromkeys(
            ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"], sliding
        ),
    }


def in_type(weight, kind):
    if kind != Type.Q4_K:
        return rounded(weight, kind)
    # The package can't make these, so they are random: two halves, then scales and levels.
    data = np.random.default_rng(0).integers(0, 256, (len(weight), weight.shape[1] // 256, 144), np.uint8)
    data[..., :4] = np.array([2e-4, 15e-4], np.float16).view(np.uint8)
    return data.reshape(len(weight), -1), gguf.dequantize(data.reshape(len(weight), -1), kind)


def write(path, model, kinds=None, metadata=None, tensors=None, architecture=ARCHITECTURE):
    """Writes what llama.cpp's converter does, and returns a copy of `model` with the weights that the file holds.

    `kinds` gives tensors' types by parts of their names. `metadata` and `tensors` add, or with None take away.
    """
    model, writer, tensors = copy.deepcopy(model), gguf.GGUFWriter(path, architecture), tensors or {}
    add_metadata(writer, {f"{architecture}.{k}": v for k, v in (metadata_of(model) | (metadata or {})).items()})
    own = {
        "pre_projection.weight": "nextn.pre_projection.weight",
        "post_projection.weight": "nextn.post_projection.weight",
    }
    for old, tensor in model.state_dict().items():
        if old.startswith(("lm_head", "masked_embedding")):
            continue
        name = own.get(old) or name_map("gemma4", 3).get_name(old.replace("_scalar", "_scalar.weight"), [".weight"])
        kind = Type[next((each for part, each in (kinds or {}).items() if part in name), "F32")]
        data, floats = in_type(tensor.numpy().copy(), kind)
        tensor.copy_(torch.from_numpy(floats))
        if name not in tensors:
            writer.add_tensor(name, data, raw_dtype=kind)
    turning = model.model.rotary_emb.full_attention_inv_freq.numpy() > 0
    for name, data in ({"rope_freqs.weight": np.where(turning, 1, 1e30).astype(np.float32)} | tensors).items():
        if data is not None:
            writer.add_tensor(name, data)
    finish(writer)
    return model


def check_logits(path, model, family=SMALL, backend="native"):
    drafter = Watched(GgufFile(path), [plain(family, prompt) for prompt in PROMPTS])
    requests = run(BACKENDS[backend](family_model(family)), drafter, PROMPTS, 9, budget=FixedBudget(8))
    assert all(request.counters.drafted > request.counters.accepted == 5 for request in requests)
    assert max(len(path) for (_, path), _ in drafter.rows) == 2
    drafter.check(family, model)


def drafter_for(spec, family=SMALL):
    return make_drafter(str(spec), Target(NativeBackend.from_model(family_model(family))))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "assistant-Q8_0.gguf"


@pytest.mark.parametrize(("backend", "family"), [("native", SMALL), ("static", LARGE)])
def test_logits_are_transformers_in_a_batch_several_tokens_deep_and_after_rejected_nodes(path, backend, family):
    check_logits(path, write(path, assistant(family)), family, backend)


def test_quantised_tensors_are_read(path, monkeypatch):
    monkeypatch.setattr(parts, "_OUTPUT_ROWS", 100)
    kinds = {"token_embd": "Q8_0", "ffn_gate": "Q4_K", "ffn_up": "Q6_K", "attn_q.": "Q4_0", "ffn_down": "BF16"}
    check_logits(path, write(path, assistant(SMALL, hidden=256), kinds | {"nextn.post": "F16"}))


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="needs LLAMA_CPP, the path of llama.cpp's source")
def test_the_files_of_llama_cpps_own_converter_give_the_same_logits(tmp_path):
    folders = {SMALL: tmp_path / "small", LARGE: tmp_path / "large"}
    for family, folder in folders.items():
        assistant(family, family == SMALL).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
    source = Path(os.environ["LLAMA_CPP"])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(source), str(source / "gguf-py")])}
    done = subprocess.run([sys.executable, "-c", CONVERT, *folders.values()], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    for family, folder in folders.items():
        model = copy.deepcopy(assistant(family, family == SMALL))
        model.config.use_ordered_embeddings = False  # the converter leaves the clusters out
        check_logits(folder / "theirs.gguf", model, family)


@pytest.mark.parametrize("sampling", [None, Sampling(temperature=3.0, top_p=0.95, repetition_penalty=1.1, seed=3)])
def test_tokens_are_those_of_plain_decoding(path, sampling):
    write(path, assistant(SMALL), {"token_embd": "Q8_0"})
    backend = NativeBackend.from_model(family_model(SMALL))
    for spec in (f"{path}[dtype=int4]", f"auto[head={path}]"):
        requests = run(backend, make_drafter(spec, Target(backend)), PROMPTS, 9, sampling)
        assert [request.tokens for request in requests] == [plain(SMALL, prompt, 9, sampling) for prompt in PROMPTS]
        assert all(request.counters.drafted > 20 for request in requests)


@pytest.mark.parametrize("prefix", ["", "head:"])
def test_it_is_named_as_a_model_is(path, monkeypatch, prefix):
    folder = path.parent
    monkeypatch.setattr("foredraft.loading.model_name.Repository", lambda *_: Folder(folder))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: folder / "no such files")
    for each in (path, folder / "mtp-model.gguf", folder / "blob"):
        write(each, assistant(SMALL))
    assistant(SMALL).config.save_pretrained(folder)  # as some repositories of GGUF files have
    on_the_hub = ("someone/a-GGUF", "someone/a-GGUF:q8_0", "someone/a-GGUF/mtp-model.gguf")
    for name in (path, folder / "blob", folder, f"{folder}:Q8_0", *on_the_hub):
        assert isinstance(drafter_for(f"{prefix}{name}"), AssistantDrafter), name
    with pytest.raises(InputError, match=r"no Q4_0 file; name one of assistant-Q8_0\.gguf"):
        drafter_for(f"{prefix}someone/a-GGUF:Q4_0")
    with pytest.raises(InputError, match="there is no GGUF file"):
        drafter_for(f"{prefix}{folder}/absent.gguf")


def test_clusters_in_a_file_are_passed_over(path):
    clusters = {"masked_embd_centroids.weight": np.ones((7, 32), np.float32), "masked_embd_ordering": np.arange(259)}
    check_logits(path, write(path, assistant(SMALL), tensors=clusters))


def test_a_target_that_it_does_not_fit_is_refused(path):
    write(path, assistant(SMALL))
    with pytest.raises(InputError, match=rf"head in .*{path.name}: it reads 2 key-value heads of size 32.* has 1 of"):
        drafter_for(path, LARGE)
    with pytest.raises(InputError, match="for a model of hidden size 48 with 259 tokens, not 32 with 259"):
        make_drafter(str(path), Target(NativeBackend.from_model(tiny_llama(hidden_size=32, num_attention_heads=4))))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"embedding_length_out": None}}, r"lacks the metadata gemma4-assistant\.embedding_length_out"),
        ({"metadata": {"feed_forward_length": 8}}, r"blk\.0\.ffn_gate\.weight has shape \[40, 32\]"),
        ({"metadata": {"expert_count": 2, "expert_used_count": 1, "expert_feed_forward_length": 8}}, "with experts"),
        ({"tensors": {"token_embd.weight": None}}, r"lacks token_embd\.weight"),
        ({"tensors": {"rope_freqs.weight": None}}, r"lacks rope_freqs\.weight"),
        ({"tensors": {"blk.2.layer_output_scale.weight": None}}, r"lacks blk\.2\.layer_output_scale\.weight"),
        ({"tensors": {"blk.0.attn_k.weight": np.ones((4, 32), np.float32)}}, r"the tensor blk\.0\.attn_k\.weight"),
        ({"tensors": {"output_norm.weight": np.ones(32, np.int8)}}, r"output_norm\.weight is of type I8"),
    ],
)
def test_a_file_that_is_wrong_or_not_understood_is_refused(path, changes, message):
    write(path, assistant(SMALL), **changes)
    with pytest.raises(InputError, match=f"Gemma 4 assistant head in .*{path.name}: .*{message}"):
        drafter_for(path)


@pytest.mark.parametrize("prefix", ["", "head:"])
def test_truncated_and_foreign_files_are_refused(path, prefix):
    write(path, assistant(SMALL))
    whole = path.read_bytes()
    for content, cause in ((whole[:-99], "is truncated"), (whole[:99], "is truncated"), (b"{}", "is not a GGUF file")):
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"{path.name} {cause}"):
            drafter_for(f"{prefix}{path}")
    for architecture, kind in (("eagle3", "an EAGLE-3"), ("dflash", "a DFlash")):
        write(path, assistant(SMALL), architecture=architecture)
        with pytest.raises(UnsupportedModelError, match=f"holds {kind} head.*give the checkpoint"):
            drafter_for(f"{prefix}{path}")


def test_a_whole_model_is_not_a_head(path):
    write_gguf(path, tiny_llama())
    with pytest.raises(InputError, match=r"holds no head: its architecture is 'llama'.*model:NAME"):
        drafter_for(f"head:{path}")
