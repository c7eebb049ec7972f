"""Every built-in drafter leaves the output alone, and guesses what it should."""

import math
import random
from collections import Counter

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import foredraft
from foredraft import Allowance, CandidateGenerator, DrafterError, InputError, Target, Tree
from foredraft.candidates import auto, grower, passes
from foredraft.candidates.lookup import LookupDrafter
from foredraft.candidates.merged import MergedDrafter
from foredraft.candidates.model import ModelDrafter
from foredraft.candidates.registry import make_drafter
from foredraft.candidates.self_draft import SelfDrafter
from foredraft.candidates.suffix import SuffixDrafter
from foredraft.candidates.table import SuccessorTable
from foredraft.engine.budget import FixedBudget
from foredraft.engine.loop import Loop
from foredraft.engine.request import Request
from foredraft.engine.sampler import Sampler, Sampling
from foredraft.kernels.native.backend import NativeBackend
from foredraft.kernels.transformers.backend import TransformersBackend
from tests.support import GarbageDrafter, byte_tokenizer, tiny_llama

PROMPTS = ["abc abc abc abc", "The quick brown fox", "x"]
SETTINGS = {
    "greedy": {},
    "seeded": {"temperature": 0.7, "top_p": 0.95, "repetition_penalty": 1.1, "seed": 3},
}
# The share of tokens that must come from guesses. The tiny model's text is nearly random, so tables get few.
LEAST_ACCEPTED = {
    "suffix": 0,
    "recycle": 0.04,
    "self": 0.55,
    "self[dtype=int8,vocab=200,skip=1]": 0.02,
    "auto": 0.55,
    "lookup+model:{}+self": 0.6,
}


def answers(folder, draft, settings=None, batch_size=1, **loading):
    engine = foredraft.load(folder, draft=draft, prefix_cache=0, **loading)
    results = engine.generate(PROMPTS, max_new_tokens=60, end_tokens=[], batch_size=batch_size, **settings or {})
    assert engine.backend.pages_in_use == 0
    return [result.tokens for result in results], sum(result.counters.accepted for result in results) / (3 * 59)


def propose(drafter, tokens, nodes=4, **request):
    return drafter.propose([Request(tokens, 100, **request)], Allowance(nodes))[0]


@pytest.mark.parametrize("mode", SETTINGS)
@pytest.mark.parametrize("spec", LEAST_ACCEPTED)
def test_tokens_are_those_of_plain_decoding(tiny_folder, spec, mode, monkeypatch):
    monkeypatch.setattr(auto, "_SMALLEST_FOR_SELF", 0)
    expected, _ = answers(tiny_folder, "none", SETTINGS[mode])
    for budget, batch_size in [(None, 1), (4, 1), (24, 3)]:
        tokens, accepted = answers(tiny_folder, spec.format(tiny_folder), SETTINGS[mode], batch_size, budget=budget)
        assert tokens == expected
        assert budget is None or accepted > LEAST_ACCEPTED[spec]


@pytest.mark.parametrize(
    "spec", ["lookup+suffix+recycle", "lookup+model:twin[max_tokens=1]", "suffix+self[max_tokens=1]"]
)
def test_every_member_of_a_merge_gets_guesses_accepted(spec):
    backend = NativeBackend.from_model(tiny_llama())
    drafter = make_drafter(spec, Target(backend, load=lambda name: Target(backend)))
    requests = [Request([5, 6], 60)]
    list(Loop(backend).run(requests))
    requests = [Request([5, 6], 120, hints=[requests[0].tokens[:30]]) for _ in range(2)]
    steps = Loop(backend, drafter, FixedBudget(24), batch_size=1).run(requests)
    credited = {entry.tree.sources[node] for step in steps for entry in step.verified for node in entry.path}
    assert credited == {member.name for member in drafter.members}


@pytest.mark.parametrize("mode", SETTINGS)
@pytest.mark.parametrize("backend", [NativeBackend.from_model, TransformersBackend])
def test_a_twin_of_the_target_is_nearly_always_right_even_when_sampling(tiny_folder, backend, mode):
    twin = Target(backend(tiny_llama()))
    tokens, accepted = answers(tiny_folder, ModelDrafter(twin, min_confidence=0), SETTINGS[mode], budget=8)
    assert tokens == answers(tiny_folder, "none", SETTINGS[mode])[0]
    assert accepted > 0.68


