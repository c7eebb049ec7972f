from itertools import pairwise

import pytest

from foredraft import CandidateGenerator, Tree, load
from foredraft.candidates.conformance import check_drafter
from foredraft.candidates.lookup import LookupDrafter
from tests.support import GarbageDrafter


def test_a_good_drafter_passes_on_the_toy_and_on_a_model(tiny_folder):
    assert check_drafter("lookup").tokens_per_step > 4
    assert check_drafter(GarbageDrafter(), load(tiny_folder, draft="none").target).drafted > 0


@pytest.mark.parametrize("spec", ["suffix", "recycle", "auto"])
def test_the_built_in_drafters_pass(spec):
    assert check_drafter(spec).steps > 0


class BadTree(CandidateGenerator):
    def draft(self, tokens, budget):
        return Tree([1], [0], [0.5])


class NeedsTwoTokens(CandidateGenerator):
    def draft(self, tokens, budget):
        return Tree.chain([tokens[-3]])


class OneAtATime(LookupDrafter):
    def propose(self, requests, allowance):
        return super().propose(requests[:1], allowance)


class EditsTheRequest(LookupDrafter):
    def observe(self, verified):
        for entry in verified:
            entry.request.tokens[-1] = 0


class Hoards(LookupDrafter):
    def release(self, request):
        pass


class Gossips(CandidateGenerator):
    def __init__(self):
        self.next = {}

    def draft(self, tokens, budget):
        self.next.update(zip(pairwise(tokens), tokens[2:], strict=False))
        size = len(tokens)
        while tuple(tokens[-2:]) in self.next and len(tokens) < size + budget:
            tokens.append(self.next[tuple(tokens[-2:])])
        return Tree.chain(tokens[size:])


@pytest.mark.parametrize(
    ("drafter", "message"),
    [
        (BadTree, "BadTree fails on one request.*bad tree"),
        (NeedsTwoTokens, "a prompt of one token.*IndexError"),
        (OneAtATime, "1 trees for"),
        (EditsTheRequest, "the output changed"),
        (Hoards, "still holds a request"),
        (Gossips, "a private request"),
    ],
)
def test_each_kind_of_fault_is_named(drafter, message):
    with pytest.raises(AssertionError, match=message):
        check_drafter(drafter())
