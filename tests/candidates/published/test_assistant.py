"""Gemma 4's assistant computes what transformers' does, and leaves the output alone."""

import copy
import json
import random
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers

import foredraft
from foredraft import InputError, Target, UnsupportedModelError, check_drafter
from foredraft.candidates.published.assistant import AssistantDrafter
from foredraft.candidates.registry import make_drafter
from foredraft.engine.budget import FixedBudget
from foredraft.engine.loop import Loop
from foredraft.engine.prefix_cache import PrefixCache
from foredraft.engine.request import Request
from foredraft.engine.sampler import Sampling
from foredraft.engine.selector import IndependentSelector
from foredraft.kernels.native.backend import NativeBackend
from foredraft.kernels.static.backend import StaticBackend
from foredraft.kernels.transformers.backend import TransformersBackend
from tests.candidates.published.oracles import randomise
from tests.candidates.published.test_eagle3 import run
from tests.candidates.published.watching import OffersTheTruth
from tests.support import family_model, randomise_vectors

pytestmark = pytest.mark.skipif(
    not hasattr(transformers, "Gemma4AssistantForCausalLM"), reason="this release of transformers has no such assistant"
)

BACKENDS = {"native": NativeBackend.from_model, "static": StaticBackend}
SMALL, LARGE, UNIFIED = "gemma4_text/small", "gemma4_text/large", "gemma4_unified_text"
PROMPTS = [tuple(random.Random(size).choices(range(3, 100), k=size)) for size in (17, 1)]


@cache
def assistant(family, clustered=False, hidden=32):
    target = family_model(family).config
    kept = ("vocab_size", "num_attention_heads", "sliding_window", "rope_parameters", "attention_k_eq_v")
    sliding, full = target.per_layer_config[0], target.per_layer_config[target.num_hidden_layers - 1]
    text = type(target)(
        **{key: copy.deepcopy(getattr(target, key)) for key in kept},
        hidden_size=hidden,
        intermediate_size=40,
        num_hidden_layers=3,
        num_kv_shared_layers=3,
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        head_dim=sliding.head_dim,
        num_key_value_heads=sliding.num_key_value_heads,
        global_head_dim=full.head_dim,
        num_global_key_value_heads=full.num_key_value_heads,
        hidden_size_per_layer_input=0,
        vocab_size_per_layer_input=0,
    )
    stem = "Gemma4UnifiedAssistant" if family == UNIFIED else "Gemma4Assistant"
    clusters = {"use_ordered_embeddings": True, "num_centroids": 7, "centroid_intermediate_top_k": 2}
    config = getattr(transformers, f"{stem}Config")(
        text_config=text, backbone_hidden_size=target.hidden_size, **clusters if clustered else {}
    )
    torch.manual_seed(0)
    model = randomise(getattr(transformers, f"{stem}ForCausalLM")(config))
    randomise_vectors(model)
    # With these at 1, the layers magnify rounding until transformers in float32 is over 1e-4 from itself in float64.
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.data *= layer.self_attn.head_dim**-0.5
        layer.post_attention_layernorm.weight.data *= 0.2
        layer.post_feedforward_layernorm.weight.data *= 0.2
    model.generation_config.num_assistant_tokens = 3  # transformers' own loop has no default for it
    if clustered:
        model.masked_embedding.token_ordering.copy_(torch.randperm(target.vocab_size))
    return model


@torch.no_grad()
def oracle_logits(family, model, tokens, path):
    target = family_model(family).model
    read = target(torch.tensor([tokens[:-1]]), return_shared_kv_states=True, use_cache=False)
    feature, position = read.last_hidden_state[:, -1:], torch.tensor([[len(tokens) - 1]])
    for token in (tokens[-1], *path):
        inputs = torch.cat([target.embed_tokens(torch.tensor([[token]])), feature], -1)
        output = model(inputs_embeds=inputs, position_ids=position, shared_kv_states=read.shared_kv_states)
        feature = output.last_hidden_state
    return output.logits[0, 0]


@cache
def plain(family, prompt, count=9, sampling=None):
    return run(NativeBackend.from_model(family_model(family)), None, [prompt], count, sampling)[0].tokens


class Watched(OffersTheTruth, AssistantDrafter):
    """Notes every row of logits of its own trees, then offers trees with two right nodes, and wrong ones, instead."""

    def __init__(self, source, texts):
        super().__init__(texts, source, "auto")
        self.cost = replace(self.cost, max_tokens=3, min_confidence=0.02)
        self.rows = []

    def _forward(self, questions):
        output = super()._forward(questions)
        asked = [(tuple(request.tokens), path) for request, paths in questions.items() for path in paths]
        self.rows += zip(asked, output.logits, strict=True)
        return output

    def check(self, family, model):
        assert self.rows
        for (tokens, path), logits in self.rows:
            wanted = oracle_logits(family, model, tokens, path)
            if model.config.use_ordered_embeddings:  # transformers gives the other tokens one low score
                wanted = wanted.masked_fill(wanted == wanted.min(), -torch.inf)
            torch.testing.assert_close(logits, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("backend", "family", "clustered"),
    [("native", SMALL, True), ("native", LARGE, False), ("static", SMALL, False), ("static", UNIFIED, False)],
)
def test_logits_are_transformers_in_a_batch_several_tokens_deep_and_after_rejected_nodes(
    tmp_path, backend, family, clustered
):
    (model := assistant(family, clustered)).save_pretrained(tmp_path)
    drafter = Watched(tmp_path, [plain(family, prompt) for prompt in PROMPTS])
    requests = run(BACKENDS[backend](family_model(family)), drafter, PROMPTS, 9, budget=FixedBudget(8))
    assert all(request.counters.drafted > request.counters.accepted == 5 for request in requests)
    assert max(len(path) for (_, path), _ in drafter.rows) == 2
    drafter.check(family, model)


