"""Train a draft head for a model, from the model's own text or from a recording of its use.

Run it again to go on after a kill, or with more minutes to improve the head.
"""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from foredraft.cli.options import add_format_option, add_model_options, load_options, positive
from foredraft.cli.terminal import note, printable
from foredraft.files.paths import expanded
from foredraft.files.prompts import read_unanswered


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", type=Path, required=True, help="the head's folder")
    text = parser.add_mutually_exclusive_group().add_argument
    text("--input", metavar="FILE", help="prompts to answer (default: the model invents them)")
    text("--recorded", metavar="DIR", type=expanded, help="learn from the answers that --record kept, and write none")
    add_format_option(parser)
    minutes = "in all, earlier runs included; with --recorded, for each round (default: 30)"
    add("--minutes", metavar="N", type=positive, default=30, help=minutes)
    add("--max-text-mb", metavar="N", type=positive, default=4000, help="disk for the model's text (default: 4000)")
    add_model_options(parser, device="auto")


def run(args: Namespace) -> None:
    from tqdm import tqdm

    from foredraft.candidates.head.finding import register_head
    from foredraft.lab.train.run import train

    def report(seconds: float, acceptance: list[float]) -> None:
        with tqdm.external_write_mode(sys.stderr):
            note(f"after {seconds / 60:.1f} minutes of learning: {_described(acceptance)}")

    prompts = read_unanswered(args.input, args.format) if args.input else []
    out, limits = expanded(args.out), {"minutes": args.minutes, "max_text_mb": args.max_text_mb}
    acceptance = train(
        load_options(args), out, prompts, **limits, recorded=args.recorded, progress=sys.stderr.isatty(), report=report
    )
    if acceptance is None:
        return
    try:
        register_head(out)
        use = f'--draft auto now uses it for this model, and --draft "head:{out}" uses it alone'
    except OSError as error:
        use = f'No link to it could be left for auto ({error.strerror}); use --draft "auto[head={out}]"'
    print(printable(f"The head is in {out}: {_described(acceptance)}.\n{use}."))


def _described(acceptance: list[float]) -> str:
    first, *deeper = (f"{share:.1%}" for share in acceptance)
    return f"held-out acceptance {first}, then {' and '.join(deeper)} deeper"
