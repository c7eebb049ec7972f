import math

import pytest
import torch

from foredraft import CandidateGenerator, DrafterError, InputError, ModelError, Tree
from foredraft.engine.backend import Feed
from foredraft.engine.budget import FixedBudget
from foredraft.engine.prefix_cache import PrefixCache
from foredraft.engine.request import Request
from foredraft.engine.sampler import Sampler, Sampling
from foredraft.engine.selector import IndependentSelector
from tests.engine.toy import TOKEN_BYTES, VOCAB, ToyBackend, ToyDrafter, finish, plain, toy_loop
from tests.support import GarbageDrafter, OracleDrafter

PROMPT = [3, 1, 4, 1, 5]
LONG = [token % VOCAB for token in range(30)]


@pytest.mark.parametrize("drafting", ["tree", "chain", "none"])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=1, top_p=0.9, repetition_penalty=1.2, seed=1)])
@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_tokens_are_those_of_plain_decoding(drafting, sampling, batch_size):
    prompts = [PROMPT, LONG, [7]]
    expected = [plain(prompt, 25, sampling) for prompt in prompts]
    oracle = OracleDrafter([prompt + answer for prompt, answer in zip(prompts, expected, strict=True)])
    for drafter in (None, GarbageDrafter(), oracle):
        loop = toy_loop(drafter, backend=ToyBackend(drafting), batch_size=batch_size)
        requests = finish(loop, *prompts, count=25, sampler=Sampler(sampling))
        assert [request.new_tokens for request in requests] == expected
        assert not loop.backend.live
    assert (loop.counters.accepted > 20) == (drafting != "none")


def test_counters_of_a_perfect_drafter():
    (request,) = finish(loop := toy_loop(ToyDrafter(depth=4)), PROMPT, count=21)
    for counters in (request.counters, loop.counters):
        assert (counters.prefill_size, counters.num_generated_elements) == (5, 21)
        assert (counters.steps, counters.drafted, counters.accepted) == (4, 16, 16)
        assert (counters.tokens_per_step, counters.acceptance_rate) == (5, 1)
        assert counters.cache_size == 25 * TOKEN_BYTES


def test_a_batch_counts_each_pass_once():
    requests = finish(loop := toy_loop(), [1], [2], [3], count=6)
    assert [request.counters.steps for request in requests] == [5, 5, 5]
    assert (loop.counters.steps, loop.counters.tokens_per_step, loop.counters.num_sequences) == (5, 3, 3)


@pytest.mark.parametrize("count", range(8))
def test_a_draft_never_runs_past_the_length_asked_for(count):
    (request,) = finish(toy_loop(ToyDrafter()), PROMPT, count=count)
    assert (request.new_tokens, request.finish_reason) == (plain(PROMPT, count), "length")


@pytest.mark.parametrize("limit", [5, 6, 7, 12])
def test_the_context_limit_ends_with_length(limit):
    (request,) = finish(toy_loop(ToyDrafter(), backend=ToyBackend(context_limit=limit)), PROMPT)
    assert (request.new_tokens, request.finish_reason) == (plain(PROMPT, limit - 5), "length")


@pytest.mark.parametrize("end", sorted(set(plain(PROMPT, 8))))
def test_an_end_token_inside_a_draft_ends_there(end):
    (request,) = finish(toy_loop(ToyDrafter(depth=8)), PROMPT, end_tokens={end})
    assert (request.new_tokens, request.finish_reason) == (plain(PROMPT, 20, end_tokens={end}), "stop")


def test_processors_and_stop_rules_see_each_committed_token_once_and_in_order():
    processed, ruled = [], []
    sampler = Sampler(processors=[lambda tokens, scores: processed.append(list(tokens)) or scores])
    rules = [lambda request: len(request.tokens) == 17, lambda request: ruled.append(request.tokens[-1])]
    (request,) = finish(toy_loop(ToyDrafter(0.7)), PROMPT, sampler=sampler, stop_rules=rules)
    assert processed == [request.tokens[:end] for end in range(5, 17)]
    assert ruled == plain(PROMPT, 12)


def test_undraftable_tokens_are_never_nodes():
    backend = ToyBackend()
    backend.undraftable = frozenset(plain(PROMPT, 20)[2::5])
    assert finish(toy_loop(ToyDrafter(), backend=backend), PROMPT)[0].new_tokens == plain(PROMPT, 20)


def test_prompts_share_one_chunk_while_others_decode():
    loop = toy_loop()
    finish(loop, [1], LONG, LONG[::-1], count=9)
    assert loop.backend.rows[:4] == [8, 9, 9, 9]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([], "empty"), ([0] * 201, "201 tokens.*200"), ([1, 16], "token 1 .* 16"), ([-1], "-1"), ([1.0], "1.0")],
)
def test_a_bad_prompt_is_refused_and_frees_the_rest(prompt, message):
    with pytest.raises(InputError, match=message):
        finish(loop := toy_loop(), PROMPT, prompt)
    assert not loop.busy


