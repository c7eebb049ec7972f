"""The MTP layer in a model's files. For GLM and DeepSeek the oracle is transformers' MTP module. It has none for
Qwen3.5, whose oracle is a few lines of torch around transformers' own decoder layer."""

import copy
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

from foredraft import Target, Tree
from foredraft.api.backends import load_backend
from foredraft.candidates.registry import make_drafter
from foredraft.engine.budget import FixedBudget
from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.engine.loop import Loop
from foredraft.engine.prefix_cache import PrefixCache
from foredraft.engine.request import Request
from foredraft.kernels.native.backend import NativeBackend
from foredraft.kernels.transformers.backend import TransformersBackend
from foredraft.loading.checkpoint import Checkpoint
from foredraft.loading.gguf_file import GgufFile
from foredraft.loading.gguf_weights import GgufWeights
from foredraft.loading.safetensors import SafetensorsWeights
from tests.candidates import appended_mtp
from tests.candidates.appended_mtp import LAYER, TransformersMtp, edit_tensors, write_file, write_folder
from tests.gguf_files import name_map, write_gguf
from tests.loading.folders import edit_config
from tests.support import family_model, saved, tiny_llama
from tests.zoo import FAMILIES

PROMPT = [5, 9, 14, 7, 21, 30, 11]
IN_GGUF = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}


class Mtp(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        hidden, attention = model.config.hidden_size, model.config.layer_types.index("full_attention")
        self.fc = torch.nn.Linear(2 * hidden, hidden, bias=False)
        self.layers = torch.nn.ModuleList([copy.deepcopy(model.model.layers[attention])])
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            copy.deepcopy(model.model.norm) for _ in "123"
        )
        seeded = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            parameter.data = 0.15 * torch.randn(parameter.shape, generator=seeded)

    def forward(self, model, tokens, features):
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(tokens))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(features)], -1))
        rotations = model.model.rotary_emb(x, torch.arange(x.shape[1]).expand(3, 1, -1))
        mask = torch.full((x.shape[1],) * 2, -math.inf).triu(1)[None, None]
        return self.norm(self.layers[0](x, position_embeddings=rotations, attention_mask=mask))

    @torch.no_grad()
    def logits(self, model, tokens, path):
        features = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for depth in range(len(path) + 1):
            x = self(model, torch.tensor([[*tokens[1:], *path[:depth]]]), features)
            features = torch.cat([features, x[:, -1:]], 1)
        return model.lm_head(features[0, -1]).numpy()


def in_safetensors(model, tensors, folder):
    model.save_pretrained(folder)
    file = folder / "model.safetensors"
    save_file(load_file(file) | {f"mtp.{name}": data for name, data in tensors.items()}, file)
    return SafetensorsWeights(model.config.to_dict(), lambda name: folder / name if (folder / name).exists() else None)


def in_gguf(model, tensors, folder):
    block, stored = model.config.num_hidden_layers, {}
    names = name_map("qwen35", block + 1)
    for name, data in tensors.items():
        stem = name.removesuffix(".weight")
        if stem in IN_GGUF:
            new = f"blk.{block}.nextn.{IN_GGUF[stem]}"
        else:
            new = names.get_name(stem.replace("layers.0", f"model.layers.{block}"))
        stored[f"{new}.weight"] = data.numpy() + ("norm" in name)
    metadata = {"qwen35.block_count": block + 1, "qwen35.nextn_predict_layers": 1}
    write_gguf(folder / "model.gguf", model, metadata=metadata, tensors=stored)
    return GgufWeights(GgufFile(folder / "model.gguf"))


def backend_of(path, backend="auto"):
    return load_backend(Checkpoint.find(path), backend)[0]


@pytest.fixture(
    params=[
        ("qwen3_5_text", "safetensors", "native"),
        ("qwen3_5_moe_text", "safetensors", "native"),
        ("qwen3_5_text", "gguf", "native"),
        ("glm4_moe", "safetensors", "native"),
        ("glm4_moe", "gguf", "native"),
        ("glm4_moe/groups", "safetensors", "transformers"),
        ("deepseek_v3", "safetensors", "transformers"),
    ],
    ids="-".join,
)
def loaded(request, tmp_path):
    """A model, the oracle of its MTP layer, and the backend that its files get."""
    name, files, expected = request.param
    if name in appended_mtp.SETTINGS:
        model = appended_mtp.from_pretrained(write_folder(name, tmp_path))
        mtp = TransformersMtp(model)
        backend = backend_of(write_file(name, tmp_path / "model.gguf") if files == "gguf" else tmp_path)
    else:
        model, store = family_model(name), in_gguf if files == "gguf" else in_safetensors
        mtp = Mtp(model)
        backend = NativeBackend.from_weights(store(model, mtp.state_dict(), tmp_path))
    assert backend.name == expected
    return model, mtp, backend


