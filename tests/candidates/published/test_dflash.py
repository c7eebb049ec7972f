"""A DFlash head computes what its paper's code does, and leaves the output alone."""

import pytest
import torch
import transformers

from foredraft import InputError, Target, UnsupportedModelError, check_drafter
from foredraft.candidates.head.finding import head_drafter
from foredraft.candidates.published import parts
from foredraft.candidates.published.block_account import BlockAccount
from foredraft.candidates.published.dflash import DFlashDrafter
from foredraft.candidates.registry import make_drafter
from foredraft.engine.budget import Allowance, FixedBudget
from foredraft.engine.loop import Loop
from foredraft.engine.prefix_cache import PrefixCache
from foredraft.engine.request import Request
from foredraft.engine.sampler import Sampling
from foredraft.engine.selector import IndependentSelector
from foredraft.kernels.native.backend import NativeBackend
from foredraft.kernels.static.backend import StaticBackend
from tests.candidates.published.dflash import CONFIG, LAYERS, SIZES, WINDOW, Watched, block_logits, random_weights
from tests.candidates.published.eagle3 import save, target
from tests.candidates.published.oracles import randomise, states_entering
from tests.candidates.published.test_eagle3 import BACKENDS, PROMPTS, plain, run
from tests.support import tiny_llama

SOME_BACKENDS = ["native", "static", "transformers"]


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path, CONFIG, random_weights())


def native():
    return NativeBackend.from_model(target())


def watched(folder, dtype="auto"):
    drafter = Watched(folder, [plain(PROMPTS[0])], dtype)
    run(native(), drafter, PROMPTS[:1], 7)
    return drafter


@pytest.mark.parametrize("name", SOME_BACKENDS)
def test_logits_are_right_through_chunked_prefill_batches_and_rejected_nodes(folder, name, monkeypatch):
    monkeypatch.setattr(parts, "_OUTPUT_ROWS", 100)
    backend, drafter = BACKENDS[name](target()), Watched(folder, [plain(prompt) for prompt in PROMPTS])
    backend.prefill_chunk = 5
    requests = run(backend, drafter)
    assert all(request.counters.drafted > request.counters.accepted == 7 for request in requests)
    drafter.check(lambda tokens: block_logits(tokens)[1:])


def test_the_native_backend_rounds_it_to_int8(folder):
    drafter = watched(folder, "int8")
    drafter.check(lambda tokens: block_logits(tokens)[1:], error=0.5)
    with pytest.raises(AssertionError):
        drafter.check(lambda tokens: block_logits(tokens)[1:])


def speculators(**settings):
    own = {"speculators_model_type": "dflash", "block_size": 6, "mask_token_id": 1}
    return own | {"transformer_layer_config": SIZES | WINDOW, "aux_hidden_state_layer_ids": LAYERS} | settings


@pytest.mark.parametrize(
    ("config", "sees"),
    [
        (CONFIG | WINDOW, lambda q, k, root: (k <= q) & (q - k < 4)),
        (CONFIG | WINDOW | {"is_causal": False}, lambda q, k, root: (q - k).abs() < 4),
        (speculators(), lambda q, k, root: (k <= q) & (k >= root - 4)),
        (speculators(sliding_window_non_causal=True), lambda q, k, root: k >= root - 4),
    ],
)
def test_each_layout_has_its_own_window(tmp_path, config, sees):
    watched(save(tmp_path, config, random_weights())).check(lambda tokens: block_logits(tokens, sees=sees)[1:])


def test_logits_are_right_with_default_layers_biases_scales_and_a_cap(tmp_path):
    own = {"mask_token_id": 1, "input_embedding_scale": 3, "output_multiplier": 0.5, "final_logit_softcapping": 4}
    weights = random_weights(2, bias=True)
    drafter = watched(save(tmp_path, CONFIG | {"dflash_config": own, "attention_bias": True}, weights))
    drafter.check(lambda tokens: 4 * (block_logits(tokens, weights, (2, 6), embedding_scale=3)[1:] / 8).tanh())


def test_logits_are_right_with_a_draft_vocabulary_and_a_guess_from_the_root(tmp_path):
    named = torch.arange(100) * 2
    own = {"lm_head.weight": target().lm_head.weight.data[named], "d2t": named - torch.arange(100)}
    config = speculators(draft_vocab_size=100, sample_from_anchor=True, transformer_layer_config=SIZES)
    drafter = watched(save(tmp_path, config, random_weights() | own))
    drafter.check(lambda tokens: block_logits(tokens)[:, named], named)
    assert drafter.blocks[0][1].isfinite().sum() == 6 * 100


