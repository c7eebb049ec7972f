"""One request's tree while it is being drafted, grown best-first (EAGLE-2, arXiv 2406.16858)."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter

from foredraft.engine.budget import Allowance
from foredraft.engine.calibration import Calibration
from foredraft.engine.cost import CallTime
from foredraft.engine.drafter import fault
from foredraft.engine.guesser import Chances, Guesser, Path
from foredraft.engine.request import Request
from foredraft.engine.tree import ROOT, Tree
from foredraft.engine.tuning import FAINT, FIRST_NODES_FLOOR, NETWORK_SHARE, OVERRULED, SURE_TABLE

Guess = tuple[float, int, str]
"""A chance, its token, and the name of the guesser to credit."""

Claims = dict[int, tuple[float, str, Hashable]]
"""For each token guessed at a node: the stated confidence, the guesser to credit, and the kind of claim.

The kind says which guessers named the token. Each kind is calibrated apart, so the worth of their agreement is learnt.
"""


def grow(guesses: Callable[[Path, float], Sequence[Guess]], allowance: Allowance) -> tuple[Tree, list[Path]]:
    """The likeliest nodes that are worth offering, best first, and the path of each.

    `guesses` is given a path, and the chance that the target accepts all of it.
    """
    tokens: list[int] = []
    parents: list[int] = []
    probs: list[float] = []
    sources: list[str] = []
    paths: list[Path] = []
    frontier: list[tuple[float, int, int, str]] = []  # a heap of (-prob, parent, token, source)
    path: Path = ()
    node, prob, floor = ROOT, 1.0, min(allowance.min_prob, FIRST_NODES_FLOOR if allowance.requests == 1 else 1)
    while len(tokens) < allowance.nodes:
        if allowance.chains:
            frontier.clear()
        for chance, token, source in guesses(path, prob):
            if prob * chance >= floor:
                heapq.heappush(frontier, (-prob * min(chance, 1.0), node, token, source))
        if len(tokens) >= 2:
            floor = allowance.min_prob
        if not frontier or -frontier[0][0] < floor:
            break
        negated, parent, token, source = heapq.heappop(frontier)
        node, prob, path = len(tokens), -negated, (token,) if parent == ROOT else (*paths[parent], token)
        tokens.append(token)
        parents.append(parent)
        probs.append(prob)
        sources.append(source)
        paths.append(path)
    return Tree(tokens, parents, probs, sources), paths


class Draft:
    """What the guessers have said of each node, merged and calibrated.

    `tables` cost nothing, and are asked when the tree first reaches a node. Each of the `networks` comes with its
    timing, and the least chance of a node at which it is asked. A model's answers arrive later, through `overrule`.
    """

    def __init__(
        self,
        request: Request,
        allowance: Allowance,
        calibration: Calibration,
        tables: Sequence[tuple[str, Guesser]],
        networks: Sequence[tuple[Guesser, CallTime, float]],
    ) -> None:
        self.request, self.claims = request, dict[Path, Claims]()
        self._allowance, self._calibration, self._tables, self._networks = allowance, calibration, tables, networks
        self._answered: set[tuple[CallTime, Path]] = set()  # where a network, known by its timing, isn't asked again
        self._guesses: dict[Path, list[Guess]] = {}
        self._grown: tuple[Tree, list[Path]] | None = None

    def grow(self) -> tuple[Tree, list[Path]]:
        """The best tree by what is known now, and its nodes' paths."""
        if self._grown is None:
            self._grown = grow(self.guesses, self._allowance)
        return self._grown

    def guesses(self, path: Path, prob: float = -1.0) -> list[Guess]:
        """What may follow a path that has the chance `prob`. If that isn't given, no network is asked."""
        for network, time, floor in self._networks:
            if prob >= floor and (time, path) not in self._answered and not self._is_settled(path):
                self._ask_network(network, time, path)
        guesses = self._guesses.get(path)
        if guesses is None:
            chance = self._calibration.chance
            guesses = [(chance(kind, claim), token, by) for token, (claim, by, kind) in self._claims_at(path).items()]
            if (total := sum(guess[0] for guess in guesses)) > 1:
                guesses = [(each / total, token, by) for each, token, by in guesses]
            self._guesses[path] = guesses
        return guesses

    def overrule(self, path: Path, name: str, chances: Chances) -> None:
        """Take a model's answer for `path`. Earlier guesses there keep only a little of their confidence."""
        old = self._claims_at(path)
        claims: Claims = {
            token: (claim * OVERRULED, by, (kind, name, False))
            for token, (claim, by, kind) in old.items()
            if claim * OVERRULED > FAINT
        }
        for token, chance in chances.items():
            earlier, _, kind = old.get(token, (0.0, "", ""))
            if (claim := max(chance, earlier * OVERRULED)) > FAINT:
                claims[token] = claim, name, (kind, name, True)
        self.claims[path], self._grown = claims, None
        self._guesses.pop(path, None)
        for _, time, _ in self._networks:
            self._answered.add((time, path))

    def _is_settled(self, path: Path) -> bool:
        """Whether calls are paid for in time, and the tables are too sure here for one to be worth it."""
        timed = self._allowance.cost is not None
        return timed and any(claim >= SURE_TABLE for claim, _, _ in self._claims_at(path).values())

    def _ask_network(self, network: Guesser, time: CallTime, path: Path) -> None:
        """Average a network's answer with the claims so far."""
        self._answered.add((time, path))
        started = perf_counter()
        try:
            chances = network.guess(self.request, path)
        except Exception as error:
            raise fault(network, "guess", error)  # noqa: B904, since `fault` sets the cause
        if not chances:
            return
        time.record(perf_counter() - started)
        name, old, claims = network.name, self._claims_at(path), Claims()
        share = NETWORK_SHARE if old else 1.0
        for token in old | chances:
            earlier, by, kind = old.get(token, (0.0, name, ""))
            chance = chances.get(token, 0.0)
            if (claim := share * chance + (1 - share) * earlier) > FAINT:
                claims[token] = claim, by if earlier > chance else name, (kind, name, chance > 0)
        self.claims[path] = claims
        self._guesses.pop(path, None)

    def _claims_at(self, path: Path) -> Claims:
        """The first call for a path asks the tables. Of those that name the same token, the surest counts."""
        claims = self.claims.get(path)
        if claims is None:
            claims = self.claims[path] = {}
            for name, table in self._tables:
                try:
                    chances = table.guess(self.request, path).items()
                except Exception as error:
                    raise fault(table, "guess", error)  # noqa: B904
                for token, chance in chances:
                    if chance <= FAINT:
                        continue
                    if (old := claims.get(token)) is None:
                        claims[token] = chance, name, name
                    else:
                        claims[token] = max(old[0], chance), old[1] if old[0] >= chance else name, (old[2], name)
        return claims
