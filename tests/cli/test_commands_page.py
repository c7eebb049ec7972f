"""docs/commands.md: its examples run, and it names every flag."""

import re
import shlex
import sys
from argparse import ArgumentParser
from pathlib import Path

import pytest

from foredraft.cli import chat, generate
from tests.cli.running import invoke

PAGE = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
EXAMPLES = [
    pytest.param(line, marks=[pytest.mark.slow] * ("--ray" in line))
    for line in re.findall(r"^foredraft (.+)$", PAGE, re.MULTILINE)
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_runs(example, capsys, monkeypatch, tiny_folder, tmp_path):
    if "--ray" in example:
        pytest.importorskip("ray")
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("One\nTwo\n")
    with open("prompts.txt") as typed:
        monkeypatch.setattr(sys, "stdin", typed)
        run = invoke(capsys, *shlex.split(example), "--model", tiny_folder, "--max-new-tokens", 8)
    assert run.status == 0, run.err
    assert run.out or Path("answers.jsonl").read_text().count("\n") == 2


@pytest.mark.parametrize("command", [generate, chat])
def test_every_flag_is_described(command):
    parser = ArgumentParser(add_help=False)
    command.add_arguments(parser)
    assert set(re.findall(r"--[a-z-]+", parser.format_usage())) - set(re.findall(r"`(--[a-z-]+)", PAGE)) == set()
