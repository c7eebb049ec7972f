"""The folder that `--record` fills: a model's latest answers in real use, for a head to learn from."""

from __future__ import annotations

import json
import logging
import os
from contextlib import suppress
from dataclasses import asdict
from operator import index
from pathlib import Path
from time import time_ns

from foredraft.api.engine import Engine
from foredraft.candidates.head.file import Identity, middle_layer
from foredraft.engine.errors import InputError
from foredraft.files.writing import atomic_write
from foredraft.lab.train.corpus import RecordedAnswer, Shard
from foredraft.lab.train.recorder import Recorder

FORMAT, VERSION = "foredraft-recording", 1

_SHARDS = "answer-[0-9]*.safetensors"
_FIRST_BOUND = 1000_000_000  # bytes
_FREED_AT_ONCE = 0.02  # of the bound, so that the folder isn't listed for every answer


def record(engine: Engine, folder: Path, most_bytes: int | None = None) -> None:
    """From now on, keep the engine's answers in `folder`. Without `most_bytes`, it keeps the bound that it has."""
    recording, loop = Recording(folder), engine.shared.loop
    most_bytes = recording.begin(Identity.of(engine.target), most_bytes)
    loop.drafter = Recorder(loop.drafter, _Writer(recording, most_bytes).add, middle_layer(engine.backend))


class Recording:
    """A shard for each answer, so that a kill loses none, and several processes can add to one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._about = folder, folder / "recording.json"

    def begin(self, target: Identity, most_bytes: int | None) -> int:
        """Make the folder if it is new, and return its bound."""
        if self._about.exists():
            self.require_target(target)
            target, bound = self.read_about()
            if most_bytes in (None, bound):
                return bound
        if self.folder.is_file():
            raise InputError(f"{self.folder} is a file; give a folder for the recording")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds users' text
        bound = _FIRST_BOUND if most_bytes is None else most_bytes
        about = {"format": FORMAT, "version": VERSION, "target": asdict(target), "most_bytes": bound}
        with atomic_write(self._about) as temporary:
            temporary.write_text(json.dumps(about) + "\n")
        return bound

    def read_about(self) -> tuple[Identity, int]:
        """The model whose answers these are, and the most bytes that they may take."""
        if not self._about.is_file():
            raise InputError(f"{self.folder} holds no recording; make one with --record on chat, generate or serve")
        try:
            about = json.loads(self._about.read_bytes())
            if about["format"] == FORMAT and about["version"] == VERSION:
                return Identity.from_json(about["target"]), index(about["most_bytes"])
            newer = about["format"] == FORMAT
        except (KeyError, TypeError, ValueError, RecursionError):
            newer = False
        if newer:
            raise InputError(f"{self.folder} has format version {about['version']!r}; upgrade Foredraft to read it")
        raise InputError(f"{self._about} is damaged or not Foredraft's; restore it, or choose another folder")

    def require_target(self, target: Identity) -> None:
        if not (recorded := self.read_about()[0]).matches(target):
            raise InputError(
                f"{self.folder} holds the answers of the model {recorded.name!r}, and this one has other weights; "
                "give each model a folder of its own"
            )

    def shards(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob(_SHARDS))

    def new_shard(self) -> Path:
        return self.folder / f"answer-{time_ns():020}-{os.urandom(4).hex()}.safetensors"

    def shrink(self, most_bytes: int) -> None:
        """Delete the oldest answers until the others fit."""
        total, half_written = 0, self.folder.glob(f".????????.{_SHARDS}")  # by a process that was killed
        for path in sorted(
            [*self.shards(), *half_written], key=lambda path: path.name.rpartition("answer-")[2], reverse=True
        ):
            with suppress(FileNotFoundError):  # another process has deleted it
                if (total := total + path.stat().st_size) > most_bytes:
                    path.unlink()


class _Writer:
    """Keeps a recording within its bound. An answer that can't be written is dropped, and decoding goes on."""

    def __init__(self, recording: Recording, most_bytes: int) -> None:
        self._recording, self._most_bytes = recording, most_bytes
        self._free_bytes, self._warned = 0, False

    def add(self, answer: RecordedAnswer) -> None:
        data = Shard.of([answer]).to_bytes()
        if len(data) > self._most_bytes:
            return self._warn(f"it takes {len(data) / 1e6:.3g} MB, which is more than --record-mb")
        try:
            if len(data) > self._free_bytes:
                self._free_bytes = max(len(data), int(_FREED_AT_ONCE * self._most_bytes))
                self._recording.shrink(self._most_bytes - self._free_bytes)
            if not self._recording.folder.is_dir():
                return self._warn("the folder has been deleted")
            with atomic_write(self._recording.new_shard()) as temporary:
                temporary.write_bytes(data)
            self._free_bytes -= len(data)
        except OSError as error:
            self._warn(error.strerror or str(error))

    def _warn(self, reason: str) -> None:
        if not self._warned:
            logging.getLogger("foredraft").warning("an answer was not kept in %s: %s", self._recording.folder, reason)
        self._warned = True
