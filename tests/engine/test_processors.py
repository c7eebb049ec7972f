import random

import pytest
import torch
import transformers

from foredraft.engine.errors import InputError
from foredraft.engine.processors import BannedSequenceProcessor, NGramRepeatBlockProcessor


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_ngram_blocking_equals_transformers(size):
    rng, theirs = random.Random(size), transformers.NoRepeatNGramLogitsProcessor(size)
    for _ in range(200):
        tokens = rng.choices(range(3), k=rng.randint(1, 12))
        wanted = theirs(torch.tensor([tokens]), torch.zeros(1, 4))[0]
        assert NGramRepeatBlockProcessor(size)(tokens, torch.zeros(4)).equal(wanted)


def test_exactly_the_tokens_that_complete_a_banned_sequence_are_ruled_out():
    rng = random.Random(0)
    for _ in range(300):
        banned = [rng.choices(range(3), k=rng.randint(1, 4)) for _ in range(rng.randint(0, 3))]
        tokens = rng.choices(range(3), k=rng.randint(1, 5))
        wanted = [any([*tokens, token][-len(seq) :] == seq for seq in banned) for token in range(3)]
        assert BannedSequenceProcessor(banned)(tokens, torch.zeros(3)).isinf().tolist() == wanted


@pytest.mark.parametrize("banned", [[[]], [[-1]], ["word"], [5], [[1.5]], [[3]]])
def test_bad_banned_sequences_are_refused(banned):
    with pytest.raises(InputError, match="banned_seqs"):
        BannedSequenceProcessor(banned)([0], torch.zeros(3))
