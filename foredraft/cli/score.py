"""Score a file of sequences with a causal or a masked model, under shared contexts.

Each result is a JSON line on standard output, or goes to --output. Results are in input order, context by context.
"""

from __future__ import annotations

import json
import sys
import tempfile
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from foredraft.cli import options
from foredraft.cli.score_output import Result, open_output, tensor_prefix
from foredraft.cli.terminal import note, progress
from foredraft.engine.errors import InputError
from foredraft.files.lines import line_error
from foredraft.files.records import Record, read_records

FIELDS = ("log_probs", "logits", "token_embeddings", "mean_token_embeddings")
_SEQUENCE_COLUMNS = ("sequence", "seq", "mutated_sequence", "text", "prompt")
_CONTEXT_COLUMNS = ("context", *_SEQUENCE_COLUMNS)

# Rows are scored a window at a time, which keeps memory flat. Its results wait to be put in order.
_WINDOW, _WIDE_WINDOW = 256, 16


class Row(NamedTuple):
    line: int
    id: int | str
    sequence: str
    context: str | None = None
    context_id: int | str | None = None


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        metavar="FILE",
        nargs="?",
        help="sequences as text with one a line, JSON Lines, CSV or FASTA; - is stdin",
    )
    add("--input", metavar="FILE", help="the same as FILE")
    add("--contexts", metavar="FILE", help="score every sequence under each context in FILE, of the same formats")
    add("--output", metavar="FILE", help="a .jsonl or a .safetensors file (default: standard output)")
    add("--fields", type=_fields, default=["log_probs"], help=f"some of {','.join(FIELDS)} (default: log_probs)")
    add("--masked-only", action="store_true", help="keep only the positions that hold the model's mask token")
    add("--max-batch-tokens", metavar="N", type=options.count(1), default=65536, help="(default: %(default)s)")
    add("--autocast", action="store_true", help="compute in bfloat16, on the transformers backend")
    options.add_model_options(parser)
    options.add_ignored_option(parser, "--draft", "SPEC")
    options.add_ignored_option(parser, "--budget", "N")
    options.add_ray_option(parser)


def run(args: Namespace) -> None:
    path = _checked_input(args)
    contexts = _read_contexts(args.contexts) if args.contexts else {None: None}
    settings = {"fields_to_save": args.fields, "save_masked_positions_only": args.masked_only}
    job = _Job(path, options.load_options(args), settings | {"max_batch_tokens": args.max_batch_tokens}, args.autocast)
    size = _WIDE_WINDOW if {"logits", "token_embeddings"} & set(args.fields) else _WINDOW
    # The file is read once, so that a bad line is reported before a model loads, and stdin can serve many contexts.
    with tempfile.TemporaryFile("w+") as spool:
        total = _spool(path, spool, args) * len(contexts)
        windows = _scored(job, partial(_windows, spool, contexts, size), args)
        with open_output(args.output) as write, closing(windows), progress(total=total, unit=" sequences") as bar:
            for results in windows:
                with bar.external_write_mode(sys.stderr):
                    write(results)
                bar.update(len(results))
    if args.output:
        note(f"{total} results written to {args.output}")


@dataclass(frozen=True)
class _Job:
    """All that a worker needs, in a form that Ray can send."""

    path: str
    loading: dict[str, Any]
    settings: dict[str, Any]
    autocast: bool

    def predictor(self, **loading: Any) -> Any:
        from foredraft.api.predictor import Predictor
        from foredraft.api.predictor.kinds import load_for_scoring

        model, tokenizer = load_for_scoring(**self.loading | loading, autocast=self.autocast)
        return Predictor(model, tokenizer, **self.settings, autocast=self.autocast)

    def worker(self) -> Callable[[list[Row]], list[Result]]:
        from foredraft.api.cluster import worker_threads

        return partial(self.score, self.predictor(threads=worker_threads()))

    def check(self, predictor: Any, rows: list[Row]) -> None:
        from foredraft.api.predictor.batching import SequenceError

        try:
            predictor.batch_sequences([(row.context, row.sequence) for row in rows])
        except SequenceError as error:
            row = rows[error.index]
            raise line_error(self.path, row.line, error.about(row.id, row.context_id)) from None

    def score(self, predictor: Any, rows: list[Row], *, checked: bool = False) -> list[Result]:
        if not checked:
            self.check(predictor, rows)
        names = [{"id": row.id, "context_id": row.context_id} for row in rows]
        return [
            Result(each["id"], each["context_id"], {field: each[field].numpy() for field in predictor.fields_to_save})
            for each in predictor.predict_batch([(row.context, row.sequence) for row in rows], names)
        ]


