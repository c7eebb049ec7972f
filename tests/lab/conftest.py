import json

import pytest

from foredraft.cli.main import main

QUESTIONS = [
    {"question_id": 81, "category": "writing", "turns": ["ab ab ab ab ab", "and cd cd cd"]},
    {"question_id": 82, "category": "coding", "turns": ["x = x + x + x"]},
    {"question_id": 83, "category": "math_reasoning", "turns": ["1 2 1 2 1 2"], "prediction": "1 2 3"},
    {"question_id": 84, "category": "math_reasoning", "turns": ["three and four"]},
]


class Lab:
    """Runs the commands on the tiny model, in a folder of its own."""

    def __init__(self, model, folder):
        self.model, self.folder, self.out = model, folder, folder / "out"
        self.ask(QUESTIONS)

    def ask(self, questions):
        self.input = self.folder / "questions.jsonl"
        self.input.write_text("".join(json.dumps(question) + "\n" for question in questions))

    def command(self, *flags):
        files = ["--model", self.model, "--input", str(self.input), "--out", str(self.out)]
        return ["bench", *files, "--max-new-tokens", "24", *flags]

    def bench(self, *flags, status=0):
        assert main(self.command(*flags)) == status
        return json.loads((self.out / "results.json").read_text()) if status < 2 else None

    def replay(self, *flags):
        assert main(["replay", str(self.out), "--out", str(self.folder), *flags]) == 0
        return json.loads((self.folder / "replay.json").read_text())

    def lines(self, name):
        return [json.loads(line) for line in (self.out / name).read_text().splitlines()]

    def plugin(self, source):
        """The spec of the class `Mine` in `source`."""
        (self.folder / "mine.py").write_text(f"from foredraft import *\n{source}")
        return f"{self.folder}/mine.py:Mine"

    @staticmethod
    def counts(results):
        """The figures that no clock affects."""
        names = ("side", "task", "tokens", "steps", "drafted", "accepted", "tokens_per_step", "acceptance_by_depth")
        return [[row[name] for name in names] for row in results["summary"]]


@pytest.fixture
def lab(tiny_folder, tmp_path):
    return Lab(tiny_folder, tmp_path)
