"""Talk with a model in the terminal.

Type /help there for its commands. Ctrl-C ends an answer, and Ctrl-D leaves.
"""

from __future__ import annotations

import json
import re
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from foredraft.cli import options
from foredraft.cli.streaming import Palette, stream_answer
from foredraft.cli.terminal import counters_line, note, show
from foredraft.engine.errors import InputError
from foredraft.files.lines import read_lines, read_text

if TYPE_CHECKING:
    from foredraft.api.engine import Engine, Options

Messages = list[dict[str, str]]

_HELP = (
    "/help            show this list",
    "/reset           forget the conversation",
    "/exit or Ctrl-D  leave",
    "Ctrl-C           end an answer",
    "//word           send a message that starts with /word",
    "\\ at the end     continue the message on the next line",
)
_COMMAND = re.compile(r"\s*(/+)[\w?]+(\s|$)")  # a path such as /usr/bin and a `// comment` are ordinary text


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    options.add_color_option(parser)
    options.add_sampling_options(parser)
    options.add_model_options(parser)
    options.add_draft_options(parser)
    options.add_record_options(parser)
    add = add_chat_options(parser)
    add("--reasoning-effort", metavar="LEVEL", help="none, low, medium or high, for a model that reasons")
    add("--chat-template-kwargs", metavar="JSON", type=_json_object, help="more variables for the chat template")
    # None tells a flag that is left out, which --model-sampling may fill in.
    parser.set_defaults(
        max_new_tokens=1024, temperature=None, top_k=None, top_p=None, min_p=None, repetition_penalty=None
    )


def add_chat_options(parser: ArgumentParser) -> Callable[..., object]:
    """The flags that `serve` has too. It returns what adds another to their group."""
    add = parser.add_argument_group("chat").add_argument
    add("--chat-template", metavar="FILE", help="a Jinja template to use in place of the model's")
    add("--model-sampling", action="store_true", help="take sampling defaults from the model's generation config")
    return add


def chat_template(args: Namespace) -> str | None:
    return None if args.chat_template is None else read_text(args.chat_template)


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ArgumentTypeError(f'must be a JSON object such as {{"enable_thinking": false}}, not {text!r}')


def run(args: Namespace) -> int:
    from foredraft.api.engine import Options

    options.check_record_options(args)
    given = {name: value for name, value in options.sampling_options(args).items() if value is not None}
    given |= {"reasoning_effort": args.reasoning_effort, "chat_template_kwargs": args.chat_template_kwargs}
    given["split_reasoning"] = not args.color  # colours show the drafts of the text as the model wrote it
    settings = Options(**given)
    engine, palette = options.load_engine(args, chat_template=chat_template(args)), Palette() if args.color else None
    if args.model_sampling:
        settings = Options(**engine.sampling_defaults | given)
    if not (engine.target.vocabulary and engine.target.vocabulary.has_chat_template):
        raise InputError(f"{args.model} has no chat template; use an instruct model, or `foredraft generate`")
    system = [{"role": "system", "content": args.system}] if args.system else []
    history: Messages = []
    refused = False
    for text in _user_turns():
        if text.strip() == "/reset":
            history = []
            note("the conversation is forgotten")
            continue
        if text.strip() in ("/help", "/?"):
            for line in _HELP:
                note(line)
            continue
        try:
            turns = _latest_that_fit(engine, system, [*history, _user_message(text)], settings)
            request = engine.request(system + turns, settings)
        except InputError as error:  # refuse this message, and keep the conversation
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


def _user_message(text: str) -> dict[str, str]:
    """Refuse what looks like a command, unless an extra slash says that it is meant for the model."""
    if command := _COMMAND.match(text):
        if command[1] == "/":
            typed = text.strip()[:40]
            raise InputError(f"{typed!r} is not a command; /help lists them, and a second / sends it to the model")
        text = text.replace("/", "", 1)
    return {"role": "user", "content": text}


def _latest_that_fit(engine: Engine, system: Messages, turns: Messages, settings: Options) -> Messages:
    """The latest turns that leave room for an answer, and always the last."""
    limit = engine.backend.context_limit
    longest_prompt = limit - min(settings.max_new_tokens, limit // 4)
    while len(turns) > 1 and len(engine.builder.encode(system + turns, settings)[0]) > longest_prompt:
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
    note("/help lists the commands. Ctrl-C ends an answer, and Ctrl-D leaves.")
    while True:
        try:
            yield input("... " if unfinished else ">>> ")
        except KeyboardInterrupt:  # don't leave: it was often meant for an answer that had just ended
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
