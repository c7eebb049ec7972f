import json

import pytest

from foredraft.lab import warm as lab_warm
from tests.cli.running import invoke


@pytest.fixture
def warm(capsys, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def warm(*rows, out="table"):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return invoke(capsys, "warm", "--model", tiny_folder, "--input", "rows.jsonl", f"--out={out}", "--tokens", 1)

    return warm


def test_the_model_writes_the_answer_that_ends_a_conversation(warm, monkeypatch):
    asked = []
    monkeypatch.setattr(lab_warm, "own_text", lambda engine, prompts, seed: asked.extend(prompts) or ())
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert warm({"messages": messages}, "c").status == 0
    assert asked == [messages[:1], "c"]


def test_a_bad_prompt_is_named_before_any_text_is_written(warm, tmp_path):
    run = warm("Fine", "x" * 600)
    assert run.status == 2 and "prompt 2: " in run.last
    assert not (tmp_path / "table").exists()


def test_a_table_under_the_home_folder_is_added_to(warm, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    first = warm("Hello", out="~/table").out
    monkeypatch.setattr(lab_warm, "own_text", lambda engine, prompts, seed: ())
    assert warm("Hello", out="~/table").out == first and not first.startswith("0 ")
