"""Several drafters as one: `a+b` in a spec."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from foredraft.candidates.grower import Grower
from foredraft.engine.budget import Allowance
from foredraft.engine.drafter import CachedTokens, CandidateGenerator, blame, checked_proposal, fault
from foredraft.engine.errors import DrafterError, InputError
from foredraft.engine.guesser import Chances, Guesser, Path
from foredraft.engine.request import Request
from foredraft.engine.step import Verified
from foredraft.engine.target import Target
from foredraft.engine.tree import ROOT, Tree

_ANY_VOCABULARY = 1 << 31  # until `bind`; the loop checks the merged tree against the target's


class MergedDrafter(CandidateGenerator):
    """Grows one tree from all its members' guesses. They may be bound already."""

    def __init__(self, members: Sequence[CandidateGenerator]) -> None:
        self.set_members(members)

    @property
    def name(self) -> str:
        return "+".join(member.name for member in self.members)

    def set_members(self, members: Sequence[CandidateGenerator], vocab_size: int = _ANY_VOCABULARY) -> None:
        """Ask the loop for all that they need, and start a new record of them."""
        layers = {member.wants_layers for member in members} - {()}
        if len(layers) > 1:
            listed = " and ".join(map(str, sorted(layers)))
            raise InputError(f"drafters that read different layers of the target can't be merged: {listed}; use one")
        self.wants_hidden = any(member.wants_hidden for member in members)
        self.wants_layers = layers.pop() if layers else ()
        self.observed_layers = tuple(sorted({layer for member in members for layer in member.observed_layers}))
        self.members, self.grower = list(members), Grower()
        self._guessers = [each for one in members for each in one.as_guessers() or [_WholeTrees(one, vocab_size)]]

    def bind(self, target: Target) -> None:
        for member in self.members:
            with blame(member, "bind"):
                member.bind(target)
        self.set_members(self.members, target.backend.vocab_size)

    def as_guessers(self) -> Sequence[Guesser]:
        return self._guessers

    def continue_setup(self, seconds: float) -> None:
        for member in self.members:
            with blame(member, "continue_setup"):
                member.continue_setup(seconds)

    def propose(self, requests: Sequence[Request], allowance: Allowance) -> list[Tree]:
        trees = self.grower.propose(self._guessers, requests, allowance)
        for guesser in self._guessers:
            if isinstance(guesser, _WholeTrees) and any(guesser.always):
                if any(tree.always for tree in trees):
                    raise DrafterError(f"drafter {guesser.name} has nodes that are always computed, as another has")
                trees = [tree.with_always(always) for tree, always in zip(trees, guesser.always, strict=True)]
        return trees

    def observe(self, verified: Sequence[Verified]) -> None:
        self.grower.judge(verified)
        for member in self.members:
            try:
                member.observe(verified)
            except Exception as error:
                raise fault(member, "observe", error)  # noqa: B904, since `fault` sets the cause

    def observe_cached(self, added: Sequence[CachedTokens]) -> None:
        for member in self.members:
            with blame(member, "observe"):
                member.observe_cached(added)

    def release(self, request: Request) -> None:
        with ExitStack() as releases:  # one member's fault must not leave the others holding the request
            for member in self.members:
                releases.callback(_release, member, request)


def _release(member: CandidateGenerator, request: Request) -> None:
    with blame(member, "release"):
        member.release(request)


class _WholeTrees(Guesser):
    """Reads the trees of a drafter that has only `draft` or `propose`, node by node."""

    def __init__(self, drafter: CandidateGenerator, vocab_size: int) -> None:
        self._drafter, self._vocab_size = drafter, vocab_size
        self._children: dict[tuple[Request, Path], Chances] = {}
        self.always: list[Tree] = []
        """For each request of the step, the nodes that are computed whatever the budget. They aren't merged."""

    @property
    def name(self) -> str:
        return self._drafter.name

    def start(self, requests: Sequence[Request], allowance: Allowance) -> None:
        trees = checked_proposal(self._drafter, requests, allowance, self._vocab_size)
        self.always = []
        for request, whole in zip(requests, trees, strict=True):
            tree, always = whole.split()
            self.always.append(replace(always, sources=[self.name] * len(always)))
            paths: dict[int, Path] = {ROOT: ()}
            for node, (token, parent, prob) in enumerate(zip(tree.tokens, tree.parents, tree.probs, strict=True)):
                paths[node] = (*paths[parent], token)
                above = 1.0 if parent == ROOT else tree.probs[parent]
                chance = min(prob / above, 1.0) if above else 0.0
                self._children.setdefault((request, paths[parent]), {}).setdefault(token, chance)

    def guess(self, request: Request, path: Path) -> Chances:
        return self._children.get((request, path), {})

    def finish(self) -> None:
        self._children = {}