def _scored(
    job: _Job, windows: Callable[[], Iterator[list[Row]]], args: Namespace
) -> Generator[list[Result], None, None]:
    if args.ray:
        from foredraft.api.cluster import ray_map

        yield from ray_map(args.ray, job.worker, windows(), **options.ray_options(args))
        return
    predictor = job.predictor(progress=sys.stderr.isatty())
    for rows in windows():  # refuse now, not hours from now
        job.check(predictor, rows)
    for rows in windows():
        yield job.score(predictor, rows, checked=True)


def _windows(spool: IO[str], contexts: dict[Any, Any], size: int) -> Iterator[list[Row]]:
    for name, context in contexts.items():
        spool.seek(0)
        while rows := [Row(*json.loads(line)) for line in islice(spool, size)]:
            yield rows if context is None else [row._replace(context=context, context_id=name) for row in rows]


def _spool(path: str, spool: IO[str], args: Namespace) -> int:
    """Write each checked row as a line, and count them."""
    count, lines = 0, dict[str, int]()
    for record in read_records(path, (*_SEQUENCE_COLUMNS, "context", "context_id", "id", "name")):
        context = _text(record, ("context",)) if record.values.get("context") not in (None, "") else None
        if context and args.contexts:
            raise record.error("the row has a context of its own; leave out that column or --contexts")
        context_id = _id(record, ("context_id",), None) if context else None
        row = Row(
            record.line, _id(record, ("id", "name"), count), _text(record, _SEQUENCE_COLUMNS), context, context_id
        )
        if str(args.output).lower().endswith(".safetensors"):
            if (name := tensor_prefix(row.id, row.context_id)) in lines:
                raise record.error(f"id {row.id!r} is on line {lines[name]} too; ids name the tensors, so must differ")
            lines[name] = record.line
        spool.write(json.dumps(row) + "\n")
        count += 1
    return count


def _read_contexts(path: str) -> dict[Any, Any]:
    contexts: dict[Any, str] = {}
    names: set[str] = set()
    for record in read_records(path, (*_CONTEXT_COLUMNS, "context_id", "id", "name")):
        name = _id(record, ("context_id", "id", "name"), len(contexts))
        if str(name) in names:
            raise record.error(f"an earlier context has the id {name!r} too; give each its own")
        names.add(str(name))
        contexts[name] = _text(record, _CONTEXT_COLUMNS)
    return contexts


def _text(record: Record, columns: tuple[str, ...]) -> str:
    column = next((column for column in columns if column in record.values), None)
    if column is None:
        raise record.error(f"no {columns[0]} here; name its column or key one of {', '.join(columns)}")
    if not isinstance(text := record.values[column], str) or not text:
        raise record.error(f"{column} must be text that is not empty, not {json.dumps(text):.40}")
    return text


def _id(record: Record, columns: tuple[str, ...], default: int | None) -> Any:
    name = next((record.values[each] for each in columns if record.values.get(each) not in (None, "")), default)
    if name is not None and type(name) not in (int, str):
        raise record.error(f"an id must be text or a whole number, not {json.dumps(name):.40}")
    return name


def _checked_input(args: Namespace) -> str:
    if (args.file is None) == (args.input is None):
        raise InputError(f"give the sequences once, as FILE or --input FILE{options.ray_hint(args)}")
    path = args.input if args.file is None else args.file
    if path == args.contexts == "-":
        raise InputError("standard input can hold the sequences or the contexts, not both")
    options.check_ray_options(args)
    if args.output and Path(args.output).expanduser().resolve() in [
        Path(each).expanduser().resolve() for each in (path, args.contexts) if each
    ]:
        raise InputError(f"--output {args.output} would write over an input; choose another file")
    return path


def _fields(text: str) -> list[str]:
    fields = list(dict.fromkeys(field.strip() for field in text.split(",")))
    if not set(fields) <= set(FIELDS):
        raise ArgumentTypeError(f"must be some of {','.join(FIELDS)}, not {text!r}")
    return fields
