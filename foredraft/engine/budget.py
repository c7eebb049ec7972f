"""How many nodes a step verifies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from numbers import Integral

from foredraft.engine import tuning
from foredraft.engine.backend import Backend
from foredraft.engine.calibration import Calibration
from foredraft.engine.cost import CostCurve
from foredraft.engine.errors import require
from foredraft.engine.step import Step
from foredraft.engine.tree import NO_TREE, ROOT, Tree

MAX_NODES = 1024
"""The largest fixed budget."""


@dataclass(frozen=True, slots=True)
class Allowance:
    """What a drafter is told of a step before it drafts."""

    nodes: int
    """The most nodes that will be verified for one request."""
    requests: int = 1
    cost: Callable[[int], float] | None = None
    """Seconds of the verify pass by its nodes, over all requests. None under a fixed budget."""
    chains: bool = False
    """Whether the target verifies chains only."""
    min_prob: float = 0.001
    """Beyond a lone request's first two, a node less likely than this is not worth proposing."""
    min_ask: float = 0.0
    """Without a `cost`, a node less likely than this is not worth a call of a draft network."""

    @property
    def wide(self) -> bool:
        """Whether a large fixed budget asks for a wide tree, in which even long shots have a place."""
        return self.cost is None and self.nodes > tuning.WIDE_TREE

    def best_count(
        self, probs: Sequence[float], draft_time: float, floor: float = tuning.HOPELESS
    ) -> tuple[int, float]:
        """How many of the nodes with these `probs`, best first, give the most tokens a second,
        and that speed."""
        assert self.cost is not None
        tokens, seconds = float(self.requests), self.cost(0)
        best = 0, tokens / (draft_time + seconds)
        for count, prob in enumerate(probs, 1):
            if prob < floor:
                break
            tokens, seconds = tokens + prob, max(seconds, self.cost(count))
            if (speed := tokens / (draft_time + seconds)) > best[1]:
                best = count, speed
        return best


class Budget(ABC):
    @abstractmethod
    def allow(self, requests: int, prefill_rows: int) -> Allowance | None:
        """What to offer the drafter in this step; None to leave it out."""

    @abstractmethod
    def prune(self, trees: Sequence[Tree], allowance: Allowance, draft_time: float) -> list[Tree]:
        """The part of each tree to verify."""

    def record(self, step: Step) -> None:  # noqa: B027
        """Learn from a finished step."""


class FixedBudget(Budget):
    """Each request's likeliest `nodes`. It reads no clock, so its figures repeat."""

    def __init__(self, nodes: int, min_prob: float = 0.0) -> None:
        check_budget(nodes)
        self.nodes, self.min_prob = int(nodes), min_prob

    def allow(self, requests: int, prefill_rows: int) -> Allowance | None:
        return Allowance(self.nodes, requests) if self.nodes else None

    def prune(self, trees: Sequence[Tree], allowance: Allowance, draft_time: float) -> list[Tree]:
        return [self._likeliest(tree) for tree in trees]

    def _likeliest(self, tree: Tree) -> Tree:
        probs: list[float] = []
        for parent, prob in zip(tree.parents, tree.probs, strict=True):
            probs.append(prob if parent == ROOT else min(prob, probs[parent]))
        nodes = [node for node, prob in enumerate(probs) if prob >= self.min_prob]
        return tree.select(sorted(nodes, key=lambda node: -probs[node])[: self.nodes])


class _Account:
    """What a drafter may still waste, in tokens' worth of time."""

    credit = tuning.MOST_CREDIT / 4
    _may_excuse = True

    def charge(self, steps: float, requests: int) -> None:
        """Pay for a call that took this many plain steps. One slow call is charged less, as it may be a warm-up or a
        pause of the process. Another is only excused once the account has been full again."""
        self._may_excuse |= self.credit >= tuning.MOST_CREDIT
        if steps > tuning.SLOW_CALL and self._may_excuse:
            self._may_excuse, steps = False, tuning.SLOW_CALL
        self.credit -= requests * steps

    def end_step(self, earned: float, requests: int) -> None:
        credit = self.credit + earned + requests * tuning.TOLERANCE
        self.credit = min(max(credit, -requests * tuning.MOST_DEBT), tuning.MOST_CREDIT)


