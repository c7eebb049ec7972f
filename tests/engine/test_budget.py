"""The budget in the real loop, on a simulated clock: a plain step takes one second."""

import random
from statistics import median

import pytest

from foredraft import Allowance, InputError, Tree
from foredraft.engine.budget import FixedBudget, MeasuredBudget, make_budget
from foredraft.engine.calibration import Calibration
from foredraft.engine.cost import CostCurve
from foredraft.engine.request import Request
from tests.engine.toy import ToyBackend, ToyDrafter, toy_logits, toy_loop
from tests.support import GarbageDrafter


def flat(rows):
    return 1 + 0.01 * (rows - 1)


def linear(rows):
    return 1 + 0.3 * (rows - 1)


def steep(rows):
    return float(rows)


def staircase(rows):
    """Tiles of four rows."""
    return 1 + 0.9 * ((rows - 1) // 4)


def experts(rows):
    """Each row chooses 8 of 32 experts, so the first few rows add much to what a pass reads, and later ones little."""
    return 0.3 + 0.7 * (1 - 0.75 ** (rows**0.8)) / 0.25 + 0.02 * (rows - 1)


class Machine(ToyBackend):
    """A pass takes `cost(rows)` times `load(pass number)` seconds."""

    def __init__(self, cost, load):
        super().__init__(context_limit=10_000)
        self.cost, self.load, self.now, self.work = cost, load, 0.0, 0.0

    def logits(self, tokens):
        return toy_logits((len(tokens) % 251, tokens[-1]))

    def forward(self, feeds, *, hidden=False, layers=()):
        output = super().forward(feeds)
        self.work += self.cost(self.rows[-1])
        self.now += self.cost(self.rows[-1]) * self.load(len(self.rows))
        return output


@pytest.fixture
def simulate(monkeypatch):
    def run(drafter, cost, *, draft_time=lambda call: 0.0, load=lambda _: 1, tokens=600, requests=1, experts=1.0):
        """The machine after the run, with its `speedup` over plain decoding at an even load."""
        machine, propose, calls = Machine(cost, load), drafter.propose, []

        def timed(*arguments):
            calls.append(draft_time(len(calls)))
            machine.now += calls[-1]
            machine.work += calls[-1]
            return propose(*arguments)

        drafter.propose = timed
        monkeypatch.setattr("foredraft.engine.loop.perf_counter", lambda: machine.now)
        loop = toy_loop(drafter, MeasuredBudget(experts), backend=machine, batch_size=requests)
        list(loop.run(Request([1], min(tokens, 600)) for _ in range(requests * max(tokens // 600, 1))))
        machine.speedup, machine.calls = tokens * cost(requests) / machine.work, len(calls)
        return machine

    return run


def noisy(seed):
    rng = random.Random(seed)
    return lambda _: (1 + 0.15 * rng.random()) * (4 if rng.random() < 0.03 else 1)


class TestNeverSlower:
    @pytest.mark.parametrize("cost", [flat, linear, steep, staircase, experts])
    @pytest.mark.parametrize("requests", [1, 4])
    def test_confident_nonsense_wastes_under_3_percent(self, simulate, cost, requests):
        drafter = ToyDrafter(accuracy=0, depth=8, confidence=0.95)
        assert simulate(drafter, cost, requests=requests, load=noisy(0)).speedup > 0.97

    @pytest.mark.parametrize("cost", [flat, linear, steep, staircase, experts])
    def test_random_trees_waste_under_3_percent(self, simulate, cost):
        assert simulate(GarbageDrafter(), cost, load=noisy(1)).speedup > 0.97

    def test_a_short_run_on_experts_does_not_pay_to_learn_that_rows_are_costly(self, simulate):
        def speedup(share):
            drafter = ToyDrafter(accuracy=0.3, depth=8, confidence=0.5)
            return simulate(drafter, experts, load=noisy(0), tokens=100, experts=share).speedup

        assert speedup(0.25) > 0.97 > speedup(1.0)

    @pytest.mark.parametrize(("seconds", "tokens"), [(0.05, 600), (0.5, 600), (4, 600), (30, 3000)])
    def test_a_slow_drafter_wastes_under_3_percent(self, simulate, seconds, tokens):
        machine = simulate(ToyDrafter(accuracy=0), flat, draft_time=lambda _: seconds, tokens=tokens)
        assert machine.speedup > 0.97

    def test_so_does_one_that_is_right_but_too_slow(self, simulate):
        assert simulate(ToyDrafter(), flat, draft_time=lambda _: 7, tokens=1200).speedup > 0.97

    def test_good_guesses_are_not_verified_where_rows_cost_too_much(self, simulate):
        assert simulate(ToyDrafter(0.6), steep).speedup > 0.97

    def test_a_full_batch_does_not_waste_what_lone_requests_saved(self, monkeypatch):
        class Slow(ToyDrafter):
            def draft(self, tokens, budget):
                machine.now += 0.1
                return super().draft(tokens, budget)

        machine, alone, together = Machine(lambda rows: max(1, rows / 4), lambda _: 1), [], []
        monkeypatch.setattr("foredraft.engine.loop.perf_counter", lambda: machine.now)
        loop = toy_loop(Slow(0.7, 4), MeasuredBudget(), backend=machine, batch_size=8)
        for _ in range(8):
            for requests, seconds in ((1, alone), (8, together)):
                started = machine.now
                list(loop.run(Request([1], 50) for _ in range(requests)))
                seconds.append(machine.now - started)
        assert sum(alone[4:]) < 0.6 * 4 * 50 and sum(together[4:]) < 1.02 * 4 * 50 * machine.cost(8)


class TestAsFastAsItCanBe:
    @pytest.mark.parametrize("cost", [flat, linear, staircase, experts])
    @pytest.mark.parametrize("accuracy", [0.5, 0.9])
    @pytest.mark.parametrize("claim", [0.3, 0.95])
    def test_it_nears_the_best_fixed_count_whatever_the_drafter_claims(self, simulate, cost, accuracy, claim):
        best = max(sum(accuracy**depth for depth in range(nodes + 1)) / cost(nodes + 1) for nodes in range(13))
        machine = simulate(ToyDrafter(accuracy, 12, claim), cost, load=noisy(2), tokens=1200)
        assert machine.speedup > 0.88 * best

    def test_with_experts_it_verifies_few_doubtful_nodes_and_many_sure_ones(self, simulate):
        doubtful, sure = (simulate(ToyDrafter(chance, 12, chance), experts).rows[20:] for chance in (0.4, 0.97))
        assert median(doubtful) <= 2 and median(sure) >= 10

    def test_a_staircase_is_found(self, simulate):
        rows = simulate(ToyDrafter(0.7, 12), staircase, load=noisy(3)).rows[50:]
        assert rows.count(4) > 0.8 * len(rows)

    def test_a_slow_first_pass_misleads_it_only_briefly(self, simulate):
        rows = simulate(ToyDrafter(0.7, 12), staircase, load=lambda step: 10 if step <= 2 else 1).rows[50:]
        assert rows.count(4) > 0.8 * len(rows)

    def test_it_follows_a_machine_that_slows_down(self, simulate):
        rows = simulate(ToyDrafter(0.7, 12), staircase, load=lambda step: 1 if step < 60 else 3).rows[90:]
        assert rows.count(4) > 0.8 * len(rows)

    def test_drafts_shrink_as_the_batch_grows(self, simulate):
        def cost(rows):
            return max(1, rows / 8)

        nodes = []
        for requests in (1, 8):
            rows = simulate(ToyDrafter(0.7, 8), cost, requests=requests, tokens=200).rows
            nodes.append(sorted(rows)[len(rows) // 2] / requests - 1)
        assert nodes[0] >= 5 and nodes[1] < 0.5

    def test_one_long_pause_is_forgiven(self, simulate):
        assert simulate(ToyDrafter(), flat, draft_time=lambda call: 500 * (call in (0, 50))).calls > 100

    def test_a_drafter_that_gets_good_is_taken_back(self, simulate):
        class Late(ToyDrafter):
            def draft(self, tokens, budget):
                self.accuracy = float(self.backend.now > 300)
                return super().draft(tokens, budget)

        assert len(simulate(Late(), linear, draft_time=lambda _: 0.1, tokens=1800).rows) < 1000


def test_the_best_count_weighs_tokens_against_time():
    allowance = Allowance(8, 1, lambda nodes: 1 + 0.25 * nodes)
    assert allowance.best_count([0.9, 0.5, 0.2], 0) == (2, pytest.approx(2.4 / 1.5))
    assert allowance.best_count([0.2], 0) == (0, 1)


def test_a_fixed_budget_keeps_the_likeliest_connected_nodes():
    tree = Tree([1, 2, 3, 4], [-1, -1, 0, 1], [0.2, 0.6, 0.9, 0.5])
    for nodes, min_prob, tokens in [(2, 0, [2, 4]), (3, 0, [1, 2, 4]), (8, 0.55, [2])]:
        budget = FixedBudget(nodes, min_prob)
        assert budget.prune([tree], budget.allow(1, 0), 0)[0].tokens == tokens


@pytest.mark.parametrize("nodes", [-1, 1025, 2.5, True, "4"])
def test_a_bad_budget_is_refused(nodes):
    with pytest.raises(InputError, match="budget must be"):
        make_budget(nodes, ToyBackend())


def test_no_clock_is_read_where_rounding_depends_on_the_tree():
    backend = ToyBackend()
    assert isinstance(make_budget(None, backend), MeasuredBudget)
    backend.repeatable = False
    assert isinstance(make_budget(None, backend), FixedBudget)


def test_the_cost_curve_learns_a_staircase_through_noise():
    curve, rng, load = CostCurve(1), random.Random(0), noisy(0)
    curve.record(0, 1)
    for _ in range(600):
        nodes = rng.randrange(12)
        curve.record(nodes, staircase(1 + nodes) * load(0))
    assert [curve(nodes) / curve(0) for nodes in range(12)] == pytest.approx(
        [staircase(1 + nodes) for nodes in range(12)], rel=0.15
    )


def test_calibration_corrects_each_drafter_by_its_own_record():
    calibration, rng = Calibration(), random.Random(0)
    tree = Tree([1, 2], [-1, -1], [0.5, 0.5], ["modest", "boastful"])
    for _ in range(500):
        calibration.record(tree, [1 if rng.random() < 0.9 else 2])
    assert calibration.probs(tree) == pytest.approx([0.9, 0.1], abs=0.05)
