"""The second part of training: the head learns from the text."""

from __future__ import annotations

import random
from collections.abc import Callable
from itertools import chain, cycle
from time import monotonic

import torch
from accelerate import Accelerator
from tqdm.auto import tqdm

from foredraft.candidates.head.file import Identity
from foredraft.engine.backend import Backend
from foredraft.engine.errors import ModelError
from foredraft.lab.train.batches import batches, shuffled
from foredraft.lab.train.corpus import read_answers
from foredraft.lab.train.distil import Distiller, new_head
from foredraft.lab.train.folder import TrainingFolder, TrainingState
from foredraft.lab.train.plan import Plan

_CHECKS, _MOST_SECONDS_UNSAVED = 8, 120
_WARM_UP_STEPS = 16


def train_head(
    backend: Backend,
    target: Identity,
    folder: TrainingFolder,
    state: TrainingState | None,
    plan: Plan,
    accelerator: Accelerator,
    device: torch.device,
    *,
    bar: tqdm,
    report: Callable[[float, list[float]], None],
) -> list[float]:
    """Train from `state`, or from nothing, until the plan ends, and return the held-out acceptance by depth.

    At each checkpoint, `report` is given the seconds so far and that acceptance.
    """
    state = state or TrainingState(new_head(read_answers(chain(*plan.texts)), backend), {})
    held_out = list(read_answers(plan.held_out))
    rng = random.Random(state.steps * accelerator.num_processes + accelerator.process_index)
    distiller = Distiller(state.head, backend, device, rng.getrandbits(32))
    optimiser = _optimiser(state)
    rates = [group["lr"] for group in optimiser.param_groups]
    model, optimiser = accelerator.prepare(distiller, optimiser)

    def progress() -> float:
        """From 0 to 1, and the same in every process, so that all stop at one step."""
        ours = plan.progress(state)
        if accelerator.num_processes == 1:
            return ours
        return float(accelerator.reduce(torch.tensor(ours, device=device), "mean"))

    def check() -> list[float]:
        acceptance = distiller.acceptance(batches(held_out))
        state.moments = optimiser.state_dict()["state"]
        folder.save(state, target)
        folder.note(trained_seconds=round(state.seconds, 3), trained_rows=state.rows, acceptance=acceptance)
        report(state.seconds, acceptance)
        return acceptance

    bar.set_description("training")
    done, texts, written = progress(), cycle([shuffled(shards, rng) for shards in plan.texts]), bar.n
    if done >= 1:
        folder.save(state, target)  # the head's files may be lost, and `auto` takes the head saved last
        return distiller.acceptance(batches(held_out))
    acceptance = check()
    checked, saved, clock = done, state.seconds, monotonic()
    while done < 1:
        batch = next(next(texts))
        for group, rate in zip(optimiser.param_groups, rates, strict=True):
            group["lr"] = rate * min((state.steps + 1) / _WARM_UP_STEPS, 1, (1 - done) / 0.7)
        loss = model(batch.to(device))
        if not loss.isfinite():
            raise ModelError("the head's loss is no number; the model's hidden states may overflow, so try float32")
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        state.count_step(monotonic() - clock, len(batch.tokens), plan.recorded)
        clock, done = monotonic(), progress()
        bar.update(written + min(done, 1) * (bar.total - written) - bar.n)
        if done >= min(checked + 1 / _CHECKS, 1) or state.seconds > saved + _MOST_SECONDS_UNSAVED:
            acceptance, checked, saved = check(), done, state.seconds
    return acceptance


def _optimiser(state: TrainingState) -> torch.optim.Optimizer:
    """Stored moments are numbered in this order, so a new parameter goes last."""
    head = state.head
    for_matrices = {"lr": 0.4 / head.sizes.hidden, "weight_decay": 0.1}
    groups = [
        {"params": [head.mix, head.gate_up, head.down], **for_matrices},
        {"params": [head.kinds, head.bias, head.log_gain], "lr": 0.005, "weight_decay": 0.0},
        {"params": [head.middle, head.pointer], **for_matrices},
        {"params": [head.pointer_bias], "lr": 0.01, "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state.moments})
    return optimiser