def test_logits_are_those_of_transformers_own_head(tmp_path):
    if not hasattr(transformers, "MuseGlimmerAssistantModel"):
        pytest.skip("this release of transformers has no DFlash head")
    own = {"block_size": 6, "mask_token_id": 1, "target_layer_ids": [0, 2, 6], "sliding_window": 4}
    head = randomise(transformers.MuseGlimmerAssistantModel(transformers.MuseGlimmerAssistantConfig(**SIZES, **own)))
    head.save_pretrained(tmp_path)

    @torch.no_grad()
    def oracle(tokens):
        block = target().model.embed_tokens(torch.tensor([[tokens[-1], 1, 1, 1, 1, 1]]))
        (cache := transformers.cache_utils.DFlashCache()).set_previous_accepted_tokens(len(tokens) - 1)
        return target().lm_head(head(block, states_entering(LAYERS, tokens[:-1]), cache=cache)[0][0, 1:])

    watched(tmp_path).check(oracle)


def test_its_tree_has_the_likeliest_paths_through_the_block(tmp_path):
    weights = random_weights()
    weights["norm.weight"] *= 2
    folder = save(tmp_path, CONFIG, weights)
    backend, drafter, request = native(), DFlashDrafter(folder, "auto"), Request(PROMPTS[0], 20)
    drafter.bind(Target(backend))
    loop = Loop(backend, drafter, FixedBudget(12))
    loop.submit(request)
    loop.step()
    chances, wanted, level = block_logits(tuple(request.tokens), weights)[1:].softmax(-1).topk(8), {}, {(): 1.0}
    for probs, tokens in zip(chances.values.tolist(), chances.indices.tolist(), strict=True):
        level = {(*path, t): prob * p for path, prob in level.items() for t, p in zip(tokens, probs, strict=True)}
        wanted |= level
    tree, paths = loop.step().verified[0].proposed, {-1: ()}
    for node, (token, parent) in enumerate(zip(tree.tokens, tree.parents, strict=True)):
        paths[node] = (*paths[parent], token)
    assert [paths[node] for node in range(12)] == sorted(wanted, key=wanted.get, reverse=True)[:12]
    assert max(tree.depths()) > 2 and len(set(tree.parents)) < 12


def test_after_a_prefix_hit_it_attends_to_the_rest(folder):
    backend, prompt = native(), PROMPTS[0]
    prefixes, drafter = PrefixCache(backend, 1 << 20), Watched(folder, [plain(prompt)])
    run(backend, None, [(*prompt[:9], 0)], 1, prefixes=prefixes)
    assert run(backend, drafter, [prompt], prefixes=prefixes)[0].counters.prefix_hits == 9
    drafter.check(lambda tokens: block_logits(tokens, unseen=range(9))[1:])


def test_it_catches_up_after_a_rewind_a_preemption_and_steps_that_left_it_out(folder):
    class Late(FixedBudget):
        steps = 0

        def allow(self, requests, prefill_rows):
            self.steps += 1
            assert all(len(context.states) <= 32 for context in drafter._contexts.values())
            return super().allow(requests, prefill_rows) if self.steps > 36 else None

    class Regretful(IndependentSelector):
        def walk(self, verified):
            super().walk(verified)
            if budget.steps == 38:
                request.rewind(40)
                request.tokens.append(3)

    backend, budget, request = native(), Late(12), Request(PROMPTS[2], 44)
    drafter = Watched(folder, [plain(PROMPTS[2], 44)])
    drafter.bind(Target(backend))
    loop = Loop(backend, drafter, budget, selector=Regretful())
    preempted_at = 0
    for _ in loop.run([request]):
        if budget.steps == 40 and not preempted_at:
            loop.preempt(request)
            preempted_at = len(drafter.blocks)
    assert request.tokens[40] == 3 and len(drafter.blocks) > preempted_at == 4 and not drafter._contexts
    drafter.check(lambda tokens: block_logits(tokens)[1:])


@pytest.mark.parametrize("name", SOME_BACKENDS)
@pytest.mark.parametrize("sampling", [None, Sampling(temperature=3.0, top_p=0.95, repetition_penalty=1.1, seed=3)])
def test_tokens_are_those_of_plain_decoding(folder, name, sampling):
    backend = BACKENDS[name](target())
    for spec in (f"head:{folder}", f"auto[head={folder}]"):
        requests = run(backend, make_drafter(spec, Target(backend)), sampling=sampling, batch_size=2)
        assert [request.tokens for request in requests] == [plain(prompt, 12, sampling) for prompt in PROMPTS]
        assert all(request.counters.drafted > 20 for request in requests)


