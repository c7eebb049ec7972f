"""The examples of the lab's two pages run, on the tiny model."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from foredraft.cli.main import main

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_tutorials_drafter_is_the_short_example_and_its_code_runs():
    code, namespace = blocks("writing-a-drafter.md", "python"), {}
    assert code[0] == (ROOT / "examples" / "bigram_drafter.py").read_text()
    assert len(code[0].splitlines()) < 30
    for block in code:
        exec(block, namespace)
    assert namespace["counters"].tokens_per_step > 2


@pytest.mark.parametrize("page", ["lab.md", "writing-a-drafter.md"])
def test_the_commands_run(page, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for line in "".join(blocks(page, "sh")).splitlines():
        _, *words = shlex.split(re.sub(r"HuggingFaceTB/[\w.-]+", tiny_folder, line))
        small = ["--model", tiny_folder, "--limit", "1", "--max-new-tokens", "6"] if words[0] == "bench" else []
        assert main(words + small) == 0, line
