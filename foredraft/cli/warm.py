"""Fill a table for the recycle drafter from the model's own text."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from foredraft.cli.options import add_ignored_option, add_model_options, count, load_options
from foredraft.cli.terminal import printable
from foredraft.files.paths import expanded


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="FILE", type=Path, required=True, help="the table; one that exists is added to")
    add("--input", metavar="FILE", help="prompts to answer (default: the model invents them)")
    add("--tokens", metavar="N", type=count(1), default=100_000, help="to write (default: %(default)s)")
    add("--budget", metavar="N", type=count(0), help="nodes to verify, and learn from, a step (default: 0)")
    add_ignored_option(parser, "--draft", "SPEC")
    add_model_options(parser)


def run(args: Namespace) -> None:
    from foredraft.lab.own_text import read_unanswered
    from foredraft.lab.warm import warm

    out, prompts = expanded(args.out), read_unanswered(args.input) if args.input else []
    contexts = warm(load_options(args), out, args.tokens, prompts, progress=sys.stderr.isatty())
    print(printable(f'{contexts} contexts. Use them with --draft "auto[table={out}]" or "recycle[table={out}]".'))
