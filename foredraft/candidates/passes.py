"""Decides a draft model's passes: which nodes each one takes, and when another would not pay.

A pass also takes the nodes that tables guess below the likeliest one. Where the model agrees with those, one pass
goes several tokens deep (staged speculative decoding, arXiv 2308.04623).
"""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter

from foredraft.candidates.draft import Draft
from foredraft.candidates.pass_record import PassRecord
from foredraft.engine import tuning
from foredraft.engine.budget import Allowance
from foredraft.engine.cost import CostCurve
from foredraft.engine.guesser import Cost, Guesser, Path

Picks = dict[Path, float]
"""One request's nodes in a pass, each after its parent, and the chance that each is accepted."""


class Passes(PassRecord):
    """One model's record of speed and accuracy, and the passes that follow from it."""

    def __init__(self) -> None:
        super().__init__()
        self._asked: dict[int, dict[Path, int | None]] = {}  # by id(request): its first choice at each path of the step
        self._curve = CostCurve(1)  # seconds of a lone request's pass, by its rows after the first

    def run(self, model: Guesser, drafts: Sequence[Draft], allowance: Allowance, started: float) -> None:
        """Improve the drafts, one pass at a time. The step's drafting began at `started`, by `perf_counter`."""
        self._asked, name = {id(draft.request): {} for draft in drafts}, model.name
        floors = self._floors(model.cost, allowance)
        for _ in range(model.cost.max_tokens):
            begun = perf_counter()
            picks = {draft: picked for draft in drafts if (picked := self._pick(model, draft, allowance, floors))}
            if not picks or not self._pays(drafts, picks, allowance, begun - started):
                return
            answers = model.guess_many({draft.request: list(paths) for draft, paths in picks.items()})
            asked = [(draft, path) for draft, paths in picks.items() for path in paths]
            for (draft, path), chances in zip(asked, answers, strict=True):
                draft.overrule(path, name, chances)
                self._asked[id(draft.request)][path] = max(chances, key=chances.__getitem__, default=None)
            seconds = perf_counter() - begun
            self.times[len(picks)].record(seconds)
            if len(picks) == 1 and asked[0][1]:  # not a pass with the root, in which a model may also be catching up
                self._curve.record(len(asked) - 1, seconds)

    def judge(self, request_id: int, tokens: Path) -> None:
        """Note how often the model's first choice was the token that the step committed."""
        if choices := self._asked.pop(request_id, None):
            for depth, truth in enumerate(tokens):
                if (choice := choices.get(tokens[:depth])) is not None:
                    self.note(choice == truth)

    def _floors(self, cost: Cost, allowance: Allowance) -> list[float]:
        """For each row that a request may have in a pass, the least chance of its node.

        A further row saves a whole pass if its node is accepted, so that chance must exceed the share that it adds.
        """
        first, curve = cost.min_confidence, self._curve
        if allowance.wide:
            return [first * tuning.WIDE_TREE / allowance.nodes] * (allowance.nodes // 3)
        if allowance.requests > 1:
            return [first] * tuning.PASS_ROWS
        if allowance.cost is None or not curve.measured:
            return [first, *[first * cost.extra_row] * (tuning.PASS_ROWS - 1)]
        shares = [(curve(row + 1) - curve(row)) / curve(0) for row in range(curve.reach)]
        return [first, *(max(first * cost.extra_row, min(share, tuning.SURE_ROW)) for share in shares)]

    def _pick(self, model: Guesser, draft: Draft, allowance: Allowance, floors: Sequence[float]) -> Picks:
        """The likeliest nodes that the model hasn't been asked about."""
        tree, paths = draft.grow()
        request, asked = draft.request, self._asked[id(draft.request)]
        depth = min(model.cost.max_tokens, allowance.nodes, request.remaining - 1)
        picks: Picks = {}
        for path, prob in zip([(), *paths], [1.0, *tree.probs], strict=True):
            if len(picks) == len(floors) or prob < floors[len(picks)]:
                break
            has_parent = not path or path[:-1] in asked or path[:-1] in picks
            if has_parent and path not in asked and len(path) < depth and model.can_guess(request, path, picks):
                picks[path] = prob
        return picks

    def _pays(self, drafts: Sequence[Draft], picks: dict[Draft, Picks], allowance: Allowance, spent: float) -> bool:
        """Whether one more pass is expected to raise the step's tokens a second. Without a cost, the budget says."""
        if allowance.cost is None:
            return sum(sum(picked.values()) for picked in picks.values()) >= allowance.min_ask * allowance.requests
        seconds = self.pass_seconds(len(picks), allowance.cost(0))
        now = [prob for draft in drafts for prob in draft.grow()[0].probs]
        then = [prob for draft in drafts for prob in self._expected_probs(draft, picks.get(draft, {}), allowance)]
        speed = allowance.best_count(sorted(now, reverse=True), spent)[1]
        if allowance.best_count(sorted(then, reverse=True), spent + seconds)[1] > speed:
            return True
        if () in next(iter(picks.values())):  # it would have been the step's first pass
            self.left_out(len(picks), allowance.cost(0))
        return False

    def _expected_probs(self, draft: Draft, picks: Picks, allowance: Allowance) -> list[float]:
        """The probs that the tree can be expected to have once the model has answered for `picks`.

        The branch below the first pick is replaced with one chain, which follows the best guesses so far.
        """
        tree, paths = draft.grow()
        if not picks:
            return list(tree.probs)
        path, prob = next(iter(picks.items()))
        probs = [p for p, other in zip(tree.probs, paths, strict=True) if other == path or other[: len(path)] != path]
        accuracy = self.accuracy
        agreed = 1.0  # the chance that the model has chosen as the tables did, down to here
        for depth in range(allowance.nodes):
            before, token, _ = max(draft.guesses(path), default=(0.0, 0, ""))
            after = max(before, accuracy) if path in picks else before
            if depth == 0:
                probs.append(prob * (1 - after) * tuning.RUNNER_UP)
            prob *= agreed * after + (1 - agreed) * tuning.TYPICAL_GUESS * (before > 0)
            if prob < allowance.min_prob:
                break
            probs.append(prob)
            agreed *= before / after if after else 0
            path = (*path, token)
        return probs