def run(backend, drafter, prompts):
    requests = [Request(list(prompt), 10) for prompt in prompts]
    for _ in Loop(backend, drafter, FixedBudget(8)).run(requests):
        pass
    return [request.tokens for request in requests]


def test_draft_logits_are_the_oracles_in_a_batch_several_tokens_deep_and_after_rejected_nodes(loaded):
    check_draft_logits(*loaded)


def check_draft_logits(model, mtp, backend):
    drafter, depths = make_drafter("mtp[dtype=auto]", Target(backend)), []
    forward = drafter._forward

    def checked(questions):
        output = forward(questions)
        asked = [(request, path) for request, paths in questions.items() for path in paths]
        for (request, path), logits in zip(asked, output.logits_array, strict=True):
            np.testing.assert_allclose(logits, mtp.logits(model, request.tokens, path), atol=1e-4, rtol=0)
            depths.append(len(path))
        return output

    def propose_wrong_guesses(requests, allowance):
        drafter.start(requests, allowance)
        for paths in ([()], [(3,), (4,)], [(4, 8), (3, 6)], [(3, 6, 9)]):
            checked(dict.fromkeys(requests, paths))
        drafter.finish()
        return [Tree([3, 4], [-1, 0], [0.9, 0.8]) for _ in requests]

    drafter.propose = propose_wrong_guesses
    requests = [Request(PROMPT.copy(), 4), Request(PROMPT[2:], 4)]
    list(Loop(backend, drafter, FixedBudget(8)).run(requests))
    assert depths.count(3) >= 4


@pytest.mark.parametrize("spec", ["mtp", "mtp[vocab=32]", "auto"])
def test_tokens_are_those_of_plain_decoding_and_no_cache_is_left_open(loaded, spec):
    backend, prompts = loaded[2], [PROMPT, PROMPT[3:], PROMPT[:1]]
    drafter = make_drafter(spec, Target(backend))
    mtp = drafter.members[-1] if spec == "auto" else drafter
    assert mtp.name == "mtp" and not hasattr(mtp, "backend")  # the layer is loaded after the first token
    assert run(backend, drafter, prompts) == run(backend, make_drafter("none", Target(backend)), prompts)
    layers = mtp.backend.layers
    assert (layers.pages_in_use if backend.name == "native" else layers.pool.slots_in_use) == 0


@pytest.mark.parametrize(
    ("dropped", "error", "message"),
    [("", UnsupportedModelError, "no MTP layer"), ("fc.", InputError, "fc.weight"), ("layers", InputError, "lacks")],
)
def test_a_missing_or_partial_layer_is_refused_by_mtp_and_passed_over_by_auto(tmp_path, dropped, error, message):
    model = family_model("qwen3_5_text")
    tensors = {name: data for name, data in Mtp(model).state_dict().items() if not name.startswith(dropped)}
    target = Target(NativeBackend.from_weights(in_safetensors(model, tensors, tmp_path)))
    with pytest.raises(error, match=message):
        make_drafter("mtp", target)
    assert "mtp" not in [member.name for member in make_drafter("auto", target).members]


@pytest.mark.parametrize("name", ["glm4_moe", "deepseek_v3"])
@pytest.mark.parametrize(
    ("dropped", "error", "message"),
    [
        ("", UnsupportedModelError, "no MTP layer"),
        ("eh_proj", InputError, "lacks eh_proj.weight"),
        ("shared_head.norm", InputError, "lacks .*norm.weight"),
        ("mlp.experts.3.up_proj", InputError, "lacks .*experts.3.up_proj"),
    ],
)
def test_so_is_one_that_is_numbered_after_the_models_own_layers(tmp_path, name, dropped, error, message):
    def without(tensors):
        return {key: data for key, data in tensors.items() if not key.startswith(LAYER + dropped)}

    edit_tensors(write_folder(name, tmp_path), without)
    target = Target(backend_of(tmp_path))
    with pytest.raises(error, match=message):
        make_drafter("mtp", target)
    assert "mtp" not in [member.name for member in make_drafter("auto", target).members]


def test_a_layer_of_the_model_that_its_config_leaves_out_is_not_taken_for_an_mtp_layer(tmp_path):
    edit_config(write_folder("glm4_moe", tmp_path), num_hidden_layers=1)
    with pytest.raises(InputError, match=r"model\.layers\.1\..*its config has 1 layers"):
        backend_of(tmp_path)


def test_the_transformers_backend_says_which_layers_it_cannot_run(tmp_path):
    deepseek = appended_mtp.from_pretrained(write_folder("deepseek_v3", tmp_path))
    for model, message in ((tiny_llama(), "deepseek_v3 and glm4_moe, not of llama"), (deepseek, "model in memory")):
        with pytest.raises(UnsupportedModelError, match=message):
            make_drafter("mtp", Target(TransformersBackend(model)))


