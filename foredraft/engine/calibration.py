"""Corrects a drafter's stated probabilities by its record."""

from __future__ import annotations

from collections.abc import Sequence

from foredraft.engine.tree import ROOT, Tree

_BINS = 8
_MEMORY = 0.985  # a record fades over about a hundred guesses
_PRIOR = 1.5  # a drafter is believed until it has claimed about this many hits


class Calibration:
    """Hits over claimed hits, by drafter and by the confidence claimed.

    A committed token judges every guess at its position, pruned or not, so a drafter's record
    grows even while none of its nodes is worth verifying.
    """

    def __init__(self) -> None:
        self._records: dict[tuple[str, int, bool], tuple[float, float]] = {}  # (hits, claimed)

    def probs(self, tree: Tree) -> list[float]:
        """Each node's corrected chance of being accepted, never above its parent's."""
        probs: list[float] = []
        for node, parent in enumerate(tree.parents):
            claim, key = _claim(tree, node)
            hits, claimed = self._records.get(key, (_PRIOR, _PRIOR))
            chance = min(claim * hits / claimed, 0.995)
            probs.append(chance if parent == ROOT else chance * probs[parent])
        return probs

    def record(self, tree: Tree, tokens: Sequence[int]) -> None:
        """Judge `tree` by the `tokens` that really followed its root."""
        path = tree.follow(tokens)
        truth = dict(zip([ROOT, *path], tokens, strict=False))
        for node, parent in enumerate(tree.parents):
            if parent in truth:
                claim, key = _claim(tree, node)
                hits, claimed = self._records.get(key, (_PRIOR, _PRIOR))
                hit = tree.tokens[node] == truth[parent]
                self._records[key] = (hits * _MEMORY + hit, claimed * _MEMORY + claim + 1e-9)


def _claim(tree: Tree, node: int) -> tuple[float, tuple[str, int, bool]]:
    """The stated chance of a node given its parent, and the record that it belongs to."""
    parent = tree.parents[node]
    above = 1.0 if parent == ROOT else tree.probs[parent]
    claim = min(tree.probs[node] / above, 1.0) if above > 0 else 0.0
    return claim, (tree.sources[node] if tree.sources else "", int(claim * _BINS), parent == ROOT)
