"""`foredraft train` from end to end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from tqdm.auto import tqdm

from foredraft.api.devices import find_device
from foredraft.api.engine import load
from foredraft.api.prompts import Prompt
from foredraft.candidates.head.file import Identity
from foredraft.engine.errors import UnsupportedModelError
from foredraft.lab.own_text import check_prompts
from foredraft.lab.train.folder import TrainingFolder
from foredraft.lab.train.plan import own_text_plan, recording_plan, split
from foredraft.lab.train.recording import Recording
from foredraft.lab.train.training import train_head
from foredraft.lab.train.writing import write_text
from foredraft.loading.checkpoint import Checkpoint, GgufCheckpoint

_WRITING = 0.7  # of the time; a token costs the target many times what it costs the head


def train(
    options: dict[str, Any],
    out: Path,
    prompts: Sequence[Prompt] = (),
    *,
    minutes: float,
    max_text_mb: float,
    recorded: Path | None = None,
    progress: bool = False,
    report: Callable[[float, list[float]], None] = lambda seconds, acceptance: None,
) -> list[float] | None:
    """Make the head in `out`, or go on with it, and return its held-out acceptance by depth.

    `options` are those of `load`, and `device` may be "auto". Of several processes, all but the first return None.
    With `recorded`, the head learns from that recording, and the model writes nothing.
    """
    if recording := recorded and Recording(recorded):  # refuse a wrong folder before the model is loaded
        recording.read_about(), split(recording)
    chosen = _device(options)
    accelerator = Accelerator(cpu=chosen == torch.device("cpu"), device_placement=False, mixed_precision="no")
    device, first = chosen or find_device(accelerator.device), accelerator.is_main_process
    process, processes = accelerator.process_index, accelerator.num_processes
    if options.get("threads"):
        torch.set_num_threads(options["threads"])
    folder, seconds, progress = TrainingFolder(out, main=first), 60 * minutes, progress and first
    with folder.claimed():
        options = options | {"device": str(device), "draft": "none", "budget": 0}
        engine = load(**options, progress=progress)
        if engine.backend.drafting == "none":
            raise UnsupportedModelError(f"{engine.target.name} can't take guesses back, so no drafter can speed it up")
        target = Identity.of(engine.target)
        check_prompts(engine, prompts)
        if recording:
            recording.require_target(target)
        with accelerator.main_process_first():
            target = folder.begin(target)
        shape = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
        with tqdm(total=seconds, bar_format=shape, leave=False, disable=not progress) as bar:
            if recording:
                state = folder.load(target)
                with accelerator.main_process_first():  # the first begins the round, and the others read it
                    plan = recording_plan(recording, folder, state, seconds, processes)
            else:
                limits = {"seconds": _WRITING * seconds, "most_bytes": max_text_mb * 1e6}
                write_text(engine, folder, prompts, **limits, writer=process, writers=processes, bar=bar)
                if engine.prefixes:
                    engine.prefixes.clear()
                accelerator.wait_for_everyone()
                left = max(seconds - folder.total("seconds_writing"), (1 - _WRITING) * seconds)
                state, plan = folder.load(target), own_text_plan(folder, left, processes)
            told = report if first else lambda seconds, acceptance: None
            learning = engine.backend, target, folder, state, plan, accelerator, device
            acceptance = train_head(*learning, bar=bar, report=told)
    accelerator.end_training()
    return acceptance if first else None


def _device(options: dict[str, Any]) -> torch.device | None:
    """None leaves it to accelerate, which takes a GPU if there is one."""
    if options["device"] != "auto":
        return find_device(options["device"])
    low_bit = options.get("dtype", "").startswith("int")
    gguf = isinstance(Checkpoint.from_options(options["model"], options), GgufCheckpoint)
    return torch.device("cpu") if low_bit or gguf or options.get("backend") == "native" else None
