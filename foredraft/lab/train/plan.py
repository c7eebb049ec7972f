"""What a run of training learns from, and for how long: the model's own text, or a recording of its use."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from foredraft.engine.errors import InputError
from foredraft.lab.train.corpus import read_answers
from foredraft.lab.train.folder import TrainingFolder, TrainingState
from foredraft.lab.train.recording import Recording

_MOST_PASSES = 8  # beyond these a head only learns its text by heart
_HOLD_OUT_ONE_IN, _MOST_HELD_OUT = 16, 32  # recorded answers


@dataclass(frozen=True)
class Plan:
    texts: Sequence[Sequence[Path]]
    """Sets of shards, which take turns at giving a batch."""
    held_out: Sequence[Path]
    seconds: float
    rows: float
    """It ends when it has taken these rows in each process, or `seconds`."""
    recorded: bool = False
    """Whether it is a round on a recording. Those have a clock of their own."""
    seconds_before: float = 0.0
    rows_before: int = 0
    """That clock when the plan began."""

    def progress(self, state: TrainingState) -> float:
        """From 0 to 1."""
        seconds, rows = state.clock(self.recorded)
        return max((seconds - self.seconds_before) / self.seconds, (rows - self.rows_before) / self.rows)


def own_text_plan(folder: TrainingFolder, seconds: float, processes: int) -> Plan:
    """Earlier runs count towards its seconds."""
    shards = folder.shards()
    return Plan([shards], [folder.held_out], seconds, _MOST_PASSES * _rows(shards) / processes)


def recording_plan(
    recording: Recording, folder: TrainingFolder, state: TrainingState | None, seconds: float, processes: int
) -> Plan:
    """Answers that the head hasn't met begin a new round. With none, the last round goes on.

    The new answers take turns with the older ones and with the model's own text, so that they don't push out all else.
    """
    name = str(recording.folder.resolve())
    if folder.main:
        _begin_round(recording, name, folder, state)
    noted = folder.last("recording", name)
    assert noted is not None
    # A server may have added answers since, but every process must learn from the same ones.
    held_out, shards = split(recording, until=noted["until"])
    new, old = ([path for path in shards if (path.name > noted["after"]) == is_new] for is_new in (True, False))
    texts = [text for text in (new, old, folder.shards()) if text]
    rows = _MOST_PASSES * max(noted["recorded_tokens"], 1) / processes
    return Plan(texts, held_out, seconds, rows, True, *noted["clock"])


def _begin_round(recording: Recording, name: str, folder: TrainingFolder, state: TrainingState | None) -> None:
    """Note in the log which answers are new, if any are."""
    last = folder.last("recording", name) if state else None
    after, until = last["until"] if last else "", recording.shards()[-1].name
    if new := [path for path in split(recording, until)[1] if path.name > after]:
        clock = state.clock(recorded=True) if state else (0.0, 0)
        folder.note(recording=name, after=after, until=until, recorded_tokens=_rows(new), clock=clock)


def split(recording: Recording, until: str | None = None) -> tuple[list[Path], list[Path]]:
    """The answers to check a head on, and those to learn from. Their names decide, so later runs split them alike.

    `until` is the name of the last answer to take.
    """
    shards = [path for path in recording.shards() if until is None or path.name <= until]
    held_out = {path for path in shards if zlib.crc32(path.name.encode()) % _HOLD_OUT_ONE_IN == 0}
    if len(shards) < 2:
        raise InputError(f"{recording.folder} holds {len(shards)} answers, too few to learn from; record some more")
    if len(held_out) in (0, len(shards)):  # there are only a few
        held_out = {shards[0]}
    return sorted(held_out)[-_MOST_HELD_OUT:], [path for path in shards if path not in held_out]


def _rows(shards: Sequence[Path]) -> int:
    return sum(len(answer.hidden) for answer in read_answers(shards))
