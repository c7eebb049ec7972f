"""The first part of training: the target writes the text."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from itertools import accumulate
from time import monotonic

from tqdm.auto import tqdm

from foredraft.api.engine import Engine
from foredraft.api.prompts import Prompt
from foredraft.candidates.head.file import middle_layer
from foredraft.engine.errors import InputError
from foredraft.files.writing import atomic_write
from foredraft.lab.own_text import own_text
from foredraft.lab.train.corpus import RecordedAnswer, Shard
from foredraft.lab.train.folder import TrainingFolder
from foredraft.lab.train.recorder import Recorder

_SHARD_BYTES, _SHARD_SECONDS = 10 << 20, 60
_HELD_OUT = 0.3  # of a shard
_MOST_EMPTY_ANSWERS = 200


def write_text(
    engine: Engine,
    folder: TrainingFolder,
    prompts: Sequence[Prompt],
    *,
    seconds: float,
    most_bytes: float,
    writer: int = 0,
    writers: int = 1,
    bar: tqdm,
) -> None:
    """Add text until it has taken `seconds` over all runs, or fills `most_bytes`. `bar` counts the seconds.

    However little time there is, some text is held out and some is not.
    """
    unsaved, spent = list[RecordedAnswer](), folder.total("seconds_writing")
    engine.shared.loop.drafter = Recorder(engine.drafter, unsaved.append, middle_layer(engine.backend))
    shard_bytes, shard_seconds = min(_SHARD_BYTES, most_bytes / 8 / writers), min(_SHARD_SECONDS, seconds / 4)
    free_bytes = (most_bytes - folder.text_bytes()) / writers  # an equal share for each process

    def done() -> bool:
        full = free_bytes < 1.5 * shard_bytes
        return (spent >= seconds or full) and bool(folder.shards()) and (folder.held_out.exists() or not folder.main)

    bar.set_description("writing")
    bar.update(spent)
    if done():
        return
    number = 1 + max((int(path.stem.split("-")[1]) for path in folder.shards()), default=0)
    ours, answered = prompts[writer::writers] or prompts, folder.total("answers")
    text = own_text(engine, ours, seed=(answered + number) * writers + writer, answered=answered)
    began, answers = monotonic(), 0
    with closing(text):
        for _ in text:
            answers, elapsed = answers + 1, monotonic() - began
            bar.update(min(spent + elapsed, seconds) - bar.n)
            holding_out = folder.main and not folder.held_out.exists()
            share = _HELD_OUT if holding_out else 1.0
            late = elapsed >= min(shard_seconds, seconds - spent)
            if not unsaved:
                if answers > _MOST_EMPTY_ANSWERS:
                    raise InputError("the model ends its answers at once, so there is no text; give other prompts")
            elif late or sum(answer.nbytes for answer in unsaved) >= share * shard_bytes:
                shard = _take(unsaved, share * shard_bytes)
                path = folder.held_out if holding_out else folder.path / f"text-{number:06}-{writer}.safetensors"
                with atomic_write(path) as temporary:
                    temporary.write_bytes(shard.to_bytes())
                free_bytes -= path.stat().st_size
                folder.note(seconds_writing=round(elapsed, 3), answers=answers, tokens=len(shard.hidden))
                spent, number, began, answers = spent + round(elapsed, 3), number + 1, monotonic(), 0
                if done():
                    return


def _take(answers: list[RecordedAnswer], most_bytes: float) -> Shard:
    """Remove the earliest answers: one at least, and then as many as fit."""
    count = max(sum(total <= most_bytes for total in accumulate(answer.nbytes for answer in answers)), 1)
    shard = Shard.of(answers[:count])
    del answers[:count]
    return shard
