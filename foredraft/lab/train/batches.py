"""Turns stored answers into a head's inputs and the outputs that it should learn."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from foredraft.candidates.head.matches import LONGEST, Matches
from foredraft.engine.errors import InputError
from foredraft.lab.train.corpus import RecordedAnswer, read_answers

BATCH_ROWS = 384
_SHUFFLED_BYTES = 256 << 20


@dataclass
class TrainingBatch:
    """A row is a generated token, from which the head must guess the next one."""

    hidden: Tensor  # [rows, hidden]: the state that the token was chosen from
    tokens: Tensor  # [rows]
    copies: Tensor  # [rows]: what `Matches` would copy next
    kinds: Tensor  # [rows]: and by which kind of match
    goes_on: Tensor  # [rows]: whether the next row is the same answer's next token
    next_hidden: Tensor  # [rows, hidden]
    choices: Tensor  # [rows, CHOICES]: the target's best next tokens, best first
    scores: Tensor  # [rows, CHOICES]

    @classmethod
    def of(cls, answers: Sequence[RecordedAnswer]) -> TrainingBatch:
        parts = list(map(_rows, answers))
        return cls(**{name: torch.cat([part[name] for part in parts]) for name in parts[0]})

    def to(self, device: torch.device) -> TrainingBatch:
        return TrainingBatch(**{name: tensor.to(device) for name, tensor in vars(self).items()})


def _rows(answer: RecordedAnswer) -> dict[str, Tensor]:
    tokens, hidden, choices, scores = map(torch.from_numpy, answer)
    text, size = tokens.tolist(), len(tokens)
    start = size - len(hidden)
    matches, found = Matches(start), []
    for end in range(start + 1, size):
        matches.index(text, end)
        found.append(matches.after(tuple(text[max(end - LONGEST, 0) : end])))
    copies, kinds = torch.tensor(found).unbind(1)
    return {
        "hidden": hidden[:-1].float(),
        "tokens": tokens[start:-1].long(),
        "copies": copies,
        "kinds": kinds,
        "goes_on": torch.arange(start, size - 1) < size - 2,
        "next_hidden": hidden[1:].float(),
        "choices": choices[1:].long(),
        "scores": scores[1:].float(),
    }


def batches(answers: Iterable[RecordedAnswer]) -> Iterator[TrainingBatch]:
    """Whole answers, in order, about BATCH_ROWS rows at a time."""
    group: list[RecordedAnswer] = []
    for answer in answers:
        group.append(answer)
        if sum(len(each.hidden) for each in group) >= BATCH_ROWS:
            yield TrainingBatch.of(group)
            group = []
    if group:
        yield TrainingBatch.of(group)


def shuffled(shards: Sequence[Path], rng: random.Random) -> Iterator[TrainingBatch]:
    """Pass after pass over the shards, of which a bounded number are in memory at once."""
    while shards := [path for path in shards if path.exists()]:
        held, size = [], 0
        for answer in read_answers(rng.sample(shards, len(shards))):
            held.append(answer)
            if (size := size + answer.nbytes) >= _SHUFFLED_BYTES:
                yield from batches(rng.sample(held, len(held)))
                held, size = [], 0
        yield from batches(rng.sample(held, len(held)))
    raise InputError("the text was deleted while the head learnt from it; run the command again")