def test_the_backend_may_refuse_a_prompt():
    class Picky(ToyBackend):
        def check_prompt(self, tokens):
            raise InputError("no mask token")

    with pytest.raises(InputError, match="no mask"):
        toy_loop(backend=Picky()).submit(Request(PROMPT, 1))


@pytest.mark.parametrize("held", [3, 5])
def test_a_request_may_bring_its_cache(held):
    loop = toy_loop()
    loop.backend.forward([Feed(cache := loop.backend.open(), PROMPT[:held])])
    (request,) = finish(loop, PROMPT, cache=cache)
    assert (request.new_tokens, request.counters.prefix_hits) == (plain(PROMPT, 20), min(held, 4))
    assert not loop.backend.live


def test_a_selector_may_rewind_and_pause():
    class Stutter(IndependentSelector):
        def walk(self, verified):
            super().walk(verified)
            request = verified[0].request
            if len(request.tokens) >= 15 and not rewound:
                rewound.append(request.rewind(7))
                request.paused = True

    rewound = []
    loop = toy_loop(ToyDrafter(), selector=Stutter())
    loop.submit(request := Request(PROMPT, 20))
    while not request.paused:
        loop.step()
    assert not loop.step().verified and (len(request.tokens), request.cache.length) == (7, 6)
    request.paused = False
    list(loop.run())
    assert request.new_tokens == plain(PROMPT, 20)


def test_hooks_may_cancel_and_remove_themselves():
    def hook(step):
        calls.append(step)
        loop.cancel(step.verified[0].request)
        handle.remove()

    calls, loop = [], toy_loop()
    handle = loop.register_pass_hook(hook)
    first, second = finish(loop, [1], [2])
    assert (len(calls), first.finish_reason, second.new_tokens) == (1, "cancelled", plain([2], 20))


def test_an_abandoned_run_frees_its_caches_and_noise():
    loop, request = toy_loop(), Request(PROMPT, 20, sampler=Sampler(Sampling(temperature=1)))
    steps = loop.run([request])
    next(steps)
    request.sampler.log_noise(9, VOCAB)
    steps.close()
    assert request.finish_reason == "cancelled" and not loop.backend.live and not request.sampler._noises


class TestFaultsOfTheTarget:
    @pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=1, top_k=3, top_p=0.5)])
    @pytest.mark.parametrize("row", [[1.0] * 15 + [math.nan], [-math.inf] * 16])
    def test_bad_logits_fail_only_their_request(self, sampling, row):
        class Sick(ToyBackend):
            def logits(self, tokens):
                return row if tokens[0] == 9 and len(tokens) == 3 else super().logits(tokens)

        loop = toy_loop(backend=Sick())
        loop.submit(bad := Request([9], 20, sampler=Sampler(sampling)))
        loop.submit(good := Request(PROMPT, 20))
        while loop.busy:
            loop.step()
        assert isinstance(bad.error, ModelError) and "position 3 hold NaN" in str(bad.error)
        assert good.new_tokens == plain(PROMPT, 20) and not loop.backend.live

    def test_nan_at_a_rejected_node_is_no_fault(self):
        truth = PROMPT + plain(PROMPT, 20)

        class Sick(ToyBackend):
            def logits(self, tokens):
                return super().logits(tokens) if tokens == truth[: len(tokens)] else [math.nan] * VOCAB

        assert finish(toy_loop(GarbageDrafter(), backend=Sick()), PROMPT)[0].tokens == truth

    def test_a_cache_that_cannot_open_fails_only_its_request(self):
        class Picky(ToyBackend):
            def open(self, source=None):
                if source:
                    raise InputError("bad source")
                return super().open()

        loop = toy_loop(backend=Picky())
        loop.submit(bad := Request(PROMPT, 2, source=[1]))
        loop.submit(good := Request(PROMPT, 1))
        assert loop.step().finished == [bad, good]
        assert (bad.finish_reason, good.finish_reason) == ("error", "length")

    @pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
    def test_the_prefix_cache_yields_its_memory(self, error):
        class Small(ToyBackend):
            def forward(self, feeds, *, hidden=False, layers=()):
                if sum(cache.length for cache in self.live) > 30:
                    raise error
                return super().forward(feeds)

        backend = Small()
        loop = toy_loop(backend=backend, prefixes=PrefixCache(backend, 10_000), batch_size=1)
        assert finish(loop, PROMPT, [7])[1].new_tokens == plain([7], 20)
        with pytest.raises(ModelError, match="out of memory"):
            finish(loop, LONG)
        assert not backend.live

    def test_an_interrupt_frees_everything(self):
        class Interrupted(ToyBackend):
            def keep(self, cache, path):
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            finish(loop := toy_loop(ToyDrafter(), backend=Interrupted()), PROMPT, LONG)
        assert not loop.backend.live


