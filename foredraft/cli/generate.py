"""Answer a prompt, or a file of prompts.

The answer goes to standard output, and one line of counters to standard error.
"""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack, closing
from time import perf_counter
from typing import TYPE_CHECKING

from foredraft.cli import options
from foredraft.cli.answers import GeneratedAnswer, GenerateJob
from foredraft.cli.streaming import Palette, stream_answer
from foredraft.cli.terminal import counters_line, note, printable, progress, results_only, show
from foredraft.engine.counters import GenerationCounters
from foredraft.engine.errors import InputError
from foredraft.files.lines import read_text
from foredraft.files.prompts import PromptRow, read_prompts
from foredraft.files.writing import Journal

if TYPE_CHECKING:
    from foredraft.api.engine import Engine


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", metavar="PROMPT", nargs="?", help="the prompt; - reads it from standard input")
    add("--input", metavar="FILE", help="prompts as JSON Lines, a JSON array, CSV, or text with one a line")
    options.add_format_option(parser)
    add("--output", metavar="FILE", help="write JSON lines to FILE as they come; run again to resume")
    add("--json", action="store_true", help="print one JSON line a prompt, in input order")
    add("--raw", action="store_true", help="continue the text as it is, without the chat template")
    add("--batch-size", metavar="B", type=options.count(1), default=1, help="prompts at a time (default: 1)")
    add("--prediction", metavar="FILE", help="text that the answer is likely to repeat, to draft from")
    options.add_color_option(parser)
    options.add_sampling_options(parser)
    options.add_model_options(parser)
    options.add_draft_options(parser)
    options.add_record_options(parser)
    options.add_ray_option(parser)


def run(args: Namespace) -> None:
    _check(args)
    rows = _read_rows(args)
    prediction = None if args.prediction is None else read_text(args.prediction)
    settings = options.sampling_options(args) | {"raw": args.raw, "prediction": prediction}
    job = GenerateJob(options.load_options(args), settings, args.batch_size, args.input)
    with ExitStack() as stack:
        journal = None if args.output is None else stack.enter_context(Journal(args.output))
        done = job.count_answered(journal, rows) if journal else 0
        if done:
            note(f"{args.output} already has {done} of the {len(rows)} answers")
        if done == len(rows):
            return
        job.check()
        if args.color or not (args.input or args.json or args.output or args.ray):
            _stream(args, job, rows)
        else:
            _collect(args, job, rows[done:], done, journal, stack.enter_context(results_only()))


def _check(args: Namespace) -> None:
    if args.prompt is None and args.input is None:
        raise InputError(f"give a PROMPT or --input FILE{options.ray_hint(args)}")
    if args.prompt is not None and args.input is not None:
        raise InputError("give a PROMPT or --input FILE, not both")
    if args.color and (args.json or args.output or args.ray or args.batch_size > 1):
        raise InputError(
            "--color shows one answer at a time as text; leave out --json, --output, --ray and --batch-size"
        )
    options.check_ray_options(args)
    options.check_record_options(args)
    if args.output in ("", "-"):
        raise InputError("--output takes a file's name; --json prints the same lines to standard output")


def _read_rows(args: Namespace) -> list[PromptRow]:
    """Read every row now, so that a bad line is reported before any model is loaded."""
    if args.input is not None:
        return list(read_prompts(args.input, args.format))
    prompt = read_text("-").removesuffix("\n") if args.prompt == "-" else args.prompt
    if not (prompt if args.raw else prompt.strip()):
        raise InputError("the prompt is empty; give some text")
    return [PromptRow(1, 1, turns=[prompt])]


def _engine_for(args: Namespace, job: GenerateJob, rows: list[PromptRow]) -> Engine:
    """Load the model and check every prompt, so that one that is too long is refused before any is answered."""
    engine = options.load_engine(args)
    if len(rows) > 1:
        for row in progress(rows, desc="checking", unit=" prompts", delay=1):
            job.request(engine, row)
    return engine


def _stream(args: Namespace, job: GenerateJob, rows: list[PromptRow]) -> None:
    engine, palette = _engine_for(args, job, rows), Palette() if args.color else None
    for row in rows:
        if args.input:
            show(_heading(row))
        request = job.request(engine, row)
        with job.blaming(row):
            result = stream_answer(engine, request, palette)
        if palette:
            palette.show_legend()
        note(counters_line(result.counters, engine.backend.name, engine.backend_reason))


def _collect(
    args: Namespace,
    job: GenerateJob,
    rows: list[PromptRow],
    done: int,
    journal: Journal | None,
    write: Callable[[str], None],
) -> None:
    if args.ray:
        answers = job.answers_on_ray(args.ray, rows, **options.ray_options(args))
    else:
        answers = job.answers(_engine_for(args, job, rows), rows)
    totals, started = GenerationCounters(num_sequences=0), perf_counter()
    with closing(answers), progress(total=done + len(rows), initial=done, unit=" prompts") as bar:
        for row, answer in zip(rows, answers, strict=True):
            if journal:
                journal.append(answer.as_json(row) | {"fingerprint": job.fingerprint(row)})
            if args.json or not journal:
                with bar.external_write_mode():
                    write(f"{json.dumps(answer.as_json(row))}\n" if args.json else _as_text(row, answer))
            totals.add_sequence(answer.counters)
            totals.steps += answer.counters.steps
            totals.drafted += answer.counters.drafted
            totals.accepted += answer.counters.accepted
            bar.update()
    if journal or not args.json:
        seconds = perf_counter() - started  # batches and workers overlap, so times don't add up
        summary = counters_line(totals, answer.backend, answer.backend_reason, seconds)
        note(f"{len(rows)} answered in {seconds:.1f} s: {summary}")


def _heading(row: PromptRow) -> str:
    return f"[{printable(str(row.id))}]\n"


def _as_text(row: PromptRow, answer: GeneratedAnswer) -> str:
    return f"{_heading(row)}{printable(answer.text)}\n\n"
