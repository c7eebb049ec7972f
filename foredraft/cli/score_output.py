"""Writes the results of `foredraft score` as they come, as JSON Lines or as one safetensors file."""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import IO, Any, NamedTuple

from foredraft.cli.terminal import note
from foredraft.engine.errors import InputError
from foredraft.files.writing import atomic_write

VERSION = 1
_LARGEST_HEADER = 99_000_000  # readers of safetensors refuse one of over 100 MB


class Result(NamedTuple):
    id: int | str
    context_id: int | str | None
    fields: dict[str, Any]  # float32 NumPy arrays


Write = Callable[[list[Result]], None]


@contextmanager
def open_output(path: str | None) -> Iterator[Write]:
    """Results gather in PATH.partial, and PATH changes only when all is done. A run that fails leaves both."""
    if path in (None, "-"):
        # Ray prints its own warnings to standard output, from a thread; they must not land among the results.
        stream = sys.stdout
        with redirect_stdout(sys.stderr):
            yield lambda results: print("".join(map(_json_line, results)), end="", file=stream, flush=True)
        return
    target = Path(str(path)).expanduser()
    if target.suffix.lower() not in (".jsonl", ".ndjson", ".json", ".safetensors") or target.is_dir():
        raise InputError(f"--output must name a .jsonl or a .safetensors file, not {path!r}")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.partial")
    try:
        file = partial.open("xb+")
    except FileExistsError:
        raise InputError(f"{partial} is from a run that is unfinished or still going; move or delete it") from None
    try:
        with file, (_tensors if target.suffix.lower() == ".safetensors" else _lines)(file, partial) as write:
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
def _lines(file: IO[bytes], path: Path) -> Iterator[Write]:
    def write(results: list[Result]) -> None:
        file.writelines(_json_line(result).encode() for result in results)
        file.flush()

    yield write


def _json_line(result: Result) -> str:
    import numpy as np

    def plain(array: Any) -> Any:  # JSON has no NaN or infinity
        finite = np.isfinite(array)
        return (array if finite.all() else np.where(finite, array, np.array(None))).tolist()

    line = {"version": VERSION, "id": result.id, "context_id": result.context_id}
    if "log_probs" in result.fields:
        line["total_log_prob"] = plain(result.fields["log_probs"].sum(dtype="float64"))
    return json.dumps(line | {field: plain(array) for field, array in result.fields.items()}) + "\n"


@contextmanager
def _tensors(file: IO[bytes], path: Path) -> Iterator[Write]:
    """The safetensors library needs every tensor in memory, so here the data goes first and the header last."""
    header = bytearray(f'{{"__metadata__":{{"format":"pt","version":"{VERSION}"}}'.encode())
    size = 0  # of the data that the header describes

    def write(results: list[Result]) -> None:
        nonlocal size
        for result in results:
            if len(header) > _LARGEST_HEADER:
                raise InputError("too many results for one safetensors file; split the input, or write JSON Lines")
            for field, array in result.fields.items():
                name = tensor_prefix(result.id, result.context_id) + field
                entry = {"dtype": "F32", "shape": array.shape, "data_offsets": [size, size + array.nbytes]}
                file.write(array.astype("<f4").tobytes())
                header.extend(f",{json.dumps(name)}:{json.dumps(entry)}".encode())
                size += array.nbytes

    try:
        yield write
    finally:
        if header.endswith(b"]}"):  # it names a tensor
            header.extend(b"}" + b" " * (-(len(header) + 1) % 8))
            file.truncate(size)
            file.seek(0)
            with atomic_write(path) as temporary, temporary.open("wb") as whole:
                whole.write(len(header).to_bytes(8, "little") + header)
                shutil.copyfileobj(file, whole)
                file.close()  # Windows can't replace a file that is open