def test_it_draws_with_the_targets_noise_and_its_record_shows_it(folder):
    drafter, notes = DFlashDrafter(folder), []
    drafter.bind(Target(backend := native()))
    drafter.account.note, drafter.bind = notes.append, lambda target: None
    sampling = Sampling(temperature=1000.0, seed=0)  # the noise alone decides
    (request,) = run(backend, drafter, PROMPTS[:1], 25, sampling, FixedBudget(8))
    assert request.counters.steps == 4 and notes == [True] * 20
    run(backend, drafter, PROMPTS[:1], 5)
    assert notes[20:] == [False] * 3


def test_it_keeps_the_contract(folder):
    assert check_drafter(DFlashDrafter(folder), Target(native())).drafted > 0


@pytest.mark.parametrize(("step_seconds", "passes"), [(1e-7, 1), (1e3, 4)])
def test_it_runs_only_while_a_pass_is_expected_to_pay(folder, step_seconds, passes):
    class Priced(FixedBudget):
        def allow(self, requests, prefill_rows):
            return Allowance(8, requests, lambda nodes: step_seconds)

    drafter = Watched(folder, [plain(PROMPTS[0])])
    run(native(), drafter, PROMPTS[:1], budget=Priced(8))
    assert len(drafter.blocks) == passes  # the first is to time it


def test_a_network_that_guesses_wrongly_is_left_out_and_tried_again_later():
    account, allowance = BlockAccount(5), Allowance(8, 1, lambda nodes: 1 + nodes / 20)
    account.times[1].record(0.5)
    assert account.pays(1, allowance)
    for _ in range(400):
        account.note(False)
    tried = [account.pays(1, allowance) for _ in range(2000)]
    assert not any(tried[:100]) and tried[-1]


def test_running_out_of_memory_only_costs_guesses(folder):
    class Starved(DFlashDrafter):
        def bind(self, target):
            super().bind(target)
            layer, calls = self.network._layers[1], iter(range(9999))
            entries = layer.entries

            def sometimes(*arguments):
                if next(calls) % 5 == 0:
                    raise MemoryError
                return entries(*arguments)

            layer.entries = sometimes

    requests = run(native(), Starved(folder))
    assert [request.tokens for request in requests] == [plain(prompt) for prompt in PROMPTS]
    assert all(request.counters.drafted for request in requests)


def test_the_callers_autocast_is_not_the_heads(folder):
    drafter = Watched(folder, [plain(PROMPTS[0])])
    with torch.autocast("cpu"):
        run(StaticBackend(target()), drafter, PROMPTS[:1], 7)
    drafter.check(lambda tokens: block_logits(tokens)[1:])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, UnsupportedModelError, "architecture DFlash2DraftModel"),
        ({"speculators_model_type": "dspark"}, UnsupportedModelError, "speculators_model_type='dspark'"),
        ({"dflash_config": {"projector_type": "domino"}}, UnsupportedModelError, "projector_type='domino'"),
        ({"dflash_config": {}}, InputError, "mask_token_id must be a whole number from 0 to 258"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [2, 0, 6]}}, InputError, "rising layers"),
        ({"dflash_config": {"mask_token_id": 1}}, InputError, r"fc\.weight has shape \[48, 144\].* \[48, 96\]"),
        ({"block_size": 1}, InputError, "block_size must be"),
        ({"num_hidden_layers": 3}, InputError, r"lacks layers\.2\."),
        ({"num_hidden_layers": 1}, UnsupportedModelError, r"the tensor layers\.1\."),
    ],
)
def test_a_config_that_is_wrong_or_not_understood_is_refused(tmp_path, changes, error, message):
    with pytest.raises(error, match=f"DFlash head in .*{tmp_path.name}: .*{message}"):
        head_drafter(save(tmp_path, CONFIG | changes, random_weights()))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (CONFIG, "a model of 8 layers, not 2"),
        (speculators(speculators_config={"verifier": {"name_or_path": "a/b"}}), r"\(1, 3, 7\).* has 2 .*not for a/b"),
    ],
)
def test_a_target_that_it_does_not_fit_is_refused(tmp_path, config, message):
    with pytest.raises(InputError, match=message):
        head_drafter(save(tmp_path, config, random_weights())).bind(Target(StaticBackend(tiny_llama())))
