"""The first part of training: the target writes the text."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from time import monotonic

from tqdm.auto import tqdm

from foredraft.api.engine import Engine
from foredraft.api.prompts import Prompt
from foredraft.engine.errors import InputError
from foredraft.lab.own_text import own_text
from foredraft.lab.train.corpus import Recorder
from foredraft.lab.train.workshop import Workshop

_SHARD_BYTES, _SHARD_SECONDS = 10 << 20, 60
_HELD_OUT = 0.3  # of a shard
_MOST_SILENCES = 200


def write_text(
    engine: Engine,
    shop: Workshop,
    prompts: Sequence[Prompt],
    *,
    seconds: float,
    most_bytes: int,
    writer: int = 0,
    writers: int = 1,
    bar: tqdm,
) -> None:
    """Add text until it has taken `seconds` over all runs, or fills `most_bytes`. `bar` counts the seconds.

    However little time there is, some text is held out and some is not.
    """
    recorder, spent = engine.drafter, shop.total("seconds_writing")
    assert isinstance(recorder, Recorder)
    shard_bytes, shard_seconds = min(_SHARD_BYTES, most_bytes / 8 / writers), min(_SHARD_SECONDS, seconds / 4)
    room = (most_bytes - shop.text_bytes()) / writers  # its own, or a quick writer would take a slow one's

    def done() -> bool:
        full = room < 1.5 * shard_bytes
        return (spent >= seconds or full) and bool(shop.shards()) and (shop.held_out.exists() or not shop.keeps)

    bar.set_description("writing")
    bar.update(spent)
    if done():
        return
    number = 1 + max((int(path.stem.split("-")[1]) for path in shop.shards()), default=0)
    ours, answered = prompts[writer::writers] or prompts, shop.total("answers")
    text = own_text(engine, ours, seed=(answered + number) * writers + writer, answered=answered)
    began, answers = monotonic(), 0
    with closing(text):
        for _ in text:
            answers, elapsed = answers + 1, monotonic() - began
            bar.update(min(spent + elapsed, seconds) - bar.n)
            holding_out = shop.keeps and not shop.held_out.exists()
            share = _HELD_OUT if holding_out else 1.0
            if not recorder.bytes:
                if answers > _MOST_SILENCES:
                    raise InputError("the model ends its answers at once, so there is no text; give other prompts")
            elif recorder.bytes >= share * shard_bytes or elapsed >= min(shard_seconds, seconds - spent):
                shard = recorder.take(share * shard_bytes)
                path = shop.held_out if holding_out else shop.folder / f"text-{number:06}-{writer}.safetensors"
                shard.save(path)
                room -= path.stat().st_size
                shop.note(seconds_writing=round(elapsed, 3), answers=answers, tokens=len(shard.hidden))
                spent, number, began, answers = spent + round(elapsed, 3), number + 1, monotonic(), 0
                if done():
                    return
