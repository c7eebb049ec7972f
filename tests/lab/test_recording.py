"""`--record` keeps what verification computed, and `train --recorded` learns from it."""

import errno
import json
import random
import shutil
import sys

import numpy as np
import pytest

import foredraft
from foredraft.api.engine import Options
from foredraft.lab.train.batches import shuffled
from foredraft.lab.train.corpus import read_answers
from foredraft.lab.train.folder import TrainingFolder
from foredraft.lab.train.plan import recording_plan
from foredraft.lab.train.recording import Recording, record
from tests.cli.running import invoke
from tests.lab.test_train import SMALL, checks, learnable_model, log, names
from tests.server.harness import NO_END, command
from tests.support import saved
from tests.test_imports import run_command

LONG = {"max_new_tokens": 40, "end_tokens": []}
PROMPTS = ["abc abc abc ab", "Hello there", "1 2 1 2 1"]


@pytest.fixture(autouse=True)
def heads_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_HEADS", str(tmp_path / "heads_folder"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(saved(learnable_model(), tmp_path_factory.mktemp("learnable")))


def recording(model, folder, most_bytes=10**8, **options):
    engine = foredraft.load(model, **options)
    record(engine, folder, most_bytes)
    return engine


def answers(folder):
    return list(read_answers(Recording(folder).shards()))


def same(ours, theirs):
    ours, theirs = (sorted([array.tobytes() for array in answer] for answer in answers(f)) for f in (ours, theirs))
    return ours == theirs != []


def use(model, folder, count, seed=0):
    rng = random.Random(seed)
    prompts = ["".join(rng.choices("abcdefgh ", k=8)) for _ in range(count)]
    recording(model, folder).generate(prompts, batch_size=30, **LONG)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.3, "seed": 1}])
def test_drafting_batches_and_preemption_leave_the_rows_of_plain_decoding(model, tmp_path, sampling):
    plain = recording(model, tmp_path / "plain", draft="none").generate(PROMPTS, **LONG, **sampling)
    engine = recording(model, tmp_path / "drafted", draft="self", budget=6)
    loop, requests = engine.shared.loop, [engine.request(each, Options(**LONG, **sampling)) for each in PROMPTS]
    for number, _ in enumerate(loop.run(requests)):
        if number == 3:
            loop.preempt(loop.running[0])
    assert [request.new_tokens for request in requests] == [result.tokens for result in plain]
    assert loop.counters.accepted > 20 and loop.scheduler.preemptions
    assert same(tmp_path / "plain", tmp_path / "drafted")


@pytest.mark.parametrize("backend", ["native", "static", "transformers"])
def test_a_row_holds_the_state_and_the_best_tokens_of_the_model(model, tmp_path, backend):
    import torch

    recording(model, tmp_path, draft="suffix", budget=4, backend=backend).generate(PROMPTS[0], **LONG)
    (answer,), oracle = answers(tmp_path), learnable_model()
    hidden = oracle.model(torch.tensor([answer.tokens[:-1].tolist()])).last_hidden_state[0, -40:].detach()
    scores, choices = oracle.lm_head(hidden).detach().topk(8)
    np.testing.assert_allclose(answer.hidden, hidden, atol=5e-3)
    np.testing.assert_allclose(answer.scores, scores - scores[:, :1], atol=5e-3)
    assert answer.choices[:, 0].tolist() == choices[:, 0].tolist() == answer.tokens[-40:].tolist()


def test_private_and_salted_requests_leave_nothing(model, tmp_path):
    engine = recording(model, tmp_path)
    private, salted, other = requests = [engine.request(each, Options(**LONG)) for each in PROMPTS]
    private.private, salted.cache_salt = True, "tenant"
    list(engine.run(requests, batch_size=3))
    assert [answer.tokens.tolist() for answer in answers(tmp_path)] == [other.tokens]


def test_the_oldest_answers_make_way(model, tmp_path):
    engine, texts = recording(model, tmp_path, 48_000), []
    (tmp_path / ".1234abcd.answer-0.safetensors").write_bytes(bytes(20_000))  # from a process that was killed
    (tmp_path / "my-answer-1.safetensors").touch()
    (tmp_path / "notes.txt").write_text("mine")
    for number in range(12):
        texts.append(engine.generate(f"Number {number}", **LONG).tokens)
        assert sum(path.stat().st_size for path in tmp_path.glob("*.safetensors")) <= 48_000
    assert [answer.tokens[-40:].tolist() for answer in answers(tmp_path)] == texts[-4:]
    assert (tmp_path / "notes.txt").read_text() == "mine" and (tmp_path / "my-answer-1.safetensors").exists()


