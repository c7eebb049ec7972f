"""Talk with a model in the terminal.

Ctrl-C ends an answer. /reset forgets the conversation, and /exit or Ctrl-D leaves.
A line that ends in a backslash goes on to the next.
"""

from __future__ import annotations

import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from foredraft.cli import options
from foredraft.cli.streaming import Palette, stream_answer
from foredraft.cli.terminal import counters_line, note, show
from foredraft.engine.errors import InputError
from foredraft.files.lines import read_lines

if TYPE_CHECKING:
    from foredraft.api.engine import Engine

Messages = list[dict[str, str]]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    options.add_color_option(parser)
    options.add_sampling_options(parser)
    options.add_model_options(parser)
    options.add_draft_options(parser)
    parser.set_defaults(max_new_tokens=1024)


@options.quick_start()
def run(args: Namespace) -> int:
    from foredraft.api.engine import Options

    settings = Options(**options.sampling_options(args))
    engine, palette = options.load_engine(args), Palette() if args.color else None
    if not engine.tokenizer.chat_template:
        raise InputError(f"{args.model} has no chat template; use an instruct model, or `foredraft generate`")
    system = [{"role": "system", "content": args.system}] if args.system else []
    history: Messages = []
    refused = False
    for text in _user_turns():
        if text.strip() == "/reset":
            history = []
            note("the conversation is forgotten")
            continue
        try:
            turns = _that_fit(engine, system, [*history, {"role": "user", "content": text}], settings.max_new_tokens)
            request = engine.request(system + turns, settings)
        except InputError as error:  # one bad message must not cost the conversation
            note(f"foredraft: error: {error}")
            refused = True
            continue
        if forgotten := (len(history) + 1 - len(turns)) // 2:
            note(f"the context is full: forgot the oldest {forgotten} of {len(history) // 2} exchanges")
        with _catching_interrupt() as interrupted:
            result = stream_answer(engine, request, palette, interrupted)
        history = [*turns, {"role": "assistant", "content": result.text}]
        if palette:
            palette.show_legend()
        cut = "interrupted: " if result.finish_reason == "cancelled" else ""
        note(cut + counters_line(result.counters, engine.backend.name, engine.backend_reason))
    return 2 if refused and not sys.stdin.isatty() else 0


def _that_fit(engine: Engine, system: Messages, turns: Messages, max_new_tokens: int) -> Messages:
    """The latest turns that leave room for an answer, and always the last."""
    from foredraft.api.prompts import encode

    limit = engine.backend.context_limit
    room = limit - min(max_new_tokens, limit // 4)
    while len(turns) > 1 and len(encode(system + turns, engine.tokenizer)[0]) > room:
        turns = turns[2:]
    return turns


def _user_turns() -> Iterator[str]:
    parts: list[str] = []
    for line in _typed_lines(parts) if sys.stdin.isatty() else (line.rstrip("\n") for _, line in read_lines("-")):
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            text = "\n".join(parts)
            parts.clear()
            if text.strip() in ("/exit", "/quit"):
                return
            if text.strip():
                yield text
    if "".join(parts).strip():
        yield "\n".join(parts)


def _typed_lines(unfinished: list[str]) -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)
    note("Ctrl-C ends an answer, /reset forgets the conversation, /exit or Ctrl-D leaves.")
    while True:
        try:
            yield input("... " if unfinished else ">>> ")
        except KeyboardInterrupt:  # often one that just missed an answer's end
            unfinished.clear()
            show("\n")
            note("/exit or Ctrl-D leaves")
        except UnicodeDecodeError:
            note("foredraft: error: that line is not valid text in this terminal's encoding; type it again")
        except EOFError:
            show("\n")
            return


@contextmanager
def _catching_interrupt() -> Iterator[Callable[[], bool]]:
    """Make Ctrl-C a flag to read between steps: an exception inside one could leave a drafter half updated."""
    presses: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: presses.append(number))
    try:
        yield lambda: bool(presses)
    finally:
        signal.signal(signal.SIGINT, previous)
