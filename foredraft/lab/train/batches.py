"""Turns stored answers into a head's inputs and the outputs that it should learn."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.candidates.head.matches import LONGEST, WINDOW, Matches
from foredraft.candidates.head.pointer import Places, Text
from foredraft.engine.errors import InputError
from foredraft.lab.train.corpus import RecordedAnswer, read_answers

BATCH_ROWS = 384
_SHUFFLED_BYTES = 256 << 20


class Passage(NamedTuple):
    """Some rows of an answer. A row is a generated token, from which the head must guess the next one."""

    answer: RecordedAnswer
    start: int
    stop: int

    @property
    def prompt_size(self) -> int:
        return len(self.answer.tokens) - len(self.answer.hidden)

    def text(self) -> Text:
        """What the pointer looks at."""
        first = max(self.prompt_size + self.start + 1 - WINDOW, 0)
        tokens = self.answer.tokens[first : self.prompt_size + self.stop]
        return Text(tokens, max(self.prompt_size - first, 0), self.stop - self.start)


@dataclass
class TrainingBatch:
    hidden: Tensor  # [rows, hidden]: the state that the row's token was chosen from
    middle: Tensor  # [rows, hidden]: and what entered the middle layer there, or NaN
    tokens: Tensor  # [rows]
    copies: Tensor  # [rows]: what `Matches` would copy next
    kinds: Tensor  # [rows]: and by which kind of match
    goes_on: Tensor  # [rows]: whether the next row is the same answer's next token
    next_hidden: Tensor  # [rows, hidden]
    choices: Tensor  # [rows, CHOICES]: the target's best next tokens, best first
    scores: Tensor  # [rows, CHOICES]
    places: Places

    @classmethod
    def of(cls, passages: Sequence[Passage]) -> TrainingBatch:
        parts = list(map(_rows, passages))
        places = Places.of([passage.text() for passage in passages])
        return cls(**{name: torch.cat([part[name] for part in parts]) for name in parts[0]}, places=places)

    def to(self, device: torch.device) -> TrainingBatch:
        return TrainingBatch(**{name: part.to(device) for name, part in vars(self).items()})


def _rows(passage: Passage) -> dict[str, Tensor]:
    tokens, hidden, choices, scores, middle = map(torch.from_numpy, passage.answer)
    rows, next_rows = slice(passage.start, passage.stop), slice(passage.start + 1, passage.stop + 1)
    text, matches, found = tokens.tolist(), Matches(passage.prompt_size), []
    for end in range(passage.prompt_size + next_rows.start, passage.prompt_size + next_rows.stop):
        matches.index(text, end)
        found.append(matches.after(tuple(text[max(end - LONGEST, 0) : end])))
    copies, kinds = torch.tensor(found).unbind(1)
    return {
        "hidden": hidden[rows].float(),
        "middle": middle[rows].float() if middle.numel() else torch.full(hidden[rows].shape, torch.nan),
        "tokens": tokens[passage.prompt_size :][rows].long(),
        "copies": copies,
        "kinds": kinds,
        "goes_on": torch.arange(passage.start, passage.stop) < passage.stop - 1,
        "next_hidden": hidden[next_rows].float(),
        "choices": choices[next_rows].long(),
        "scores": scores[next_rows].float(),
    }


def batches(answers: Iterable[RecordedAnswer]) -> Iterator[TrainingBatch]:
    """The answers in order, about BATCH_ROWS rows at a time. Only a longer answer than that is split."""
    group: list[Passage] = []
    for answer in answers:
        rows = len(answer.hidden) - 1  # nothing follows the last token
        for start in range(0, rows, BATCH_ROWS):
            group.append(Passage(answer, start, min(start + BATCH_ROWS, rows)))
            if sum(each.stop - each.start for each in group) >= BATCH_ROWS:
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