def test_a_recording_keeps_its_bound_until_it_is_given_another(model, tmp_path):
    for given, kept in [(25_000, 2), (None, 2), (48_000, 4), (None, 4)]:
        recording(model, tmp_path, given).generate(["One"] * 5, **LONG)
        assert len(answers(tmp_path)) == kept


@pytest.mark.parametrize("cause", ["more than --record-mb", "No space", "has been deleted"])
def test_an_answer_that_cannot_be_kept_is_still_given(model, tmp_path, monkeypatch, caplog, cause):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine = recording(model, tmp_path / "use", 1000 if "record-mb" in cause else 10**8)
    if "space" in cause:
        monkeypatch.setattr("os.fsync", full)
    if "deleted" in cause:
        shutil.rmtree(tmp_path / "use")
    assert [len(result.tokens) for result in engine.generate(PROMPTS, **LONG)] == [40] * 3
    assert caplog.text.count(cause) == 1 and not list(tmp_path.rglob("*.safetensors"))


def test_generate_and_chat_record_without_torch(model, tmp_path):
    flags = "--model", model, "--record", str(tmp_path / "use"), "--max-new-tokens", "8"
    modules = run_command("generate", "Hi", *flags)[1] | run_command("chat", *flags, stdin="One\nTwo\n")[1]
    assert len(answers(tmp_path / "use")) == 3 and "torch" not in modules
    assert sys.platform == "win32" or (tmp_path / "use").stat().st_mode & 0o077 == 0


def test_a_server_records_what_is_not_salted(model, tmp_path):
    asked = {"max_tokens": 9, "temperature": 0, "logit_bias": NO_END}
    with command(model, tmp_path / "log", "--record", tmp_path / "use", "--learn-across-requests") as server:
        server.tokens(prompt="secret", cache_salt="tenant", **asked)
        tokens = server.tokens(prompt="open", **asked)
    assert [answer.tokens[-9:].tolist() for answer in answers(tmp_path / "use")] == [tokens]
    assert "prompts and answers are kept in" in (tmp_path / "log").read_text()


def test_a_head_learns_from_a_recording_in_rounds_and_copies_none_of_it(capsys, model, tmp_path):
    out, arguments = tmp_path / "head", ["train", "--model", model, "--recorded", tmp_path / "use", *SMALL]
    use(model, tmp_path / "use", 120)
    assert invoke(capsys, *arguments, "--out", out).status == 0
    first = checks(out)
    assert first[-1]["acceptance"][0] > first[0]["acceptance"][0] + 0.1
    assert {path.name for path in (out / "training").iterdir()} == {"log.jsonl", "checkpoint.safetensors"}
    assert "head" in names(foredraft.load(model))

    assert invoke(capsys, *arguments, "--out", out).status == 0 and checks(out) == first  # nothing is new
    use(model, tmp_path / "use", 20, seed=1)
    assert invoke(capsys, *arguments, "--out", out).status == 0
    new = [row["recorded_tokens"] for row in log(out) if "recorded_tokens" in row][1]
    assert 0 < new <= 20 * 40 and 0 <= checks(out)[-1]["trained_rows"] - first[-1]["trained_rows"] - 8 * new < 500


def test_a_head_of_the_models_own_text_goes_on_with_both(capsys, model, tmp_path, monkeypatch):
    def watched(shards, rng):
        for batch in shuffled(shards, rng):
            sources.append(shards[0].name.split("-")[0])
            yield batch

    arguments, sources = ["train", "--model", model, "--out", tmp_path / "head", *SMALL], []
    assert invoke(capsys, *arguments, "--max-text-mb", 0.1).status == 0
    before = log(tmp_path / "head")
    use(model, tmp_path / "use", 10)
    monkeypatch.setattr("foredraft.lab.train.training.shuffled", watched)
    assert invoke(capsys, *arguments, "--recorded", tmp_path / "use").status == 0
    assert sources[:4] == ["answer", "text", "answer", "text"]
    assert not any("seconds_writing" in row for row in log(tmp_path / "head")[len(before) :])