def test_it_sees_the_whole_text_after_a_prefix_hit_a_rewind_a_preemption_and_many_windows():
    class Regretful(IndependentSelector):
        def walk(self, verified):
            super().walk(verified)
            if request.counters.steps == 2:
                request.rewind(19)
                request.tokens.append(3)

    backend, request = NativeBackend.from_model(family_model(SMALL)), Request(PROMPTS[0], 45)
    prefixes, drafter = PrefixCache(backend, 1 << 24), Watched(assistant(SMALL), [plain(SMALL, PROMPTS[0], 45)])
    run(backend, None, [(*PROMPTS[0][:9], 0)], 1, prefixes=prefixes)
    drafter.cost = replace(drafter.cost, max_tokens=1)
    drafter.bind(Target(backend))
    loop = Loop(backend, drafter, FixedBudget(8), prefixes=prefixes, selector=Regretful())
    for step, _ in enumerate(loop.run([request])):
        if step == 0:
            assert request.counters.prefix_hits == 9
        if step == 6:
            loop.preempt(request)
    assert request.tokens[19] == 3 and len(drafter.rows) > 30 and not drafter._contexts and not drafter._features
    drafter.check(SMALL, assistant(SMALL))


@pytest.mark.parametrize("sampling", [None, Sampling(temperature=3.0, top_p=0.95, repetition_penalty=1.1, seed=3)])
def test_tokens_are_those_of_plain_decoding(tmp_path, sampling):
    assistant(SMALL, True).save_pretrained(tmp_path)
    backend = NativeBackend.from_model(family_model(SMALL))
    for spec in (str(tmp_path), f"auto[head={tmp_path}]"):
        requests = run(backend, make_drafter(spec, Target(backend)), PROMPTS, 9, sampling)
        assert [request.tokens for request in requests] == [plain(SMALL, prompt, 9, sampling) for prompt in PROMPTS]
        assert all(request.counters.drafted > 20 for request in requests)


def test_it_keeps_the_contract():
    target = Target(NativeBackend.from_model(family_model(SMALL)))
    assert check_drafter(AssistantDrafter(assistant(SMALL)), target).drafted > 0


@pytest.mark.parametrize(("backend", "drafted_by"), [("native", "native"), ("transformers", "generate")])
def test_the_drop_in_takes_it_as_assistant_model_or_leaves_it_to_transformers(backend, drafted_by):
    model, options, calls = family_model(SMALL), {"input_ids": torch.tensor(PROMPTS[:1]), "max_new_tokens": 6}, []
    with assistant(SMALL).register_forward_hook(lambda *_: calls.append(1)):
        tokens = foredraft.generate(model, **options, assistant_model=assistant(SMALL), backend=backend, budget=4)
    counters = foredraft.counters(model)
    assert torch.equal(tokens, model.generate(**options)) and counters.backend == drafted_by
    assert calls if drafted_by == "generate" else counters.drafted and not calls


@pytest.mark.parametrize(
    ("family", "backend", "error", "message"),
    [
        (
            LARGE,
            StaticBackend,
            InputError,
            "2 key-value heads of size 32 from a layer without a window.* has 1 of size",
        ),
        ("qwen3_moe", StaticBackend, InputError, "from a layer with a window, and the model has no such layer"),
        (SMALL, TransformersBackend, UnsupportedModelError, "can't lend its KV cache"),
    ],
)
def test_a_target_that_it_does_not_fit_is_refused(family, backend, error, message):
    with pytest.raises(error, match=message):
        AssistantDrafter(assistant(SMALL)).bind(Target(backend(family_model(family))))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_centroids": 8}, "don't divide into 8 clusters"),
        ({"use_ordered_embeddings": False}, "the tensor masked_embedding"),
        ({"backbone_hidden_size": 5}, r"pre_projection\.weight has shape"),
        ({"tie_word_embeddings": False}, r"lacks lm_head\.weight"),
    ],
)
def test_a_config_that_does_not_fit_its_tensors_is_refused(tmp_path, changes, message):
    assistant(SMALL, True).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=f"Gemma 4 assistant head in .*{message}"):
        AssistantDrafter(tmp_path)


def test_the_targets_output_layer_does_not_stand_in_for_its_own(tmp_path):
    assistant(SMALL, True, family_model(SMALL).config.hidden_size).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": False}))
    with pytest.raises(InputError, match=r"lacks lm_head\.weight"):
        AssistantDrafter(tmp_path)