def test_a_layer_in_fp8_is_multiplied_by_the_scale_of_each_block(tmp_path):
    model = appended_mtp.from_pretrained(write_folder("deepseek_v3", tmp_path))
    backend, block, in_fp8 = TransformersBackend(model), (5, 7), {}

    def rounded(tensors):
        for name, data in tensors.items():
            if name.startswith(LAYER) and "proj" in name:
                rows, columns = data.shape
                scales = 0.5 + torch.rand(math.ceil(rows / block[0]), math.ceil(columns / block[1]))
                in_fp8.update({name: data.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales})
                tensors[name] = in_fp8[name].float() * torch.kron(scales, torch.ones(block))[:rows, :columns]
        return tensors

    torch.manual_seed(0)
    edit_tensors(tmp_path, rounded)
    oracle = TransformersMtp(model)
    edit_tensors(tmp_path, lambda tensors: tensors | in_fp8)
    backend.checkpoint_files = Checkpoint.find(tmp_path)
    with pytest.raises(UnsupportedModelError, match="in FP8, without a scale for each block"):
        make_drafter("mtp", Target(backend))
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    backend.checkpoint_files = Checkpoint.find(tmp_path)
    check_draft_logits(model, oracle, backend)


def test_a_layer_whose_file_has_gone_before_it_is_loaded_costs_only_its_guesses(tmp_path, caplog):
    model = family_model("qwen3_5_text")
    backend = NativeBackend.from_weights(in_safetensors(model, Mtp(model).state_dict(), tmp_path))
    drafter = make_drafter("auto", Target(backend))
    (tmp_path / "model.safetensors").unlink()
    assert run(backend, drafter, [PROMPT]) == run(backend, make_drafter("none", Target(backend)), [PROMPT])
    assert "MTP layer" in caplog.text


@pytest.mark.slow
def test_auto_gains_from_a_layer_that_was_trained_with_the_model(tmp_path):
    """The language is one cycle through 60 tokens. An answer is shorter than that, so it has nothing to copy."""
    torch.manual_seed(0)
    model, cycle = copy.deepcopy(family_model("qwen3_5_text")), (3 + torch.randperm(60)).repeat(2)
    mtp = Mtp(model)
    optimiser = torch.optim.Adam([*model.requires_grad_().parameters(), *mtp.requires_grad_().parameters()], 1e-2)
    for _ in range(80):
        text = cycle[torch.randint(60, (8, 1)) + torch.arange(16)]
        features = [model.model(text[:, :-1], use_cache=False).last_hidden_state]
        for depth in (1, 2):
            features.append(mtp(model, text[:, depth:-1], features[-1][:, :-1]))
        losses = [cross_entropy(model.lm_head(x).mT, text[:, depth + 1 :]) for depth, x in enumerate(features)]
        optimiser.zero_grad()
        sum(losses).backward()
        optimiser.step()

    for store in (in_safetensors, in_gguf):
        backend, steps = NativeBackend.from_weights(store(model, mtp.state_dict(), tmp_path)), {}
        for spec in ("auto", "suffix+recycle"):
            request = Request(cycle[:4].tolist(), 40)
            steps[spec] = len(list(Loop(backend, make_drafter(spec, Target(backend)), FixedBudget(8)).run([request])))
            assert request.tokens == cycle[:44].tolist()
        print(store.__name__, steps)
        assert 40 / steps["auto"] >= 2.5 > 40 / steps["suffix+recycle"]


def test_it_goes_on_drafting_after_a_prefix_hit_and_after_a_preemption(loaded):
    backend, prompt = loaded[2], PROMPT * 6
    drafter = make_drafter("mtp", Target(backend))
    drafter.logit_error = 0.01  # so that its random guesses are sure enough to be verified
    loop = Loop(backend, drafter, FixedBudget(8), prefixes=PrefixCache(backend, 1 << 24))
    list(loop.run([first := Request(prompt.copy(), 10)]))
    loop.submit(request := Request(first.tokens.copy(), 10))
    loop.step()
    assert loop.step().verified[0].tree
    loop.preempt(request)
    assert any(entry.tree for step in list(loop.run()) for entry in step.verified)
    assert loop.counters.prefix_hits
    assert [request.tokens] == run(backend, make_drafter("none", Target(backend)), [first.tokens])


def test_a_seeded_answer_is_the_same_and_needs_no_torch(tmp_path):
    model = tiny_llama("qwen3_5_text", **FAMILIES["qwen3_5_text"])
    in_safetensors(model, Mtp(model).state_dict(), saved(model, tmp_path))
    program = """
import sys, foredraft
engines = [foredraft.load(sys.argv[1], draft=draft, budget=8, threads=1) for draft in ("none", "mtp", "auto")]
answers = [each.generate([5, 6, 7], max_new_tokens=20, end_tokens=[], temperature=0.8, seed=3) for each in engines]
assert answers[0].tokens == answers[1].tokens == answers[2].tokens
assert answers[1].counters.drafted and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