@pytest.mark.parametrize(
    ("settings", "least_accepted"),
    [
        ({"vocab_size": 200}, 0.25),
        ({"vocab_size": 320}, 0.6),
        ({"max_position_embeddings": 24}, 0.06),
        ({"max_position_embeddings": 2}, 0),
    ],
)
@pytest.mark.parametrize("mode", SETTINGS)
def test_a_draft_model_may_have_another_vocabulary_size_or_a_shorter_context(
    tiny_folder, settings, least_accepted, mode
):
    """The draft model is the target, cut or padded, so it must go on guessing right."""
    twin = tiny_llama(**settings)
    for name, weight in tiny_llama().state_dict().items():
        rows = min(len(weight), len(own := twin.state_dict()[name]))
        own[:rows] = weight[:rows]
    model = Target(NativeBackend.from_model(twin))
    tokens, accepted = answers(tiny_folder, ModelDrafter(model), SETTINGS[mode], 2, budget=6)
    assert tokens == answers(tiny_folder, "none", SETTINGS[mode])[0]
    assert accepted > least_accepted
    assert model.backend.pages_in_use == 0


def test_a_draft_model_with_another_tokenizer_drafts_by_way_of_text(tmp_path):
    """The drafter is the target with its ids shuffled, so only a right translation gets accepted."""
    letters = list("abcdefghijklmnopqrstuvwxyz")
    order = random.Random(0).sample(range(26), 26)

    def save(model, words, folder):
        tokenizer = Tokenizer(models.BPE({word: place for place, word in enumerate(words)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.Fuse()
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
        model.save_pretrained(folder)

    model = tiny_llama(vocab_size=26)
    save(model, letters, tmp_path / "target")
    for layer in (model.lm_head, model.model.embed_tokens):
        layer.weight.data = layer.weight.data[order]
    save(model, [letters[place] for place in order], tmp_path / "drafter")
    expected, drafted = (
        foredraft.load(tmp_path / "target", draft=draft, budget=4).generate("hello", max_new_tokens=40, end_tokens=[])
        for draft in ("none", f"model:{tmp_path / 'drafter'}[dtype=int8]")
    )
    assert drafted.tokens == expected.tokens
    assert drafted.counters.acceptance_rate > 0.8


def test_lookup_copies_after_the_longest_match_and_of_those_the_latest():
    assert propose(LookupDrafter(), [1, 2, 3, 7, 7, 9, 3, 8, 1, 2, 3]).tokens[:3] == [7, 7, 9]
    assert propose(LookupDrafter(), [1, 2, 5, 1, 2, 6, 1, 2]).tokens == [6, 1, 2, 6]
    assert not propose(LookupDrafter(), [1, 2, 3])
    assert not propose(LookupDrafter(min_ngram=2), [1, 2, 3, 1])


def test_lookup_searches_hints_and_stops_at_their_end():
    assert propose(LookupDrafter(), [0, 4, 5], hints=[[4, 5, 6, 7]]).tokens == [6, 7]


def test_lookup_indexes_tokens_that_were_committed_while_it_was_not_asked():
    drafter, request = LookupDrafter(), Request([1, 2], 100)
    drafter.propose([request], Allowance(4))
    request.tokens += [5, 6, 7, 8, 5, 6]
    assert drafter.propose([request], Allowance(2))[0].tokens == [7, 8]


def test_suffix_branches_by_frequency():
    tree = propose(SuffixDrafter(), [1, 5, 20, 1, 5, 21, 1, 6, 22, 1, 5, 23, 1], nodes=8)
    assert [token for token, parent in zip(tree.tokens, tree.parents, strict=True) if parent == -1] == [5, 6]


@pytest.mark.parametrize("private", [False, True])
def test_suffix_learns_from_earlier_answers_unless_they_are_private(private):
    drafter, earlier = SuffixDrafter(), Request([1], 3, private=private)
    for token in (2, 3, 4):
        earlier.commit(token)
    drafter.release(earlier)
    assert propose(drafter, [9, 2]).tokens[:2] == ([] if private else [3, 4])


def test_suffix_drafts_from_a_corpus_and_refuses_one_too_large(tmp_path):
    (tmp_path / "corpus.txt").write_text("quick brown\n")
    target = Target(NativeBackend.from_model(tiny_llama()), tokenizer := byte_tokenizer())
    drafter = SuffixDrafter(tmp_path / "corpus.txt")
    drafter.bind(target)
    assert tokenizer.decode(propose(drafter, tokenizer("a quic")["input_ids"]).tokens) == "k br"
    with pytest.raises(InputError, match="max_entries=77"):
        SuffixDrafter(tmp_path / "corpus.txt", max_entries=16).bind(target)


def test_suffix_refuses_a_corpus_with_no_text(tmp_path):
    (tmp_path / "corpus.jsonl").write_text('{"content": "quick brown"}\n{"text": null}\n')
    with pytest.raises(InputError, match='has a "text"'):
        SuffixDrafter(tmp_path / "corpus.jsonl").bind(Target(NativeBackend.from_model(tiny_llama()), byte_tokenizer()))


@pytest.mark.parametrize(
    ("backend", "skip", "message"),
    [(NativeBackend.from_model, 2, "half the model's 2 layers, not 2"), (TransformersBackend, 1, "use the native one")],
)
def test_self_says_why_it_cannot_skip_layers(backend, skip, message):
    with pytest.raises(InputError, match=message):
        SelfDrafter(skip=skip).bind(Target(backend(tiny_llama())))


def test_a_full_table_drops_what_was_updated_longest_ago():
    table = SuccessorTable(16)
    for token in range(1, 1000):
        table.add((token,), (1, (1,), (1.0,)))
        table.add((0,), (1, (token,), (1.0,)))
    assert len(table.entries) <= 16 and (999,) in table.entries and table.entries[(0,)][0] == 999


def test_merging_learns_whom_to_trust(tiny_folder):
    engine = foredraft.load(tiny_folder, draft=MergedDrafter([GarbageDrafter(), SelfDrafter("int8")]), budget=2)
    loop, verified = engine.loop(), Counter()
    loop.register_pass_hook(lambda step: verified.update(by for entry in step.verified for by in entry.tree.sources))
    list(loop.run([Request([5, 6], 200)]))
    assert verified["self"] > 10 * verified["GarbageDrafter"]


def test_a_faulty_member_is_named(tiny_folder):
    class Faulty(CandidateGenerator):
        def draft(self, tokens, budget):
            return Tree.chain([10**6])

    with pytest.raises(DrafterError, match="Faulty returned a bad tree"):
        answers(tiny_folder, MergedDrafter([LookupDrafter(), Faulty()]), budget=4)


def test_a_member_that_fails_to_release_leaves_no_cache_of_another_open(tiny_folder):
    class Clumsy(LookupDrafter):
        def release(self, request):
            raise KeyError

    model = Target(NativeBackend.from_model(tiny_llama()))
    with pytest.raises(DrafterError, match="lookup failed in release"):
        answers(tiny_folder, MergedDrafter([Clumsy(), ModelDrafter(model), Clumsy()]), budget=4)
    assert model.backend.pages_in_use == 0


def test_a_costly_drafter_is_asked_only_when_the_cheap_ones_are_unsure():
    backend, costly = NativeBackend.from_model(tiny_llama()), SelfDrafter()
    drafter = MergedDrafter([SuffixDrafter(), costly])
    drafter.bind(Target(backend))
    drafter.continue_setup(math.inf)
    drafter.grower.passes[1].times[1].record(30.0)
    allowance = Allowance(16, cost=lambda nodes: 100.0 + 8 * nodes, min_prob=0.04)
    for tokens, asked in [(list(range(3, 43)) * 3, False), (list(range(3, 43)), True)]:
        tree = drafter.propose([Request(tokens, 100, cache=backend.open())], allowance)[0]
        assert tree and ("self" in tree.sources) == asked


@pytest.mark.parametrize(("second_row", "widest_pass"), [(0.01, 7), (0.45, 1)])
def test_the_copy_takes_doubtful_rows_only_where_they_are_cheap(second_row, widest_pass, monkeypatch):
    backend, drafter, rows = NativeBackend.from_model(tiny_llama(initializer_range=0.3)), SelfDrafter(), []
    drafter.bind(Target(backend))
    drafter.continue_setup(math.inf)
    forward = drafter.backend.forward
    monkeypatch.setattr(drafter.backend, "forward", lambda feeds: rows.append(feeds[0].outputs) or forward(feeds))
    monkeypatch.setattr(passes, "perf_counter", lambda: sum(1 + second_row * (count - 1) for count in rows))
    monkeypatch.setattr(grower, "perf_counter", passes.perf_counter)
    allowance = Allowance(16, cost=lambda nodes: 100 * (1 + second_row * nodes**0.3))
    for token in 2 * [*range(3, 23)]:
        drafter.propose([Request([token], 100, cache=backend.open())], allowance)
    assert max(rows[len(rows) // 2 :]) == widest_pass


def test_auto_keeps_to_its_memory_bound(monkeypatch):
    monkeypatch.setattr(auto, "_SMALLEST_FOR_SELF", 0)
    for bound, names in [(1, ["suffix", "recycle", "self"]), (0, ["suffix", "recycle"])]:
        drafter = auto.AutoDrafter(max_copy_mb=bound)
        drafter.bind(Target(NativeBackend.from_model(tiny_llama())))
        assert [member.name for member in drafter.members] == names


@pytest.mark.parametrize("dtype", ["auto", "int8"])
def test_auto_knows_the_size_of_its_copy_before_making_it(monkeypatch, dtype):
    monkeypatch.setattr(auto, "_SMALLEST_FOR_SELF", 0)
    backend = NativeBackend.from_model(tiny_llama(hidden_size=64, intermediate_size=96).bfloat16())
    backend = backend if dtype == "auto" else backend.low_bit_copy(dtype)
    drafter, megabytes = auto.AutoDrafter(), backend.low_bit_copy("int4").weight_bytes / 1e6
    for share, copied in [(0.8, False), (1.2, True)]:
        drafter.max_copy_mb = share * megabytes
        drafter.bind(Target(backend))
        assert (drafter.members[-1].name == "self") == copied


def test_an_independent_chain_carries_the_distributions_that_it_was_drawn_from():
    backend = NativeBackend.from_model(tiny_llama())
    drafter = ModelDrafter(Target(backend), independent=True)
    drafter.bind(Target(backend))
    tree = propose(drafter, [4, 5, 6], sampler=Sampler(Sampling(temperature=1.0)))
    with torch.no_grad():
        expected = tiny_llama()(torch.tensor([[4, 5, 6, *tree.tokens[:-1]]])).logits[0, 2:].softmax(-1)
    torch.testing.assert_close(tree.dists, expected, atol=1e-5, rtol=1e-3)


def test_a_drafter_can_move_to_a_model_with_a_smaller_vocabulary(tiny_folder, tmp_path):
    tiny_llama(vocab_size=600).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    drafter = auto.AutoDrafter()
    answers(tmp_path, drafter, budget=8)
    assert answers(tiny_folder, drafter, budget=8)[0] == answers(tiny_folder, "none")[0]


def test_a_prediction_may_hold_tokens_that_the_model_lacks(tiny_folder):
    engine = foredraft.load(tiny_folder, draft="lookup", budget=8)
    plain = engine.generate("Hi", max_new_tokens=40)
    engine.tokenizer.add_tokens(["<new>"])
    prediction = "<new>".join(map(chr, range(32, 127)))
    assert engine.generate("Hi", max_new_tokens=40, prediction=prediction).tokens == plain.tokens


def test_a_draft_model_that_runs_out_of_memory_only_stops_drafting(tiny_folder):
    backend, rng = NativeBackend.from_model(tiny_llama()), random.Random(0)
    forward = backend.forward

    def sometimes(feeds):
        if rng.random() < 0.3:
            raise MemoryError
        return forward(feeds)

    backend.forward = sometimes
    tokens, accepted = answers(tiny_folder, ModelDrafter(Target(backend)), batch_size=2, budget=6)
    assert tokens == answers(tiny_folder, "none")[0] and accepted > 0.3


def test_auto_learns_inside_a_merge_too(tiny_folder):
    assert answers(tiny_folder, "auto+lookup", budget=4) == answers(tiny_folder, "suffix+recycle+lookup", budget=4)


@pytest.mark.parametrize("spec", ["recycle", "suffix"])
@pytest.mark.parametrize("same_tokens", [True, False])
def test_a_drafter_that_is_bound_again_keeps_only_tokens_that_mean_the_same(spec, same_tokens):
    backend, renamed = NativeBackend.from_model(tiny_llama()), byte_tokenizer()
    renamed.add_tokens([] if same_tokens else ["<new>"])
    drafter = make_drafter(spec, Target(backend, byte_tokenizer()))
    list(Loop(backend, drafter).run([earlier := Request([5, 6], 20)]))
    make_drafter(drafter, Target(NativeBackend.from_model(tiny_llama(vocab_size=300)), renamed))
    assert bool(propose(drafter, earlier.tokens[2:3])) == same_tokens


@pytest.mark.parametrize("spec", ["recycle", "suffix"])
def test_without_a_tokenizer_another_model_is_known_by_its_name(spec):
    backend = NativeBackend.from_model(tiny_llama())
    drafter = make_drafter(spec, Target(backend, name="one"))
    list(Loop(backend, drafter).run([earlier := Request([5, 6], 20)]))
    for name, kept in [("one", True), ("other", False)]:
        assert bool(propose(make_drafter(drafter, Target(backend, name=name)), earlier.tokens[2:3])) == kept
