"""The flags that commands share, and their translation into the library's arguments."""

from __future__ import annotations

import gc
import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from foredraft.engine.errors import InputError
from foredraft.files.formats import FORMATS
from foredraft.files.paths import expanded

if TYPE_CHECKING:
    from foredraft.api.engine import Engine

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_LOAD = (
    "model",
    "revision",
    "subfolder",
    "draft",
    "budget",
    "backend",
    "device",
    "dtype",
    "threads",
    "trust_remote_code",
)
_SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "stop")


def count(least: int) -> Callable[[str], int]:
    """The argparse type of a whole number of `least` or more."""

    def parse(text: str) -> int:
        if not (text.isdecimal() and int(text) >= least):
            raise ArgumentTypeError(f"must be a whole number of {least} or more, not {text!r}")
        return int(text)

    return parse


def positive(text: str) -> float:
    """The argparse type of a number above 0."""
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"must be a number above 0, not {text!r}")


def budget(text: str) -> int | str:
    """The argparse type of a number of nodes, or of a plug-in's spec."""
    return text if ".py:" in text or text[:1].isalpha() else count(0)(text)


def add_model_options(parser: ArgumentParser, device: str = "cpu") -> None:
    add = parser.add_argument_group("model").add_argument
    names = "owner/model or owner/model-GGUF:Q4_K_M on Hugging Face, a folder or a GGUF file"
    add("--model", default=DEFAULT_MODEL, help=f"{names} (default: %(default)s)")
    add("--revision", help="the model's branch, tag or commit on Hugging Face (default: main)")
    add("--subfolder", metavar="FOLDER", help="the folder inside the repository that holds the model")
    add("--backend", default="auto", help="auto, native, transformers, static or onnx (default: auto)")
    add("--device", default=device, help="cpu, cuda, cuda:1, mps, ... (default: %(default)s)")
    add("--dtype", default="auto", help="auto, float32, bfloat16, float16, int8 or int4 (default: auto)")
    add("--threads", metavar="N", type=count(1), help="CPU threads (default: the cores that the process may use)")
    add("--trust-remote-code", action="store_true", help="run Python code that comes with the model")
    add(
        "--verbose",
        action="store_true",
        help="show why a backend was passed over, libraries' messages, tracebacks",
    )


def add_draft_options(parser: ArgumentParser, *, many: bool = False) -> None:
    """With `many`, the specs are in `args.drafts`, which is None if there are none."""
    add = parser.add_argument_group("drafting").add_argument
    specs = "auto, none, lookup, suffix, recycle, self, mtp, the name or folder of a draft model or head"
    specs += ", model:NAME, head:DIR or FILE.py:Class; + joins several"
    if many:
        text = f"the drafters to compare: {specs} (default: auto)"
        add("--draft", dest="drafts", metavar="SPEC", action="extend", nargs="+", help=text)
    else:
        add("--draft", metavar="SPEC", default="auto", help=f"{specs} (default: auto)")
    add(
        "--budget",
        metavar="N",
        type=budget,
        help="nodes to verify a step, or FILE.py:Class (default: measured)",
    )


def add_ignored_option(parser: ArgumentParser, flag: str, metavar: str) -> None:
    """Accept a shared flag that has no effect here, so that a script can pass the same flags to several commands."""
    parser.add_argument(flag, dest="ignored", metavar=metavar, help="has no effect on this command")


def add_sampling_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--max-new-tokens", metavar="N", type=count(0), default=256, help="the longest answer (default: %(default)s)")
    add("--temperature", metavar="T", type=float, default=0.0, help="above 0 to sample (default: 0, greedy)")
    add("--top-p", metavar="P", type=float, default=1.0, help="sample among the best tokens whose chances sum to P")
    add("--top-k", metavar="K", type=count(0), default=0, help="sample among the K best tokens")
    add("--min-p", metavar="P", type=float, default=0.0, help="drop tokens under P times as likely as the best")
    add("--repetition-penalty", metavar="R", type=float, default=1.0, help="above 1 to discourage tokens already seen")
    add("--seed", metavar="S", type=int, help="makes sampling repeat, whatever the drafter")
    add("--stop", metavar="TEXT", action="append", default=[], help="end the answer before TEXT; may be repeated")


def add_format_option(parser: ArgumentParser, flag: str = "--format", of: str = "the input") -> None:
    parser.add_argument(flag, choices=FORMATS, help=f"how to read {of} (default: by its suffix, or else its content)")


def add_color_option(parser: ArgumentParser) -> None:
    parser.add_argument("--color", action="store_true", help="colour each token by the drafter that guessed it")


def add_record_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("recording").add_argument
    add("--record", metavar="DIR", type=expanded, help="keep prompts and answers on disk, for `train --recorded`")
    text = "the most that they take; the oldest are deleted (default: as before, or 1000 for a new folder)"
    add("--record-mb", metavar="N", type=positive, help=text)


def check_record_options(args: Namespace) -> None:
    if args.record_mb and not args.record:
        raise InputError("--record-mb bounds a recording; add --record DIR")
    if args.record and getattr(args, "ray", None):
        raise InputError("--record keeps answers on this machine, and Ray's workers may run on others; leave out one")


def recording(engine: Engine, args: Namespace) -> Engine:
    """`engine`, which records its answers from now on if the flags say so."""
    if getattr(args, "record", None):
        from foredraft.lab.train.recording import record

        record(engine, args.record, int(args.record_mb * 1e6) if args.record_mb else None)
    return engine


def add_ray_option(parser: ArgumentParser) -> None:
    """`args.ray` is None, "local" or an address."""
    add = parser.add_argument_group("scale-out").add_argument
    add("--ray", metavar="ADDRESS", nargs="?", const="local", help="spread over a Ray cluster (default: a local one)")
    add(
        "--workers",
        metavar="N",
        type=count(1),
        help="Ray workers, each with an engine (default: by the cluster's size)",
    )


def check_ray_options(args: Namespace) -> None:
    if args.workers and not args.ray:
        raise InputError("--workers counts Ray's workers; add --ray")


def ray_hint(args: Namespace) -> str:
    """The end of the error for a missing positional argument, which `--ray` may have swallowed."""
    return f"; {args.ray!r} was taken as the address of --ray" if args.ray not in (None, "local") else ""


def load_options(args: Namespace) -> dict[str, Any]:
    """The keyword arguments of `foredraft.load` that the command has flags for, `model` included."""
    return {name: getattr(args, name) for name in _LOAD if name in args}


def load_engine(args: Namespace, **more: Any) -> Engine:
    # The torch backends import a million objects that all stay alive. At its usual pace, the garbage collector would
    # spend half a second looking through them.
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        from foredraft.api.engine import load

        return recording(load(**load_options(args), **more, progress=sys.stderr.isatty()), args)
    finally:
        gc.set_threshold(*usual)


def sampling_options(args: Namespace) -> dict[str, Any]:
    """Keyword arguments of `Engine.generate`: those of `Sampling`, `max_new_tokens` and `stop`."""
    return {name: getattr(args, name) for name in _SAMPLING}


def ray_options(args: Namespace) -> dict[str, Any]:
    """The keyword arguments of `ray_map`."""
    return {"workers": args.workers, "cpus": args.threads, "gpus": int(args.device.startswith("cuda"))}
