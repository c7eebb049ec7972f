"""Files that the release wrote still open, whole, and work that it began can go on."""

import json
import shutil
from array import array
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import foredraft
from foredraft.candidates.head.file import VERSION as HEAD_VERSION
from foredraft.candidates.head.file import HeadConfig, load_weights
from foredraft.candidates.head.step import cell_step
from foredraft.models.head_cell import FEATURES, CellInput
from tests.release.released import BENCH, GENERATE, PROMPT, REPLAY, SCORE, STORED, TRAIN, json_lines, run, stored

GREEDY = stored("tokens.json")["llama"]["greedy"]
COUNTS = ["side", "task", "answers", "tokens", "steps", "drafted", "accepted"]


def drafted(draft):
    """The counters of the greedy answer, whose tokens no drafter may change."""
    result = foredraft.load("llama", draft=draft, budget=4).generate(PROMPT, max_new_tokens=8, end_tokens=[])
    assert result.tokens == GREEDY[:8]
    return result.counters


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def includes(new, old):
    """Whether JSON data holds all of `old`. Objects may have gained keys."""
    if isinstance(old, dict):
        return all(key in new and includes(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(includes, new, old))
    return new == (pytest.approx(old, rel=1e-4, abs=1e-4) if isinstance(old, float) else old)


def move_to_this_machine(folder):
    """A bench refuses another processor's journal, so the stored one is made to name this processor."""
    run(BENCH, "--out", "here", "--limit", 1)
    machine, journal = read("here/results.json")["machine"], Path(folder, "journal.jsonl")
    first, rest = journal.read_bytes().split(b"\n", 1)
    row = json.loads(first)
    row["settings"]["machine"] = {key: machine[key] for key in ("processor", "cores")}
    journal.write_bytes(json.dumps(row).encode() + b"\n" + rest)


@pytest.mark.parametrize("spec", ["recycle[table=recycle.table]", "auto[table=recycle.table]"])
def test_a_recycle_table_still_knows_its_answer(spec):
    assert drafted(spec).accepted >= 3 > drafted("recycle").accepted


def test_a_recycle_table_is_loaded_whole_and_can_grow():
    drafter = foredraft.RecycleDrafter("recycle.table")
    foredraft.load("llama", draft=drafter)
    drafter.save("copy.table")
    old, copy = load_file("recycle.table"), load_file("copy.table")
    assert all(copy[name].sort().values.equal(old[name].sort().values) for name in old)
    run("warm --model llama --input prompts.jsonl --tokens 8 --budget 2 --out recycle.table")
    assert len(load_file("recycle.table")["entries"]) > len(old["entries"])


@pytest.mark.parametrize("spec", ["head:head", "auto[head=head]"])
def test_a_head_drafts_without_its_training_folder(spec):
    shutil.rmtree("head/training")
    assert drafted(spec).drafted > 0


def test_a_head_of_version_1_has_an_idle_pointer_and_reads_no_middle_layer():
    engine = foredraft.load("llama", draft="head:head", backend="static")
    weights = load_weights(Path("head"), HeadConfig.load(Path("head")))
    without = weights | {"pointer_bias": np.array([-1000] + [0] * FEATURES, np.float32)}
    given = CellInput(torch.ones(1, len(weights["state_mean"])), False, None, array("q", GREEDY * 20), 0, GREEDY[0], 3)
    idle, absent = (cell_step(each, engine.backend)(given, 1.0, 3)[1] for each in (weights, without))
    assert idle == pytest.approx(absent, rel=2e-3) and engine.drafter.observed_layers == ()


def test_auto_finds_a_head_in_the_folder_that_the_variable_names():
    shutil.copytree("head", "heads/mine")
    run("bench --model llama --input prompts.jsonl --limit 1 --max-new-tokens 4 --out found")
    [head] = read("found/results.json")["heads"]
    assert (head["side"], Path(head["folder"]).name, len(head["sha256"]) > 8) == ("auto", "mine", True)


def test_a_training_folder_restores_its_head():
    Path("head/config.json").unlink()
    Path("head/head.safetensors").unlink()
    run(TRAIN, "--minutes", 0.05, "--max-text-mb", 0.03)
    old, new = load_file(STORED / "head/head.safetensors"), load_file("head/head.safetensors")
    assert all(new[name].equal(old[name]) for name in old)
    assert includes(read("head/config.json"), stored("head/config.json") | {"version": HEAD_VERSION})


def test_training_goes_on_from_its_folder():
    old = json_lines("head/training/log.jsonl")
    run(TRAIN, "--minutes", 1, "--max-text-mb", 0.05, "--input", "prompts.jsonl")
    new = json_lines("head/training/log.jsonl")
    checks = [row["trained_rows"] for row in new[len(old) :] if "trained_rows" in row]
    assert new[: len(old)] == old
    assert old[-1]["trained_rows"] == checks[0] < checks[-1]
    assert drafted("head:head").drafted > 0


def test_a_finished_bench_writes_its_outputs_again_from_its_journal():
    move_to_this_machine("bench")
    outputs = ["results.json", "results.csv", "traces.jsonl", "spec-bench/none.jsonl", "spec-bench/lookup@4.jsonl"]
    for name in outputs:
        Path("bench", name).unlink()
    run(BENCH, "--out", "bench")
    old = stored("bench/results.json")
    del old["conditions"]  # sentences for people, which may be reworded
    assert includes(read("bench/results.json"), old)
    for name in outputs[2:]:
        old = [{k: v for k, v in row.items() if k != "answer_id"} for row in json_lines(STORED / "bench" / name)]
        assert includes(json_lines(f"bench/{name}"), old)
    columns = [set((root / "bench/results.csv").read_text("utf-8").split()[0].split(",")) for root in (STORED, Path())]
    assert columns[0] <= columns[1]
    assert "lookup" in Path("bench/report.html").read_text(encoding="utf-8")


def test_an_unfinished_bench_goes_on(capsys):
    move_to_this_machine("unfinished-bench")
    journal = Path("unfinished-bench/journal.jsonl")
    whole_lines = journal.read_bytes().rpartition(b"\n")[0]
    run(BENCH, "--out", "unfinished-bench", status=None)
    assert journal.read_bytes().startswith(whole_lines)
    if foredraft.__version__ != "0.1.0" and "(version)" in capsys.readouterr().err:
        pytest.xfail("as the release documents, another version adds no question to a run")
    old = [{key: row[key] for key in ("side", "task", "answers", "identical", "tokens")} for row in summary("bench")]
    assert includes(summary("unfinished-bench"), old)
    assert len(json_lines(journal)) == len(json_lines("bench/journal.jsonl"))


def summary(folder):
    return read(f"{folder}/results.json")["summary"]


def test_traces_replay_into_results_of_the_same_format():
    run(REPLAY, "--out", "again")
    old, new = stored("replay/replay.json"), read("again/replay.json")
    old_rows = old.pop("summary")
    assert includes(new, old)
    assert all(row.keys() >= old_rows[0].keys() for row in new["summary"])
    assert Path("again/replay.csv").read_text(encoding="utf-8").count("\n") == 1 + len(old_rows)
    run(BENCH, "--out", "live")  # a drafter may improve, so it is compared with itself and not with the release
    assert includes(new["summary"], [{key: row[key] for key in COUNTS} for row in summary("live")])
    assert [row["tokens"] for row in new["summary"]] == [row["tokens"] for row in old_rows]


@pytest.mark.real
def test_answers_are_resumed():
    old, lines = json_lines("answers.jsonl"), Path("answers.jsonl").read_bytes().splitlines(keepends=True)
    Path("answers.jsonl").write_bytes(lines[0] + lines[1][:30])
    run(GENERATE, "--output", "answers.jsonl")
    assert Path("answers.jsonl").read_bytes().startswith(lines[0])
    for new, row in zip(json_lines("answers.jsonl"), old, strict=True):
        assert new["counters"].keys() >= row.pop("counters").keys()
        assert includes(new, row)


def test_whole_answers_are_kept_and_other_settings_are_refused():
    run(GENERATE, "--output", "answers.jsonl")
    run(GENERATE, "--output", "answers.jsonl", "--top-k", 3, status=2)
    assert Path("answers.jsonl").read_bytes() == (STORED / "answers.jsonl").read_bytes()


def test_scores_are_written_as_they_were():
    run(SCORE, "--output", "again.jsonl")
    assert includes(json_lines("again.jsonl"), json_lines("scores.jsonl"))
    run(SCORE, "--output", "again.safetensors")
    torch.testing.assert_close(load_file("again.safetensors"), load_file("scores.safetensors"), atol=1e-4, rtol=1e-4)
