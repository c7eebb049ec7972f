"""Score drafters on the traces that `bench` recorded, with no target model.

At a fixed budget, tokens per step equal a live run's, unless the drafter reads the target's logits,
as `recycle` does. Speeds are predicted from the recorded cost curve.
"""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from foredraft.cli.bench import DEFAULT_OUT, add_comparison_options
from foredraft.cli.options import count
from foredraft.cli.terminal import printable, show


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "traces", nargs="?", default=DEFAULT_OUT, help="a folder of `bench`, or its traces.jsonl (default: %(default)s)"
    )
    add("--input", metavar="TRACES", help="the same, as a flag")
    add("--draft", metavar="SPEC", action="extend", nargs="+", help="the drafters to score (default: lookup)")
    add("--budget", metavar="N", type=count(0), help="nodes to verify a step (default: by the recorded cost)")
    add("--out", metavar="DIR", help="write replay.json and replay.csv there")
    add_comparison_options(parser)


def run(args: Namespace) -> None:
    from foredraft.lab.replay import replay
    from foredraft.lab.results import write_summary
    from foredraft.lab.sides import make_sides
    from foredraft.lab.table import format_table

    sides = make_sides(args.draft or ["lookup"], args.budget, args.sweep)
    results = replay(args.input or args.traces, sides, warm=args.warm, progress=sys.stderr.isatty())
    lines = [
        f"{results['traces']} traces of {results['model']}, {'warm' if args.warm else 'cold'}.",
        "Speeds are predicted: the recorded cost of each pass, plus the drafter's time here.",
        "",
        format_table(results["summary"], predicted=True),
        "",
    ]
    for side in results["sides"][1:]:
        verdict = f"rough, because {'; '.join(side['rough'])}" if side["rough"] else "exact"
        lines.append(f"{side['label']}: tokens per step are {verdict}.")
    show(printable("\n".join([*lines, ""])))
    if args.out:
        write_summary(Path(args.out, "replay.json"), results)
