import math
import random

import pytest
import torch

from foredraft import Tree
from tests.support import random_tree

TREE = Tree([5, 6, 7, 5, 8], [-1, -1, 0, 1, 3], [0.5, 0.4, 0.1, 0.3, 0.2], list("abcde"))


def spellings(tree):
    """Each node as the tokens from the root down to it."""
    paths = []
    for token, parent in zip(tree.tokens, tree.parents, strict=True):
        paths.append((*(paths[parent] if parent >= 0 else ()), token))
    return paths


@pytest.mark.parametrize("tokens", [[4, 5, 6], range(4, 7), torch.tensor([4, 5, 6]), torch.arange(4, 7).numpy()])
def test_a_chain_compounds_its_confidence(tokens):
    chain = Tree.chain(tokens, 0.5)
    assert chain == Tree([4, 5, 6], [-1, 0, 1], [0.5, 0.25, 0.125]) and chain.flaw(7) is None


def test_following_stops_at_the_first_token_without_a_node():
    assert [TREE.follow(tokens) for tokens in ([6, 5, 8, 1], [5, 5, 7], [7], [])] == [[1, 3, 4], [0], [], []]


def test_selecting_drops_orphans_and_renumbers():
    assert TREE.select([4, 2, 1, 3]) == Tree([6, 5, 8], [-1, 0, 1], [0.4, 0.3, 0.2], list("bde"))


def test_selecting_keeps_each_nodes_distribution():
    chain = Tree([1, 2], [-1, 0], [0.5, 0.2], dists=torch.eye(2))
    assert chain.select([0]).dists.tolist() == [[1, 0]]


def test_the_best_chain_need_not_start_with_the_best_node():
    assert TREE.best_chain().tokens == [6, 5, 8] and not Tree().best_chain()


@pytest.mark.parametrize("seed", range(20))
def test_any_selection_is_a_sound_part_of_the_tree(seed):
    rng = random.Random(seed)
    tree = random_tree(rng, rng.randrange(30), 1000)
    part = tree.select(node for node in range(len(tree)) if rng.random() < 0.8)
    assert part.flaw(1000) is None and set(spellings(part)) <= set(spellings(tree))
    assert tree.depths() == [len(path) for path in spellings(tree)]
    assert len(tree.best_chain()) == max(tree.depths(), default=0)


@pytest.mark.parametrize(
    ("tree", "flaw"),
    [
        (Tree([1]), "1 tokens, 0 parents and 0 probs"),
        (Tree([1], [-1], [1], ["a", "b"]), "2 sources"),
        (Tree([1], [-1], [1], dists=torch.ones(2, 9)), "dists of shape [2, 9]"),
        (Tree([9], [-1], [1]), "holds 9"),
        (Tree([-1], [-1], [1]), "holds -1"),
        (Tree([1.0], [-1], [1]), "holds 1.0"),
        (Tree([1], [0], [1]), "parent 0"),
        (Tree([1], [-2], [1]), "parent -2"),
        (Tree([1], [-1], [1.5]), "prob 1.5"),
        (Tree([1], [-1], [math.nan]), "prob nan"),
    ],
)
def test_a_flaw_is_named(tree, flaw):
    assert flaw in tree.flaw(9)
