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
    seconds_before: float = 0.0
    rows_before: int = 0
    """The checkpoint's clock when the plan began."""

    def progress(self, state: TrainingState) -> float:
        """From 0 to 1."""
        return max((state.seconds - self.seconds_before) / self.seconds, (state.rows - self.rows_before) / self.rows)


def own_text_plan(folder: TrainingFolder, seconds: float, processes: int) -> Plan:
    """Earlier runs count towards its seconds."""
    shards = folder.shards()
    return Plan([shards], [folder.held_out], seconds, _MOST_PASSES * _rows(shards) / processes)


def recording_plan(
    recording: Recording, folder: TrainingFolder, state: TrainingState | None, seconds: float, processes: int
) -> Plan:
    """Answers that the head hasn't met begin a new round. With none, the last round goes on.

    Every other batch is of the model's own text, if there is some, so that a few answers don't push out all else.
    """
    held_out, shards = split(recording)
    last = folder.last("recorded_until")
    new = [path for path in shards if last is None or path.name > last["recorded_until"]]
    if new or last is None:
        clock = [state.seconds, state.rows] if state else [0.0, 0]
        last = {"recorded_until": shards[-1].name, "recorded_tokens": _rows(new), "clock": clock}
        folder.note(**last)
    rows = _MOST_PASSES * max(last["recorded_tokens"], 1) / processes
    return Plan([text for text in (shards, folder.shards()) if text], held_out, seconds, rows, *last["clock"])


def split(recording: Recording) -> tuple[list[Path], list[Path]]:
    """The answers to check a head on, and those to learn from. Their names decide, so later runs split them alike."""
    shards = recording.shards()
    held_out = {path for path in shards if zlib.crc32(path.name.encode()) % _HOLD_OUT_ONE_IN == 0}
    if len(shards) < 2:
        raise InputError(f"{recording.folder} holds {len(shards)} answers, too few to learn from; record some more")
    if len(held_out) in (0, len(shards)):  # there are only a few
        held_out = {shards[0]}
    return sorted(held_out)[-_MOST_HELD_OUT:], [path for path in shards if path not in held_out]


def _rows(shards: Sequence[Path]) -> int:
    return sum(len(answer.hidden) for answer in read_answers(shards))
