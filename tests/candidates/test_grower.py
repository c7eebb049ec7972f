"""A plug-in that says what comes after a node is grown, merged and asked as the built-in ones are."""

from itertools import accumulate

import pytest

from foredraft import Allowance, Cost, DrafterError, InputError, NodeDrafter, check_drafter
from foredraft.candidates import grower, passes
from foredraft.candidates.forced import WithForced
from foredraft.candidates.lookup import LookupDrafter
from foredraft.candidates.merged import MergedDrafter
from foredraft.engine.request import Request
from foredraft.engine.sampler import Sampler

PER = ["nothing", "node", "pass"]


class Table(NodeDrafter):
    def __init__(self, successors, per="nothing"):
        self.successors, self.cost, self.asked, self.passes, self.open = successors, Cost(per), [], [], 0

    def start(self, requests, allowance):
        self.open += 1

    def guess(self, request, path):
        self.asked.append(path)
        return self.successors.get((*request.tokens, *path)[-1], {})

    def guess_many(self, questions):
        self.passes.append([path for paths in questions.values() for path in paths])
        return super().guess_many(questions)

    def finish(self):
        self.open -= 1


def propose(drafter, allowance=None, **request):
    return drafter.propose([Request([1], 100, **request)], allowance or Allowance(4))[0]


@pytest.mark.parametrize("per", PER)
def test_the_likeliest_nodes_come_first_whatever_they_cost(per):
    tree = propose(Table({1: {2: 0.6, 3: 0.35}, 2: {4: 0.9}, 3: {5: 0.5}}, per))
    assert (tree.tokens, tree.parents) == ([2, 4, 3, 5], [-1, 0, -1, 2])
    assert tree.probs == pytest.approx([0.6, 0.54, 0.35, 0.175])


@pytest.mark.parametrize("per", PER)
def test_it_keeps_the_contract_though_it_never_calls_super(per):
    class Careless(Table):
        def observe(self, verified): ...

        def release(self, request): ...

    assert check_drafter(Careless({token: {5: 0.9} for token in range(256)}, per)).drafted


@pytest.mark.parametrize("per", PER)
def test_members_go_on_from_each_others_guesses(per):
    odd, even = Table({1: {2: 0.9}, 3: {4: 0.9}}), Table({2: {3: 0.9}}, per)
    if per == "pass":
        even.successors |= odd.successors  # a model's silence would overrule the table
    assert propose(MergedDrafter([odd, even])).tokens == [2, 3, 4]


def test_a_tables_guesses_share_a_models_pass():
    chain = {token: {token + 1: 0.9} for token in range(9)}
    alone, joined = Table(chain, "pass"), Table(chain, "pass")
    assert propose(alone, Allowance(6)).tokens == propose(MergedDrafter([Table(chain), joined]), Allowance(6)).tokens
    assert [len(paths) for paths in alone.passes] == [1] * 6 and [len(paths) for paths in joined.passes] == [3, 3]


@pytest.mark.parametrize("free_rows", [1, 2, 3, 5])
def test_a_timed_pass_takes_as_many_rows_as_have_been_cheap(free_rows, monkeypatch):
    """The table's runs have every length up to seven, so passes of every width are on offer."""
    gaps = set(accumulate(20 * [*range(1, 9)]))
    table = Table({token: {token + 1: 0.7} for token in range(500) if token not in gaps})
    model = Table({token: {token + 1: 0.99} for token in range(500)}, "pass")
    model.cost, drafter = Cost("pass", extra_row=0.1), MergedDrafter([table, model])
    for module in (grower, passes):
        monkeypatch.setattr(
            module, "perf_counter", lambda: sum(1 + max(len(paths) - free_rows, 0) for paths in model.passes)
        )
    for token in range(72):
        drafter.propose([Request([token], 100)], Allowance(16, cost=lambda nodes: 1e9))
    assert max(len(paths) for paths in model.passes[-60:]) == free_rows


def test_a_network_is_not_asked_where_its_guess_would_not_be_verified():
    network = Table({1: {2: 0.7, 3: 0.2}}, "node")
    tree = propose(network, Allowance(8, cost=lambda nodes: 1e9, min_prob=0.1))
    assert tree.tokens == [2, 3] and network.asked == [(), (2,)]


@pytest.mark.parametrize(("cost", "asked"), [(lambda nodes: 1e9, [(2,)]), (None, [(), (2,)])])
def test_a_timed_network_is_not_asked_where_a_table_is_sure(cost, asked):
    table, network = Table({1: {2: 0.9}, 2: {3: 0.4}}), Table({2: {4: 0.9}}, "node")
    assert propose(MergedDrafter([table, network]), Allowance(2, cost=cost)).tokens == [2, 4]
    assert network.asked == asked


@pytest.mark.parametrize("per", PER)
def test_a_member_that_raises_is_named_and_all_are_finished(per):
    class Broken(Table):
        def guess(self, request, path):
            raise KeyError(7)

    members = [Table({}), Broken({}, per)]
    with pytest.raises(DrafterError, match=r"Broken failed in guess.*KeyError"):
        propose(MergedDrafter(members))
    assert [member.open for member in members] == [0, 0]


def test_an_unknown_cost_is_refused():
    with pytest.raises(InputError, match="'nothing', 'node' or 'pass'"):
        Cost("token")


def test_forced_tokens_are_drafted_and_the_drafter_goes_on_from_them():
    class Grammar:
        def forced(self, tokens):
            return [7, 8]

    drafter = WithForced(Table({8: {9: 0.8}}))
    tree = propose(drafter, sampler=Sampler(processors=[lambda tokens, scores: scores, Grammar()]))
    assert (tree.tokens, tree.sources) == ([7, 8, 9], ["grammar", "grammar", "Table"])


def test_with_nothing_forced_the_drafters_own_tree_is_kept():
    hints = [[1, 2, 3]]
    assert propose(WithForced(LookupDrafter()), hints=hints) == propose(LookupDrafter(), hints=hints)