class MeasuredBudget(Budget):
    """Verifies the count of nodes that maximises expected tokens over measured time.

    The drafter has an account: it earns the time that its nodes save, pays for the time that it takes,
    and is given a small share of every step. In debt it is left out. So one that doesn't pay wastes a
    bounded share of the run, and is still probed now and then.
    """

    def __init__(self, expert_share: float = 1.0) -> None:
        self._expert_share = expert_share
        self._curves: dict[int, CostCurve] = {}  # by the number of requests
        self._calibration = Calibration()
        self._accounts: dict[int, _Account] = defaultdict(_Account)
        self._margin: float | None = None  # what an accepted node earns in this step; None if nobody drafted
        self._choices = 0

    def allow(self, requests: int, prefill_rows: int) -> Allowance | None:
        curve = self._curves.get(requests)
        # A pass with a prompt in it has no idle arithmetic to spend on guesses.
        if curve is None or not curve.measured or prefill_rows or self._account(requests).credit < 0:
            return None
        price = (curve(8) / curve(0) - 1) / 8 * requests  # of a typical node, in tokens
        return Allowance(tuning.OFFERED_NODES, requests, curve, min_prob=min(max(price / 2, tuning.HOPELESS), 0.5))

    def prune(self, trees: Sequence[Tree], allowance: Allowance, draft_time: float) -> list[Tree]:
        self._margin = 0.0
        if not any(trees):
            return list(trees)
        curve = self._curves[allowance.requests]
        calibrated = [self._calibration.probs(tree) for tree in trees]
        ranked = _ranked(calibrated)
        probs = [-prob for prob, _, _ in ranked[: curve.reach + len(trees) - 1] if -prob >= tuning.HOPELESS]
        count, _ = allowance.best_count(probs, draft_time)
        if count:
            self._margin = _gain(curve, probs[:count], len(trees)) / sum(probs[:count])
        return _selected(trees, calibrated, ranked[: self._probe(count, probs, curve, len(trees))])

    def _probe(self, count: int, probs: Sequence[float], curve: CostCurve, requests: int) -> int:
        """Now and then try another count, if the account can pay for it, so that no cost goes stale.

        Kernels work in tiles of rows, so half and twice the rows are likely to fill whole tiles too.
        """
        self._choices += 1
        turn, wait = divmod(self._choices, tuning.PROBE_EVERY)
        if wait:
            return count
        rows = requests + count
        others = (0, count + 1, (rows + 1) // 2 - requests, count - 1, count + 1, 2 * rows - requests, count - 1)
        other = min(max(others[turn % len(others)], 0), len(probs))
        loss = max(_gain(curve, probs[:count], requests) - _gain(curve, probs[:other], requests), 0)
        account = self._account(requests)
        if account.credit - loss < tuning.MOST_CREDIT / 4:
            return count
        account.credit -= loss
        return other

    def record(self, step: Step) -> None:
        margin, self._margin = self._margin, None
        for entry in step.verified:
            if entry.proposed:
                self._calibration.record(entry.proposed, entry.tokens)
        if step.prefill_rows or not step.verified:
            return
        requests = len(step.verified)
        if requests not in self._curves:
            self._curves[requests] = CostCurve(requests, self._expert_share)
        curve = self._curves[requests]
        curve.record(sum(len(entry.tree) for entry in step.verified), step.verify_time)
        account, accepted = self._account(requests), sum(len(entry.path) for entry in step.verified)
        if margin is not None:
            account.charge(step.draft_time / curve(0), requests)
        account.end_step((margin or 0.0) * accepted, requests)

    def _account(self, requests: int) -> _Account:
        """Batches of 1, 2 to 3, 4 to 7 and so on have an account each. With only one, a full batch would waste what
        lone requests had saved, and leave its debts to them."""
        return self._accounts[requests.bit_length()]


class FrozenBudget(Budget):
    """Verifies the count of nodes that maximises expected tokens over a cost that is known beforehand.

    It is for a GPU, where dozens of rows cost little more than one. It reads no clock, so the same calls verify the
    same trees, and give the same text even where a row's logits depend on the other rows.
    """

    def __init__(self, step_cost: Callable[[int, int], float]) -> None:
        """`step_cost` takes a step's requests and its nodes."""
        self._cost, self._calibration = cache(step_cost), Calibration()

    def allow(self, requests: int, prefill_rows: int) -> Allowance | None:
        if prefill_rows:
            return None
        nodes = tuning.DEVICE_NODES * requests
        price = (self._cost(requests, nodes) / self._cost(requests, 0) - 1) / tuning.DEVICE_NODES  # in tokens
        min_prob = min(price, 0.5)
        return Allowance(tuning.DEVICE_NODES, requests, min_prob=min_prob, min_ask=max(min_prob, tuning.DEVICE_ASK))

    def prune(self, trees: Sequence[Tree], allowance: Allowance, draft_time: float) -> list[Tree]:
        calibrated = [self._calibration.probs(tree) for tree in trees]
        ranked, priced = _ranked(calibrated), replace(allowance, cost=partial(self._cost, allowance.requests))
        count, _ = priced.best_count([-prob for prob, _, _ in ranked], 0.0, floor=0.0)
        return _selected(trees, calibrated, ranked[:count])

    def record(self, step: Step) -> None:
        for entry in step.verified:
            if entry.proposed:
                self._calibration.record(entry.proposed, entry.tokens)


def _ranked(chances: Sequence[Sequence[float]]) -> list[tuple[float, int, int]]:
    """(-chance, node, tree) for the nodes of all the trees, the likeliest first."""
    return sorted((-prob, node, owner) for owner, probs in enumerate(chances) for node, prob in enumerate(probs))


def _selected(
    trees: Sequence[Tree], chances: Sequence[list[float]], ranked: list[tuple[float, int, int]]
) -> list[Tree]:
    """The part of each tree that is in `ranked`, with its corrected chances."""
    kept: list[list[int]] = [[] for _ in trees]
    for _, node, owner in ranked:
        kept[owner].append(node)
    return [
        replace(tree, probs=probs).select(nodes) if nodes else NO_TREE
        for tree, probs, nodes in zip(trees, chances, kept, strict=True)
    ]


def _gain(curve: CostCurve, probs: Sequence[float], requests: int) -> float:
    """The tokens that nodes with these `probs` are expected to give, less those that their time would."""
    return sum(probs) - requests * (curve(len(probs)) / curve(0) - 1)


def check_budget(nodes: int) -> None:
    require("budget", nodes, Integral, lambda n: 0 <= n <= MAX_NODES, f"a whole number from 0 to {MAX_NODES}")


def make_budget(nodes: int | None, backend: Backend) -> Budget:
    """The budget that `budget=` asks for."""
    if nodes is not None:
        return FixedBudget(nodes)
    if backend.step_cost:
        return FrozenBudget(backend.step_cost)
    return MeasuredBudget(backend.expert_share) if backend.repeatable else FixedBudget(8, min_prob=0.35)