def test_each_recording_and_the_models_own_text_have_their_own_turn(capsys, model, tmp_path):
    def rows_learnt(*flags):
        before = checks(out)[-1]["trained_rows"] if checkpoint.exists() else 0
        assert invoke(capsys, "train", "--model", model, "--out", out, *SMALL, *flags).status == 0
        return checks(out)[-1]["trained_rows"] - before

    out, checkpoint = tmp_path / "head", tmp_path / "head/training/checkpoint.safetensors"
    use(model, tmp_path / "older", 10)
    use(model, tmp_path / "newer", 10, seed=1)
    rounds = [rows_learnt("--recorded", tmp_path / name) for name in ("newer", "older")]
    assert all(1000 < rows < 4000 for rows in rounds)
    own = rows_learnt("--max-text-mb", 0.1)
    assert own >= 8 * sum(len(each.hidden) for each in read_answers(out.glob("training/text-*"))) > 0
    checkpoint.unlink()
    assert abs(rows_learnt("--recorded", tmp_path / "older") - rounds[1]) < 500


def test_other_processes_keep_to_the_round_that_the_first_began(model, tmp_path):
    use(model, tmp_path / "use", 5)
    folder, recorded = TrainingFolder(tmp_path / "head"), Recording(tmp_path / "use")
    with folder.claimed():
        first = recording_plan(recorded, folder, None, 60, 2)
        use(model, tmp_path / "use", 2, seed=1)
        assert recording_plan(recorded, TrainingFolder(tmp_path / "head", main=False), None, 60, 2) == first


def test_learning_goes_on_while_answers_are_deleted(model, tmp_path):
    use(model, tmp_path, 3)
    shards = Recording(tmp_path).shards()
    text = shuffled(shards, random.Random(0))
    assert len(next(text).tokens) == 3 * 39
    shards[0].unlink()
    assert len(next(text).tokens) == 2 * 39
    shutil.rmtree(tmp_path)
    with pytest.raises(foredraft.InputError, match="was deleted"):
        next(text)


def test_mistakes_end_in_one_line_and_change_nothing(capsys, model, tiny_folder, tmp_path):
    good, out = tmp_path / "use", tmp_path / "head"
    use(model, good, 3)
    use(model, tmp_path / "one", 1)
    about = json.loads((good / "recording.json").read_text())
    for name, text in {"newer": json.dumps(about | {"version": 2}), "cut": "{", "list": "[]"}.items():
        (shutil.copytree(good, tmp_path / name) / "recording.json").write_text(text)
    Recording(shutil.copytree(good, tmp_path / "torn")).shards()[1].write_bytes(b"cut")
    for (name, *flags), message in [
        (["generate", "Hi", "--record-mb", 5], "add --record DIR"),
        (["generate", "Hi", "--record", good, "--record-mb", 0], "must be a number above 0"),
        (["generate", "Hi", "--record", good, "--ray"], "leave out one"),
        (["generate", "Hi", "--record", good / "recording.json"], "is a file"),
        (["generate", "Hi", "--record", good, "--model", tiny_folder], "has other weights"),
        (["generate", "Hi", "--record", tmp_path / "newer"], "format version 2; upgrade"),
        (["serve", "--record", good], "add --learn-across-requests"),
        (["train", "--recorded", good, "--input", "prompts.txt"], "not allowed with"),
        (["train", "--recorded", good, "--model", tiny_folder], "has other weights"),
        (["train", "--recorded", tmp_path / "typo"], "holds no recording"),
        (["train", "--recorded", tmp_path / "one"], "too few to learn from"),
        (["train", "--recorded", tmp_path / "cut"], "is damaged"),
        (["train", "--recorded", tmp_path / "list"], "is damaged"),
        (["train", "--recorded", tmp_path / "torn"], "is truncated"),
    ]:
        run = invoke(capsys, name, "--model", model, *flags, *(["--out", out] if name == "train" else []))
        assert run.status == 2 and message in run.last
    assert len(answers(good)) == 3 and not (out / "head.safetensors").exists()
