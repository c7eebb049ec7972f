"""An EAGLE-3 head computes what its paper's code does, and leaves the output alone."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch

import foredraft
from foredraft import InputError, Target, check_drafter
from foredraft.candidates.lookup import LookupDrafter
from foredraft.candidates.merged import MergedDrafter
from foredraft.candidates.published.eagle3 import Eagle3Drafter
from foredraft.candidates.registry import make_drafter
from foredraft.engine.budget import Allowance, FixedBudget
from foredraft.engine.loop import Loop
from foredraft.engine.prefix_cache import PrefixCache
from foredraft.engine.request import Request
from foredraft.engine.sampler import Sampler, Sampling
from foredraft.engine.selector import IndependentSelector
from foredraft.kernels.native.backend import NativeBackend
from foredraft.kernels.static.backend import StaticBackend
from foredraft.kernels.transformers.backend import TransformersBackend
from tests.candidates.published.eagle3 import CONFIG, Oracle, random_weights, save, target
from tests.candidates.published.watching import OffersTheTruth

BACKENDS = {"native": NativeBackend.from_model, "static": StaticBackend, "transformers": TransformersBackend}
BACKENDS["graphs"] = lambda model: StaticBackend(model, "graph")
PROMPTS = [tuple(random.Random(size).choices(range(3, 259), k=size)) for size in (17, 1, 6)]


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path)


def run(backend, drafter=None, prompts=PROMPTS, count=12, sampling=None, budget=None, **options):
    if drafter:
        drafter.bind(Target(backend))
    requests = [Request(prompt, count, sampler=Sampler(sampling)) for prompt in prompts]
    list(Loop(backend, drafter, budget or FixedBudget(12), **options).run(requests))
    return requests


@cache
def plain(prompt, count=12, sampling=None):
    return run(NativeBackend.from_model(target()), None, [prompt], count, sampling)[0].tokens


class Watched(OffersTheTruth, Eagle3Drafter):
    """Notes every row of logits of its own trees, then offers trees with two right nodes instead."""

    def __init__(self, folder, texts, dtype="int8"):
        super().__init__(texts, folder, dtype)
        self.cost = replace(self.cost, max_tokens=4)
        self.rows = []

    def _forward(self, questions):
        logits = (output := super()._forward(questions)).logits_array
        asked = [(tuple(request.tokens), path) for request, paths in questions.items() for path in paths]
        self.rows += zip(asked, logits, strict=True)
        return output

    def check(self, oracle, unseen=(), error=1e-4, depth=3):
        assert max(len(path) for (_, path), _ in self.rows) == depth
        for (tokens, path), logits in self.rows:
            wanted = oracle.logits(tokens, path, unseen)
            named = wanted.isfinite()
            assert (logits[~named] == -torch.inf).all()
            assert (logits - wanted)[named].norm() < error * wanted[named].norm(), (len(tokens), path)


@pytest.mark.parametrize("name", BACKENDS)
def test_logits_are_right_through_chunked_prefill_batches_and_accepted_paths(folder, name):
    backend, drafter = BACKENDS[name](target()), Watched(folder, [plain(prompt) for prompt in PROMPTS])
    backend.prefill_chunk = 5
    requests = run(backend, drafter)
    assert all(request.counters.accepted == 7 for request in requests)
    drafter.check(Oracle(), error=0.06 if name == "native" else 1e-4)  # its matrices are int8


@pytest.mark.parametrize(("dtype", "error", "finer"), [("auto", 1e-4, None), ("int4", 0.6, 0.06)])
def test_the_native_backend_rounds_it_as_asked(folder, dtype, error, finer):
    drafter = Watched(folder, [plain(PROMPTS[0])], dtype)
    run(NativeBackend.from_model(target()), drafter, PROMPTS[:1])
    drafter.check(Oracle(), error=error)
    if finer:
        with pytest.raises(AssertionError):
            drafter.check(Oracle(), error=finer)


@pytest.mark.parametrize(("step_seconds", "drafts"), [(1e-7, False), (1e3, True)])
def test_it_runs_only_while_a_pass_is_expected_to_pay(folder, step_seconds, drafts):
    class Priced(FixedBudget):
        def allow(self, requests, prefill_rows):
            return Allowance(8, requests, lambda nodes: step_seconds)

    drafter = Watched(folder, [plain(PROMPTS[0])])
    run(StaticBackend(target()), drafter, PROMPTS[:1], budget=Priced(8))
    assert len(drafter.rows) > 4 if drafts else len(drafter.rows) == 1  # one pass, to time it


def _nested(config):
    outer = {"architectures": ["Eagle3DraftModel"], "draft_vocab_size": 100, "target_hidden_size": None}
    inner = {key: value for key, value in config.items() if key not in outer}
    return outer | {"transformer_layer_config": inner, "eagle_aux_hidden_state_layer_ids": [1, 3, 7]}


def _named(*ids):
    return {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": {"eagle_aux_hidden_state_layer_ids": ids}}


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 64.0, "original_max_position_embeddings": 32}
LAYOUTS = {
    "layers named by their outputs": (_named(1, 2, 6), {"layers": (2, 3, 7)}),
    "layers named by their inputs": (_named(2, 3, 6), {"layers": (2, 3, 6)}),
    "its own embedding": ({"head_dim": 12, "rope_theta": 50, "sliding_window": 4, "rope_scaling": None}, {}),
    "narrower than the target": ({"hidden_size": 24, "target_hidden_size": 48}, {}),
    "the target's tables": ({"draft_vocab_size": 259}, {}),
    "llama3 rope": ({"rope_theta": 200.0, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}}, {}),
    "linear rope": ({"rope_scaling": {"type": "linear", "factor": 3.0}}, {}),
    "yarn": ({"rope_parameters": YARN}, {}),
    "speculators": ({}, {"layers": (1, 3, 7), "norm_before_residual": True}),
    "speculators' defaults": (
        {"norm_before_fc": True, "norm_output": True, "layer_types": ["sliding_attention"], "sliding_window": 5},
        {"layers": (1, 3, 7), "norm_before_residual": True, "window": 5},
    ),
    "speculators' qwen3 layer": ({"model_type": "qwen3"}, {"layers": (1, 3, 7), "norm_before_residual": True}),
    "eagle 3.1": ({"fc_norm": True, "norm_output": True}, {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_are_right_in_each_layout(tmp_path, layout):
    changes, maths = LAYOUTS[layout]
    config = CONFIG | changes
    weights = random_weights(config, embedding=layout in ("its own embedding", "narrower than the target"))
    if layout == "the target's tables":
        del weights["lm_head.weight"], weights["d2t"], weights["t2d"]
    if layout.startswith("speculators"):
        save(tmp_path, _nested(config), {name.replace("midlayer", "layers.0"): w for name, w in weights.items()})
    else:
        save(tmp_path, config, weights)
    drafter = Watched(tmp_path, [plain(PROMPTS[0])])
    drafter.cost = replace(drafter.cost, min_confidence=0.01)
    run(StaticBackend(target()), drafter, PROMPTS[:1], 6)
    drafter.check(Oracle(config, weights, **maths), depth=3 if "lm_head.weight" in weights else 2)  # flatter logits


def test_after_a_prefix_hit_it_attends_to_the_rest(folder):
    backend, prompt = StaticBackend(target()), PROMPTS[0]
    prefixes, drafter = PrefixCache(backend, 1 << 20), Watched(folder, [plain(prompt)])
    run(backend, None, [(*prompt[:9], 0)], 1, prefixes=prefixes)
    assert run(backend, drafter, [prompt], prefixes=prefixes)[0].counters.prefix_hits == 9
    drafter.check(Oracle(), unseen=range(9))


def test_it_catches_up_on_steps_that_left_it_out(folder):
    class Late(FixedBudget):
        steps = 0

        def allow(self, requests, prefill_rows):
            self.steps += 1
            assert all(len(context.states) <= 32 for context in drafter._contexts.values())
            return super().allow(requests, prefill_rows) if self.steps > 36 else None

    drafter = Watched(folder, [plain(PROMPTS[2], 44)])
    run(StaticBackend(target()), drafter, PROMPTS[2:], 44, budget=Late(12))
    drafter.check(Oracle())


def test_a_rewind_costs_it_one_row(folder):
    class Regretful(IndependentSelector):
        done = False

        def walk(self, verified):
            super().walk(verified)
            request = verified[0].request
            if verified[0].length > 11 and not self.done:
                request.rewind(9)
                request.tokens.append(3)
                drafter.rows.clear()
                self.done = True

    drafter = Watched(folder, [plain(PROMPTS[2], 16)])
    run(StaticBackend(target()), drafter, PROMPTS[2:], 16, selector=Regretful())
    drafter.check(Oracle(), unseen=[8])  # it was paired with the token that was taken back
    assert not drafter._contexts


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("sampling", [None, Sampling(temperature=3.0, top_p=0.95, repetition_penalty=1.1, seed=3)])
def test_tokens_are_those_of_plain_decoding(folder, name, sampling):
    backend = BACKENDS[name](target())
    for drafter in (Eagle3Drafter(folder), MergedDrafter([LookupDrafter(), Eagle3Drafter(folder)])):
        requests = run(backend, drafter, sampling=sampling, batch_size=2)
        assert [request.tokens for request in requests] == [plain(prompt, 12, sampling) for prompt in PROMPTS]
        assert all(request.counters.drafted > 20 for request in requests)


def test_it_draws_with_the_targets_noise(tmp_path):
    config = CONFIG | {"draft_vocab_size": 259}
    drafter = Eagle3Drafter(save(tmp_path, config, random_weights(config)))
    sampling = Sampling(temperature=1000.0, seed=0)  # the noise alone decides
    (request,) = run(NativeBackend.from_model(target()), drafter, PROMPTS[:1], 28, sampling, FixedBudget(8))
    assert request.counters.steps <= 4


def test_it_keeps_the_contract(folder):
    assert check_drafter(Eagle3Drafter(folder), Target(NativeBackend.from_model(target()))).drafted > 0


@pytest.mark.parametrize("backend", ["native", "static", "transformers"])
def test_it_drafts_for_the_drop_in(folder, backend):
    ids = torch.tensor([PROMPTS[0][:6], PROMPTS[2]])
    kwargs = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 8}
    tokens = foredraft.generate(target(), ids, draft=Eagle3Drafter(folder), backend=backend, budget=6, **kwargs)
    assert torch.equal(tokens, target().generate(ids, **kwargs))
    assert foredraft.counters(target()).drafted > 20


def test_a_merge_asks_for_what_its_bound_members_want(folder, tmp_path_factory):
    one, other = Eagle3Drafter(folder), Eagle3Drafter(save(tmp_path_factory.mktemp("other"), CONFIG | _named(0, 1, 2)))
    for drafter in (one, other):
        drafter.bind(Target(StaticBackend(target())))
    reader = LookupDrafter()
    reader.wants_hidden = True
    merged = MergedDrafter([reader, one])  # as the server does, with no `bind`
    assert merged.wants_hidden and merged.wants_layers == (2, 4, 5)
    with pytest.raises(InputError, match=r"different layers.*\(1, 2, 3\) and \(2, 4, 5\)"):
        MergedDrafter([one, other])


def test_running_out_of_memory_only_costs_guesses(folder):
    class Starved(Eagle3Drafter):
        def bind(self, target):
            super().bind(target)
            score, rng = self.backend._logits, random.Random(1)

            def sometimes(rows):
                if rng.random() < 0.4:
                    raise MemoryError
                return score(rows)

            self.backend._logits = sometimes

    requests = run(NativeBackend.from_model(target()), Starved(folder))
    assert [request.tokens for request in requests] == [plain(prompt) for prompt in PROMPTS]
    assert all(request.counters.drafted for request in requests)


def test_a_prompt_that_runs_out_of_memory_costs_the_other_requests_nothing(folder):
    def starved(feeds):
        if not feeds[0].outputs:
            raise MemoryError
        return forward(feeds)

    backend, drafter = StaticBackend(target()), Watched(folder, [plain(PROMPTS[0])])
    drafter.bind(Target(backend))
    loop, forward = Loop(backend, drafter, FixedBudget(12)), drafter.backend.forward
    for step, _ in enumerate(loop.run([Request(PROMPTS[0], 12)])):
        if step == 0:
            drafter.backend.forward = starved
            loop.submit(Request(PROMPTS[2], 2))
    drafter.check(Oracle())


def test_the_callers_autocast_is_not_the_heads(folder):
    drafter = Watched(folder, [plain(PROMPTS[0])])
    with torch.autocast("cpu"):
        run(StaticBackend(target()), drafter, PROMPTS[:1], 6)
    drafter.check(Oracle())


@pytest.mark.parametrize("spec", ["head:{}", "auto[head={}]"])
def test_a_spec_finds_it(folder, spec):
    backend = NativeBackend.from_model(target())
    drafter = make_drafter(spec.format(folder), Target(backend))
    (request,) = run(backend, drafter, PROMPTS[:1])
    assert drafter.wants_layers and request.tokens == plain(PROMPTS[0]) and request.counters.drafted > 20
