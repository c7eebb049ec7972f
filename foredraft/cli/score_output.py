"""Writes the results of `foredraft score` as they come, as JSON Lines or as one safetensors file."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from foredraft.cli.terminal import note, results_only
from foredraft.engine.errors import InputError
from foredraft.files.paths import expanded
from foredraft.files.writing import Journal, naming

VERSION = 1
_LARGEST_HEADER = 99_000_000  # readers of safetensors refuse one of over 100 MB
_FRAME = 16  # the most bytes round a header's entries: its length, its last brace and padding
_BLOCK = 1 << 24


class Result(NamedTuple):
    id: int | str
    context_id: int | str | None
    fields: dict[str, Any]  # float32 NumPy arrays


Write = Callable[[list[Result]], None]


@contextmanager
def open_output(path: str | None) -> Iterator[Write]:
    """Results gather in PATH.partial, and PATH changes only when all is done. A run that fails leaves both."""
    if path is None:
        with results_only() as show:
            yield lambda results: show("".join(f"{json.dumps(_json_row(result))}\n" for result in results))
        return
    target = expanded(path)
    if target.suffix.lower() not in (".jsonl", ".ndjson", ".json", ".safetensors") or target.is_dir():
        raise InputError(f"--output must name a .jsonl or a .safetensors file, not {path!r}")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.partial")
    try:
        partial.touch(exist_ok=False)
    except FileExistsError:
        raise InputError(f"{partial} is from a run that is unfinished or still going; move or delete it") from None
    try:
        with (_tensors if target.suffix.lower() == ".safetensors" else _lines)(partial) as write:
            yield write
    except BaseException:
        if partial.stat().st_size:
            note(f"the results so far are in {partial}")
        else:
            partial.unlink()
        raise
    partial.replace(target)


def tensor_prefix(name: int | str, context_id: int | str | None) -> str:
    """`ID/` or `CONTEXT_ID/ID/`. A slash or a percent sign in an id is escaped as in a URL, so no two names meet."""
    parts = [name] if context_id is None else [context_id, name]
    return "".join(str(part).replace("%", "%25").replace("/", "%2F") + "/" for part in parts)


@contextmanager
def _lines(path: Path) -> Iterator[Write]:
    def write(results: list[Result]) -> None:
        for result in results:
            journal.append(_json_row(result))

    with Journal(path) as journal:
        yield write


def _json_row(result: Result) -> dict[str, Any]:
    import numpy as np

    def plain(array: Any) -> Any:  # JSON has no NaN or infinity
        finite = np.isfinite(array)
        return (array if finite.all() else np.where(finite, array, np.array(None))).tolist()

    line = {"version": VERSION, "id": result.id, "context_id": result.context_id}
    if "log_probs" in result.fields:
        line["total_log_prob"] = plain(result.fields["log_probs"].sum(dtype="float64"))
    return line | {field: plain(array) for field, array in result.fields.items()}


@contextmanager
def _tensors(path: Path) -> Iterator[Write]:
    """The safetensors library needs every tensor in memory, so here the data goes first and the header last.

    The file is always long enough for both, so that it can be finished on a full disk.
    """
    header = bytearray(f'{{"__metadata__":{{"format":"pt","version":"{VERSION}"}}'.encode())
    kept = 0, 0  # bytes of the header and of the data, after the last write that succeeded

    def write(results: list[Result]) -> None:
        nonlocal kept
        with naming(path), path.open("rb+") as file:
            size = file.seek(kept[1])
            for result in results:
                for field, array in result.fields.items():
                    name = tensor_prefix(result.id, result.context_id) + field
                    entry = {"dtype": "F32", "shape": array.shape, "data_offsets": [size, size + array.nbytes]}
                    header.extend(f",{json.dumps(name)}:{json.dumps(entry)}".encode())
                    size += file.write(array.astype("<f4").tobytes())
            if len(header) > _LARGEST_HEADER:
                raise InputError("too many results for one safetensors file; split the input, or write JSON Lines")
            file.write(bytes(max(size + len(header) + _FRAME - file.seek(0, os.SEEK_END), 0)))
        kept = len(header), size

    try:
        yield write
    finally:
        finished = False
        try:
            if kept[0]:
                whole = header[: kept[0]] + b"}" + b" " * (-(kept[0] + 1) % 8)
                _put_in_front(path, len(whole).to_bytes(8, "little") + whole, kept[1])
                finished = True
        finally:
            if not finished:  # data without its header is no result
                os.truncate(path, 0)


def _put_in_front(path: Path, front: bytes, size: int) -> None:
    """Make a file `front`, then its first `size` bytes, without a second copy on the disk."""
    with naming(path), path.open("rb+") as file:
        for start in reversed(range(0, size, _BLOCK)):
            file.seek(start)
            block = file.read(min(_BLOCK, size - start))
            file.seek(start + len(front))
            file.write(block)
        file.seek(0)
        file.write(front)
        file.truncate(len(front) + size)
        os.fsync(file.fileno())
