"""The `training` folder beside a head: its text, its log and its checkpoint, from which a killed run goes on."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from foredraft.candidates.head import file as head_file
from foredraft.candidates.head.file import CONFIG, WEIGHTS, HeadConfig, Identity, Sizes, checked_weights, require_target
from foredraft.candidates.head.network import Head
from foredraft.engine.errors import InputError
from foredraft.files.writing import Journal, atomic_write

FORMAT, VERSION = "foredraft-head-training", 2


@dataclass
class TrainingState:
    head: Head
    moments: dict[int, dict[str, torch.Tensor]]
    """The optimiser's state, by parameter."""
    seconds: float = 0.0
    """Of training, as against writing."""
    rows: int = 0
    steps: int = 0
    recorded_seconds: float = 0.0
    recorded_rows: int = 0
    """The part of `seconds` and `rows` that was spent in rounds on a recording."""

    def clock(self, recorded: bool) -> tuple[float, int]:
        """The seconds and the rows spent on recordings, or on the model's own text."""
        if recorded:
            return self.recorded_seconds, self.recorded_rows
        return self.seconds - self.recorded_seconds, self.rows - self.recorded_rows

    def count_step(self, seconds: float, rows: int, recorded: bool) -> None:
        self.seconds, self.rows, self.steps = self.seconds + seconds, self.rows + rows, self.steps + 1
        if recorded:
            self.recorded_seconds, self.recorded_rows = self.recorded_seconds + seconds, self.recorded_rows + rows


class TrainingFolder:
    """Every process of a run adds text. Only the `main` one writes the log, the checkpoint and the head."""

    def __init__(self, out: Path, main: bool = True) -> None:
        self.out, self.path, self.main = out, out / "training", main
        self.held_out, self._checkpoint = self.path / "held-out.safetensors", self.path / "checkpoint.safetensors"
        self._log = Journal(self.path / "log.jsonl")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Refuses a folder that holds something else, or that another run is using."""
        if not self.main:
            yield
            return
        if self.out.is_file():
            raise InputError(f"{self.out} is a file; give a folder for the head")
        if self._holds_other_work():
            raise InputError(
                f"{self.out} holds a model or a head, and no training to go on with; choose another folder"
            )
        with self._log:
            for leftover in (
                *self.path.glob(".*.safetensors"),
                *self.out.glob(f".*.{WEIGHTS}"),
            ):  # from a run that was killed
                leftover.unlink()
            yield

    def _holds_other_work(self) -> bool:
        """A log alone doesn't tell: a run that failed at once leaves an empty one, and a model may be saved later."""
        if next(self._log.rows(), None) is None:
            return any((self.out / name).exists() for name in (CONFIG, WEIGHTS))
        try:
            return head_file.read_config(self.out).get("format") != head_file.FORMAT
        except InputError:  # missing or cut short, and the next save mends it
            return False

    def begin(self, target: Identity) -> Identity:
        """The model as the first run met it. Refuses `target` if that was another."""
        first = next(self._log.rows(), None)
        if first is None:
            self.note(format=FORMAT, version=VERSION, target=asdict(target))
            return target
        if first.get("format") != FORMAT:
            raise InputError(f"{self._log.path} is not a training log; choose another folder")
        if first.get("version") not in (1, VERSION):
            raise InputError(f"{self.path} has format version {first.get('version')!r}; upgrade Foredraft to read it")
        try:
            require_target(noted := Identity.from_json(first["target"]), target, self.out)
        except (KeyError, TypeError):
            raise InputError(f"{self._log.path} is damaged; restore it, or choose another folder") from None
        return noted

    def note(self, **fields: Any) -> None:
        if self.main:
            self._log.append(fields)

    def total(self, field: str) -> Any:
        return sum(row.get(field, 0) for row in self._log.rows())

    def last(self, field: str, value: Any) -> dict[str, Any] | None:
        """The latest row of the log with this value in `field`."""
        return next((row for row in reversed(list(self._log.rows())) if row.get(field) == value), None)

    def shards(self) -> list[Path]:
        """The text to learn from, which leaves out `held_out`."""
        return sorted(self.path.glob("text-*.safetensors"))

    def text_bytes(self) -> int:
        return sum(path.stat().st_size for path in (*self.shards(), self.held_out) if path.exists())

    def save(self, checkpoint: TrainingState, target: Identity) -> None:
        """Also puts the head, as it is now, where drafters look for it."""
        if not self.main:
            return
        tensors = {f"head.{name}": tensor for name, tensor in checkpoint.head.state_dict().items()}
        tensors |= {f"{index}.{name}": t for index, state in checkpoint.moments.items() for name, t in state.items()}
        clock = json.dumps([checkpoint.seconds, checkpoint.rows, checkpoint.steps, *checkpoint.clock(recorded=True)])
        HeadConfig(target, checkpoint.head.sizes).save(self.out)
        checkpoint.head.save(self.out)
        with atomic_write(self._checkpoint) as temporary:
            about = {"format": FORMAT, "version": str(VERSION), "clock": clock}
            temporary.write_bytes(save({name: tensor.cpu() for name, tensor in tensors.items()}, about))

    def load(self, target: Identity) -> TrainingState | None:
        """It needs none of the head's own files, so that a run can make them again."""
        if not self._checkpoint.exists():
            return None
        groups: dict[str, dict[str, torch.Tensor]] = {}
        try:
            with safe_open(self._checkpoint, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    group, _, name = key.partition(".")
                    groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
                about = file.metadata() or {}
            if about["version"] not in ("1", str(VERSION)):
                raise InputError(
                    f"{self._checkpoint} has format version {about['version']}; upgrade Foredraft to read it"
                )
            clock = json.loads(about["clock"])
            weights = groups.pop("head")
            sizes = Sizes(len(weights["state_mean"]), len(weights["gate_up"]) // 2, len(weights["vocabulary"]))
            arrays = {name: tensor.numpy() for name, tensor in weights.items()}
            head = Head.from_arrays(checked_weights(arrays, HeadConfig(target, sizes)), sizes)
            return TrainingState(head, {int(index): state for index, state in groups.items()}, *clock)
        except InputError:
            raise
        except (SafetensorError, KeyError, RuntimeError, ValueError):
            raise InputError(f"{self._checkpoint} is damaged; delete it to train again from the same text") from None