def broken(method, error=None):
    def fail(self, *_):
        raise error or ValueError("oops")

    return type("Broken", (ToyDrafter,), {method: fail})()


class TestFaultsOfTheDrafter:
    @pytest.mark.parametrize("method", ["propose", "observe", "release"])
    @pytest.mark.parametrize("error", [ValueError("oops"), ModelError("oops")])
    def test_a_run_ends_with_an_error_that_names_it(self, method, error):
        with pytest.raises(DrafterError, match=f"Broken failed in {method}: .*oops") as caught:
            finish(loop := toy_loop(broken(method, error)), PROMPT, LONG)
        assert caught.value.__cause__ is error and not loop.backend.live

    @pytest.mark.parametrize("method", ["propose", "observe", "release"])
    def test_the_loop_can_go_on_and_loses_nothing(self, method):
        loop, hooked, finished = toy_loop(broken(method)), [], []
        loop.register_pass_hook(lambda step: hooked.extend(token for e in step.verified for token in e.tokens))
        loop.submit(request := Request(PROMPT, 20))
        faults = 0
        while loop.busy:
            try:
                finished += loop.step().finished
            except DrafterError:
                faults += 1
        assert faults and finished == [request] and hooked == plain(PROMPT, 20)
        assert request.counters.steps == len(loop.backend.rows) - 1

    def test_a_request_that_finished_in_a_faulty_step_is_let_go_when_cancelled(self):
        loop = toy_loop(broken("observe"))
        loop.submit(request := Request(PROMPT, 1))
        with pytest.raises(DrafterError):
            loop.step()
        loop.cancel(request)
        assert not loop.busy and not loop.step().finished
        assert (request.finish_reason, loop.counters.num_sequences) == ("length", 1)

    def test_rows_left_in_the_targets_cache_are_dropped(self):
        class Borrower(ToyDrafter):
            def propose(self, requests, allowance):
                self.backend.forward([Feed(requests[0].cache, requests[0].tokens[-1:], [1], [-1])])
                raise ValueError

        loop = toy_loop(Borrower())
        loop.submit(request := Request(PROMPT, 20))
        loop.step()
        for _ in range(19):
            with pytest.raises(DrafterError):
                loop.step()
        assert request.new_tokens == plain(PROMPT, 20)

    @pytest.mark.parametrize(
        ("trees", "message"),
        [
            ([], "0 trees for 1 requests"),
            (None, "TypeError"),
            ([[1, 2]], "it is a list"),
            ([Tree.chain([VOCAB])], "node 0 holds 16"),
        ],
    )
    def test_a_bad_proposal_never_reaches_the_backend(self, trees, message):
        class Sloppy(CandidateGenerator):
            def propose(self, requests, allowance):
                return trees

        with pytest.raises(DrafterError, match=f"Sloppy.*{message}"):
            finish(loop := toy_loop(Sloppy()), PROMPT)
        assert loop.backend.rows == [5, 1]

    def test_one_that_defines_nothing_is_told_what_to_write(self):
        with pytest.raises(DrafterError, match="must define draft"):
            finish(toy_loop(CandidateGenerator()), PROMPT)

    def test_a_budget_of_nothing_never_asks_it(self):
        assert finish(toy_loop(broken("propose"), FixedBudget(0)), PROMPT)[0].new_tokens == plain(PROMPT, 20)


class TestTwinPrompts:
    def run(self, max_bytes, salts):
        backend = ToyBackend(prefill_chunk=64)
        requests = [Request(LONG, 5, cache_salt=salt) for salt in salts]
        list(toy_loop(backend=backend, prefixes=PrefixCache(backend, max_bytes)).run(requests))
        assert all(request.new_tokens == plain(LONG, 5) for request in requests)
        return backend.rows, [request.counters.prefix_hits for request in requests]

    @pytest.mark.parametrize("max_bytes", [1, 10_000])
    def test_they_share_one_prefill_and_then_start_together(self, max_bytes):
        rows, hits = self.run(max_bytes, "aaaa")
        assert (rows[:2], hits) == ([30, 4], [0, 29, 29, 29])

    def test_another_salt_neither_waits_nor_shares(self):
        rows, hits = self.run(10_000, "ab")
        assert (rows[0], hits) == (60, [0, 0])

    def test_a_cancelled_twin_holds_nobody_up(self):
        backend = ToyBackend()
        loop = toy_loop(backend=backend, prefixes=PrefixCache(backend, 10_000))
        loop.submit(first := Request(LONG, 5))
        loop.submit(second := Request(LONG, 5))
        loop.step()
        loop.cancel(first)
        list(loop.run())
        assert second.new_tokens == plain(LONG, 5)
