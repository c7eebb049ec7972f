"""One request's tree in the making, in which several drafters' guesses meet node by node."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from foredraft.candidates.guesses import Chances, Guess, Guesser, Path, grow
from foredraft.engine.budget import Allowance
from foredraft.engine.calibration import Calibration
from foredraft.engine.request import Request
from foredraft.engine.tree import Tree

_FAINT = 0.01
_OVERRULED = 0.1  # what is left of a cheap guess that a model didn't name
_COSTLY_SHARE = 0.65  # a costly guesser's say, against that of the cheap ones

# The confidence in a token, the drafter to credit, and its kind: who named it, and whether a model spoke.
_Claim = tuple[float, str, Hashable]


@dataclass(frozen=True, slots=True)
class Costly:
    """A guesser that is worth asking only at nodes whose chance is `floor` or more."""

    guesser: Guesser
    floor: float

    def __call__(self, path: Path) -> Chances:
        return self.guesser(path)


class Draft:
    """Cheap drafters are asked about a node when the tree reaches it, and costly ones if it is likely enough.
    A model `tell`s its view later.

    Each combination of drafters that agree on a token has its own record, so what their agreement
    is worth is learnt rather than assumed.
    """

    def __init__(self, request: Request, guessers: Sequence[tuple[str, Guesser]], calibration: Calibration) -> None:
        self.request = request
        self._cheap = [(name, guesser) for name, guesser in guessers if not isinstance(guesser, Costly)]
        self._costly = [(name, guesser) for name, guesser in guessers if isinstance(guesser, Costly)]
        self._calibration = calibration
        self._heard: set[tuple[str, Path]] = set()  # what costly guessers needn't be asked, or not again
        self._claims: dict[Path, dict[int, _Claim]] = {}
        self._guesses: dict[Path, list[Guess]] = {}
        self._grown: tuple[Tree, list[Path]] | None = None

    def grow(self, allowance: Allowance) -> tuple[Tree, list[Path]]:
        """The best tree by what is known now, and its nodes' paths."""
        if self._grown is None:
            self._grown = grow(self.guesses, allowance)
        return self._grown

    def guesses(self, path: Path, prob: float = -1.0) -> list[Guess]:
        """What may follow a path that has this chance. Without one, no costly guesser is asked."""
        for name, costly in self._costly:
            if prob >= costly.floor and (name, path) not in self._heard:
                self._consult(path, name, costly(path))
        guesses = self._guesses.get(path)
        if guesses is None:
            chance = self._calibration.chance
            guesses = [(chance(kind, claim), token, by) for token, (claim, by, kind) in self._claimed(path).items()]
            if (total := sum(guess[0] for guess in guesses)) > 1:
                guesses = [(each / total, token, by) for each, token, by in guesses]
            self._guesses[path] = guesses
        return guesses

    def tell(self, path: Path, name: str, chances: Chances) -> None:
        """A model's view of what follows `path`. It overrules the cheap guesses there."""
        old = self._claimed(path)
        claims: dict[int, _Claim] = {
            token: (claim * _OVERRULED, by, (kind, name, False))
            for token, (claim, by, kind) in old.items()
            if claim * _OVERRULED > _FAINT
        }
        for token, chance in chances.items():
            cheap, _, kind = old.get(token, (0.0, "", ""))
            if (claim := max(chance, cheap * _OVERRULED)) > _FAINT:
                claims[token] = claim, name, (kind, name, True)
        self._claims[path] = claims
        self._guesses.pop(path, None)
        self._heard.update((costly, path) for costly, _ in self._costly)
        self._grown = None

    def judge(self, tokens: Sequence[int]) -> None:
        """Note which claims the committed `tokens` bore out."""
        for depth, truth in enumerate(tokens):
            for token, (claim, _, kind) in self._claims.get(tuple(tokens[:depth]), {}).items():
                self._calibration.note(kind, claim, token == truth)

    def _consult(self, path: Path, name: str, chances: Chances) -> None:
        """Blend a costly guesser's view with the claims so far."""
        old, claims = self._claimed(path), dict[int, _Claim]()
        share = _COSTLY_SHARE if old else 1.0
        for token in old | chances:
            cheap, by, kind = old.get(token, (0.0, name, ""))
            chance = chances.get(token, 0.0)
            if (claim := share * chance + (1 - share) * cheap) > _FAINT:
                claims[token] = claim, by if cheap > chance else name, (kind, name, chance > 0)
        self._claims[path] = claims
        self._guesses.pop(path, None)
        self._heard.add((name, path))

    def _claimed(self, path: Path) -> dict[int, _Claim]:
        claims = self._claims.get(path)
        if claims is None:
            claims = self._claims[path] = {}
            for name, guesser in self._cheap:
                for token, chance in guesser(path).items():
                    if chance <= _FAINT:
                        continue
                    if (old := claims.get(token)) is None:
                        claims[token] = chance, name, name
                    else:
                        claims[token] = max(old[0], chance), old[1] if old[0] >= chance else name, (old[2], name)
        return claims
