"""Fill a table for the recycle drafter from the model's own text."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from foredraft.cli.options import add_model_options, count, load_options
from foredraft.cli.terminal import printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="FILE", type=Path, required=True, help="the table; one that exists is added to"
    )
    parser.add_argument("--input", metavar="FILE", help="prompts to answer (default: the model invents them)")
    parser.add_argument("--tokens", metavar="N", type=count(1), default=100_000, help="to write (default: %(default)s)")
    add_model_options(parser)


def run(args: Namespace) -> None:
    from foredraft.lab.own_text import read_unanswered
    from foredraft.lab.warm import warm

    out, prompts = args.out.expanduser(), read_unanswered(args.input) if args.input else []
    contexts = warm(load_options(args), out, args.tokens, prompts, progress=sys.stderr.isatty())
    print(printable(f'{contexts} contexts. Use them with --draft "auto[table={out}]" or "recycle[table={out}]".'))
