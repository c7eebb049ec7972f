"""`foredraft train`, and drafting with what it makes."""

import gc
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator

import foredraft
from foredraft.api.engine import Options
from foredraft.candidates.head.file import HeadConfig, load_weights
from foredraft.candidates.head.finding import register_head
from foredraft.candidates.head.matches import WINDOW
from foredraft.candidates.head.network import Head
from foredraft.engine.drafter import NoDrafter
from foredraft.engine.request import Request
from foredraft.generators import BeamSearchSequenceGenerator
from foredraft.lab.train.batches import BATCH_ROWS, batches
from foredraft.lab.train.corpus import LARGEST, RecordedAnswer, Shard
from foredraft.lab.train.distil import Distiller, new_head
from foredraft.lab.train.recorder import Recorder
from tests import zoo
from tests.cli.running import COMMAND, invoke
from tests.gguf_files import write_gguf
from tests.server.harness import NO_END, serving
from tests.support import byte_tokenizer, saved, tiny_llama

# The text's size ends the writing and the count of passes ends the learning, so no clock decides anything.
SMALL = ("--minutes", "1000", "--max-text-mb", "0.5", "--threads", "1")
PROMPTS = ["Hello there", "What is a river?", "abc abc abc ab", "Z"]


@pytest.fixture(autouse=True)
def heads_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_HEADS", str(tmp_path / "heads_folder"))
    threads = torch.get_num_threads()
    yield tmp_path / "heads_folder"
    torch.set_num_threads(threads)


def learnable_model():
    """Random attention is noise to a head, so this has little of it."""
    model = tiny_llama()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 0.02
    return model


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    return str(saved(learnable_model(), tmp_path_factory.mktemp("learnable")))


@pytest.fixture(scope="module")
def trained(tiny_folder, tmp_path_factory):
    from foredraft.lab.train.run import train

    out = tmp_path_factory.mktemp("trained") / "head"
    train({"model": tiny_folder, "device": "auto"}, out, minutes=1000, max_text_mb=1)
    return out


@pytest.fixture
def head(trained, tmp_path):
    """A copy to spoil."""
    return shutil.copytree(trained, tmp_path / "head")


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    """A fine-tune, as it were: the same sizes, tokenizer, embedding and output layer."""
    return saved(tiny_llama(), tmp_path_factory.mktemp("other"))


def log(out):
    return [json.loads(line) for line in (out / "training/log.jsonl").read_text().split("\n")[:-1]]


def checks(out):
    return [row for row in log(out) if "acceptance" in row]


def names(engine):
    return [member.name for member in engine.drafter.members]


def test_held_out_acceptance_rises_within_the_bound_on_disk(trained):
    first, *_, last = (row["acceptance"] for row in checks(trained))
    assert first[0] < 0.1 and last[0] > first[0] + 0.1
    assert min(last) > 0.1
    text = [path for path in (trained / "training").iterdir() if path.name.startswith(("text", "held"))]
    assert 0.7e6 < sum(path.stat().st_size for path in text) <= 1e6


@pytest.mark.parametrize("backend", ["native", "static", "transformers"])
@pytest.mark.parametrize("spec", ["head:{}", "auto[head={}]", "head:{}+lookup"])
def test_the_tokens_are_those_of_plain_decoding(trained, tiny_folder, backend, spec):
    plain = foredraft.load(tiny_folder, draft="none", backend=backend)
    drafted = foredraft.load(tiny_folder, draft=spec.format(trained), backend=backend, budget=6)
    for options in ({}, {"temperature": 0.7, "seed": 3}):
        results = drafted.generate(PROMPTS, max_new_tokens=20, batch_size=3, **options)
        assert [r.tokens for r in results] == [r.tokens for r in plain.generate(PROMPTS, max_new_tokens=20, **options)]
        assert sum(result.counters.accepted for result in results) > 5


def test_it_keeps_the_drafters_contract(trained, tiny_folder):
    assert foredraft.check_drafter(f"head:{trained}", foredraft.load(tiny_folder).target).accepted


@pytest.mark.parametrize(("backend", "error"), [("transformers", 2e-3), ("static", 2e-3), ("native", 0.06)])
def test_it_drafts_with_the_chances_that_it_was_trained_on(trained, tiny_folder, backend, error, monkeypatch):
    """The native backend rounds the head to int8, and the static one replays it as a graph."""
    monkeypatch.setenv("FOREDRAFT_STATIC", "graph")
    answers = []
    recorder = Recorder(NoDrafter(), answers.append, middle=1)
    recording = foredraft.load(tiny_folder, draft=recorder, budget=0, backend=backend)
    recording.generate("abc abc abc ab", max_new_tokens=40, end_tokens=[])
    (answer,) = answers
    config = HeadConfig.load(trained)
    batch, head = next(batches([answer])), Head.from_arrays(load_weights(trained, config), config.sizes)
    with torch.no_grad():
        depths = list(Distiller(head, recording.backend, "cpu")._unroll(batch, lambda guesses: guesses.rows >= 0))
    assert {True, False} == {int(copy) in head.vocabulary for copy in batch.copies} and batch.kinds.any()
    assert head.middle_gain.all()

    engine = foredraft.load(tiny_folder, draft=f"head:{trained}", backend=backend, budget=1)
    loop, request = engine.loop(), engine.request("abc abc abc ab", Options(max_new_tokens=40, end_tokens=[]))
    text, compared, drafter = answer.tokens.tolist(), 0, engine.drafter
    for _ in loop.run([request]):
        row, size = len(request.new_tokens) - 1, len(request.tokens)
        for depth, guesses in enumerate(depths if row < 35 else ()):
            if depth and batch.copies[row + depth] in text[size : size + depth + 1] and batch.kinds[row + depth]:
                break  # the match may lie in the path itself, which a tree doesn't index
            tokens = [*head.vocabulary.tolist(), *guesses.extra[row].tolist()]
            wanted = {t: p for t, p in zip(tokens, guesses.scores[row].softmax(0).tolist(), strict=False) if p}
            chances = drafter.guess(request, tuple(text[size : size + depth]))
            drafter.finish()
            assert chances == pytest.approx({token: wanted[token] for token in chances}, abs=error)
            assert max(chances.values()) == pytest.approx(max(wanted.values()), abs=error)
            compared += 1
    assert compared > 30
    assert drafter.guess(Request([1, 2], 5), ()) == {}


def test_a_long_answer_is_learnt_in_passages_that_miss_no_row():
    rng, prompt_size, size = np.random.default_rng(0), WINDOW - 100, 2 * BATCH_ROWS + 50
    tokens, hidden = rng.integers(9, size=prompt_size + size), rng.normal(size=(size, 4)).astype(np.float16)
    parts = list(batches([RecordedAnswer(tokens, hidden, tokens[-size:, None], hidden[:, :1], hidden[:, :0])]))
    assert [len(part.tokens) for part in parts] == [BATCH_ROWS, BATCH_ROWS, 49]
    assert torch.cat([part.tokens for part in parts]).tolist() == tokens[prompt_size:-1].tolist()
    assert torch.cat([part.next_hidden for part in parts]).tolist() == hidden[1:].tolist()
    for part, length in zip(parts, (prompt_size + 1, WINDOW, WINDOW), strict=True):
        seen = part.places.slots[0][part.places.slots[0] < len(part.places.tokens)]
        assert len(seen) == length and part.places.tokens[seen[-1]] == part.tokens[0]
        assert part.middle.isnan().all() and part.goes_on[:-1].all() and not part.goes_on[-1]


def test_a_column_of_the_middle_layer_that_the_text_may_have_clipped_is_not_read(trained, tiny_folder):
    answers = Shard.load(trained / "training/held-out.safetensors").answers()
    for answer in answers:
        answer.middle[:, 0], answer.middle[::2, 1] = LARGEST, -LARGEST
    gain = new_head(answers, foredraft.load(tiny_folder).backend).middle_gain
    assert not gain[:2].any() and gain[2:].all()


def test_only_a_drafter_that_asks_is_handed_hidden_states(trained, tiny_folder):
    for draft, handed in [("auto", False), (f"auto[head={trained}]", True)]:
        engine = foredraft.load(tiny_folder, draft=draft)
        steps = engine.loop().run([engine.request("Hi", Options(max_new_tokens=4))])
        assert {entry.output.hidden is not None for step in steps for entry in step.verified} == {handed}


def test_auto_takes_up_a_trained_head_for_its_model_alone(capsys, head, tiny_folder, other_model, heads_folder, caplog):
    assert "head" not in names(foredraft.load(tiny_folder))
    before = log(head)
    run = invoke(capsys, "train", "--model", tiny_folder, "--out", head, "--minutes", 1000, "--max-text-mb", 1)
    assert run.status == 0 and "held-out acceptance" in run.out
    assert log(head) == before  # it was finished
    for dtype in ("auto", "bfloat16", "int8"):
        assert "head" in names(foredraft.load(tiny_folder, dtype=dtype))
    assert "head" not in names(foredraft.load(tiny_folder, draft="auto[head=false]"))
    assert "head" not in names(foredraft.load(other_model))

    model, prompt = learnable_model(), torch.tensor([[1, 40, 41, 42]])
    output = foredraft.generate(model, prompt, max_new_tokens=30, do_sample=False, budget=4)
    assert torch.equal(output, model.generate(prompt, max_new_tokens=30, do_sample=False))

    (head / "head.safetensors").write_bytes(b"cut")
    assert "head" not in names(foredraft.load(tiny_folder)) and "truncated" in caplog.text
    shutil.rmtree(head)
    assert "head" not in names(foredraft.load(tiny_folder)) and list(heads_folder.iterdir())


def test_at_four_bits_a_head_takes_the_place_of_recycle_unless_a_table_is_asked_for(trained, tiny_folder):
    def members(dtype, more=""):
        return names(foredraft.load(tiny_folder, dtype=dtype, draft=f"auto[head={trained}{more}]"))

    assert members("int4") == ["suffix", "head"]
    assert members("int8") == members("int4", ",table=true") == ["suffix", "recycle", "head"]


def test_a_head_for_another_model_is_refused(capsys, head, tiny_folder, other_model):
    with pytest.raises(foredraft.InputError, match=f"is for the model '{tiny_folder}'.*has other weights"):
        foredraft.load(other_model, draft=f"head:{head}")
    before = log(head)
    run = invoke(capsys, "train", "--model", other_model, "--out", head, *SMALL)
    assert run.status == 2 and "has other weights" in run.last and log(head) == before


def test_an_encoder_decoder_model_has_no_head(head, caplog):
    model, prompt = zoo.build("t5"), torch.tensor([[5, 6, 7]])
    register_head(head)
    foredraft.generate(model, prompt, max_new_tokens=3)
    assert "passes over" not in caplog.text
    with pytest.raises(foredraft.InputError, match="heads are for causal models"):
        foredraft.generate(model, prompt, max_new_tokens=3, draft=f"head:{head}")


def test_an_encoder_decoder_model_is_not_trained_for(capsys, tmp_path):
    run = invoke(capsys, "train", "--model", saved(zoo.build("t5"), tmp_path / "t5"), "--out", tmp_path / "out")
    assert run.status == 2 and "heads are for causal models" in run.last


def edit_config(head, change):
    fields = json.loads((head / "config.json").read_text())
    change(fields)
    (head / "config.json").write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "there is no draft head in"),
        (lambda head: (head / "config.json").write_text('{"format": "fored'), "truncated or not a JSON object"),
        (lambda head: (head / "config.json").write_text('{"model_type": "gpt2"}'), "holds no draft head"),
        (lambda head: edit_config(head, lambda c: c.update(version=3)), "format version 3; upgrade"),
        (lambda head: edit_config(head, lambda c: c["sizes"].update(width=-1)), "is damaged"),
        (lambda head: edit_config(head, lambda c: c["target"].pop("probe")), "is damaged"),
        (lambda head: edit_config(head, lambda c: c["sizes"].update(width=7)), "not this head's weights"),
        (lambda head: (head / "head.safetensors").write_bytes(b"\x08" + b"\0" * 20), "truncated"),
        (lambda head: (head / "head.safetensors").unlink(), "run `foredraft train` on it again"),
    ],
)
def test_a_spoilt_head_is_refused_by_its_cause(head, tiny_folder, spoil, message):
    spoil(head)
    with pytest.raises(foredraft.InputError, match=message):
        foredraft.load(tiny_folder, draft=f"head:{head}")


def test_a_config_that_an_editor_saved_again_still_opens(head, tiny_folder):
    text = json.dumps(json.loads((head / "config.json").read_text()), indent=2)
    (head / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert foredraft.load(tiny_folder, draft=f"head:{head}").drafter.name == "head"


def test_mistakes_end_in_one_line_and_overwrite_nothing(capsys, tiny_folder, tmp_path, head):
    config = Path(tiny_folder, "config.json").read_bytes()
    (tmp_path / "long.txt").write_text("Fine\n" + "x" * 600)
    (head / "training/checkpoint.safetensors").write_bytes(b"cut")
    for arguments, message in [
        (["--out", tiny_folder], "holds a model or a head"),
        (["--out", tmp_path / "long.txt"], "is a file"),
        (["--out", tmp_path / "new", "--minutes", "0"], "must be a number above 0"),
        (["--out", tmp_path / "new", "--input", tmp_path / "long.txt"], "prompt 2: "),
        (["--out", head, "--max-text-mb", 1], "checkpoint.safetensors is damaged; delete it"),
    ]:
        run = invoke(capsys, "train", "--model", tiny_folder, *arguments)
        assert run.status == 2 and message in run.last
    assert Path(tiny_folder, "config.json").read_bytes() == config


def test_a_model_saved_where_training_once_began_is_not_overwritten(capsys, tiny_folder, tmp_path, head):
    # With a device given, the folder is claimed before the model is looked for.
    assert invoke(capsys, "train", "--model", tmp_path / "typo", "--out", tmp_path / "out", "--device=cpu").status == 2
    for out in (tmp_path / "out", head):
        config = Path(shutil.copy(Path(tiny_folder, "config.json"), out))
        run = invoke(capsys, "train", "--model", tiny_folder, "--out", out, "--minutes", 1e-6)
        assert run.status == 2 and "holds a model" in run.last
        assert config.read_bytes() == Path(tiny_folder, "config.json").read_bytes()


@pytest.mark.parametrize("name", ["config.json", "head.safetensors"])
@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text("{")])
def test_running_again_restores_a_finished_head(capsys, trained, head, tiny_folder, name, spoil):
    spoil(head / name)
    run = invoke(capsys, "train", "--model", tiny_folder, "--out", head, *SMALL, "--dtype", "int8")
    assert run.status == 0 and (head / name).read_bytes() == (trained / name).read_bytes()


def test_a_damaged_log_is_named(capsys, head, tiny_folder):
    (head / "training/log.jsonl").write_text(json.dumps(log(head)[0] | {"target": {}}) + "\n")
    run = invoke(capsys, "train", "--model", tiny_folder, "--out", head, *SMALL)
    assert run.status == 2 and "log.jsonl is damaged" in run.last


def test_the_model_writes_the_answer_that_ends_a_conversation(capsys, tiny_folder, tmp_path):
    roles = ["user", "assistant", "user", "assistant"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "abcd", strict=True)]
    (tmp_path / "tuning.jsonl").write_text(json.dumps({"messages": messages}))
    flags = ["--out", tmp_path / "out", "--input", tmp_path / "tuning.jsonl", "--minutes", 1e-6]
    assert invoke(capsys, "train", "--model", tiny_folder, *flags).status == 0
    answer = Shard.load(tmp_path / "out/training/held-out.safetensors").answers()[0]
    prompt = byte_tokenizer().decode(answer.tokens[: -len(answer.hidden)])
    assert prompt == "<s>user\na</s><s>assistant\nb</s><s>user\nc</s><s>assistant\n"


def test_a_model_that_only_the_native_backend_runs_stays_off_the_gpu(capsys, tiny_folder, tmp_path, monkeypatch):
    class OnGpu(Accelerator):
        def __init__(self, cpu, **options):
            assert cpu, "it would take the GPU"
            super().__init__(**options)

    monkeypatch.setattr("foredraft.lab.train.run.Accelerator", OnGpu)
    write_gguf(tmp_path / "tiny.gguf", tiny_llama(hidden_size=64, intermediate_size=96), "Q8_0")
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")
    cases = [tmp_path / "tiny.gguf"], [tiny_folder, "--dtype", "int4"], [tiny_folder, "--backend", "native"]
    for number, flags in enumerate(cases):
        small = "--out", tmp_path / str(number), "--input", tmp_path / "prompts.txt", "--minutes", 1e-6
        assert invoke(capsys, "train", "--model", *flags, *small).status == 0
    assert "head" in names(foredraft.load(tmp_path / "tiny.gguf"))


def test_auto_passes_over_whatever_else_is_in_the_heads_folder(head, tiny_folder, heads_folder):
    (heads_folder / "emptied").mkdir(parents=True)
    (heads_folder / "emptied/head.safetensors").symlink_to("gone")
    (heads_folder / "dangling").symlink_to("gone")
    (heads_folder / "loop").symlink_to("loop")
    (heads_folder / "notes.txt").touch()
    register_head(head)
    assert "head" in names(foredraft.load(tiny_folder))


def test_a_user_with_no_home_has_no_heads_folder(head, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOREDRAFT_HEADS", "~nobody-by-this-name/heads")
    assert names(foredraft.load(tiny_folder)) == ["suffix", "recycle"]
    with pytest.raises(OSError, match="no home"):
        register_head(head)
    assert os.listdir() == ["head"]


def test_replay_says_that_it_cannot_run_a_head(capsys, head, lab):
    lab.bench("--draft", "none", "--limit", "1")
    register_head(head)
    assert "weights" in " ".join(lab.replay("--draft", "auto")["sides"][1]["rough"])
    run = invoke(capsys, "replay", lab.out, "--draft", f"head:{head}")
    assert run.status == 2 and "score it with foredraft bench" in run.last


def test_bench_names_the_head_that_auto_took_and_pools_no_run_without_it(capsys, head, lab):
    flags = "--draft", "auto", "auto[head=false]", "--budget", "4"
    assert lab.bench(*flags, "--limit", "1")["heads"] == []
    register_head(head)
    lab.bench(*flags, status=2)
    assert "other settings (draft heads)" in capsys.readouterr().err
    lab.bench(*flags, "--limit", "1", "--overwrite")
    assert f"auto @4 drafted with the head in {head.resolve()}." in capsys.readouterr().out
    assert [(each["side"], each["folder"]) for each in lab.bench(*flags)["heads"]] == [("auto @4", str(head.resolve()))]


def test_a_head_drafts_in_the_server_and_after_a_prefix_hit(trained, tiny_folder):
    asked, said = {"prompt": "abc " * 20, "max_tokens": 40, "temperature": 0, "logit_bias": NO_END}, []
    for draft in ("none", f"head:{trained}"):
        engine = foredraft.load(tiny_folder, draft=draft, budget=6)
        with serving(engine) as server:
            said += [server.tokens(**asked), server.tokens(**asked)]
    assert said == [said[0]] * 4
    assert engine.generate("abc " * 20, raw=True, max_new_tokens=40, end_tokens=[]).counters.accepted


@pytest.mark.parametrize("backend", ["native", "static", "transformers"])
def test_the_drop_in_follows_updates_and_frees_the_model(trained, backend):
    model, prompts = learnable_model(), torch.tensor([[1, 40, 41, 42], [1, 7, 8, 9]])
    ours = {"draft": f"head:{trained}", "backend": backend, "budget": 4}
    for options in ({"do_sample": False}, {"do_sample": True, "temperature": 0.5}, {"do_sample": False}):
        torch.manual_seed(0)
        wanted = model.generate(prompts, max_new_tokens=20, **options)
        torch.manual_seed(0)
        assert torch.equal(foredraft.generate(model, prompts, max_new_tokens=20, **options, **ours), wanted)
        model.lm_head.weight.data *= 1.01
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_head_drafts_for_a_model_of_any_dtype_and_under_autocast(trained, dtype):
    prompt, options = torch.tensor([[1, 40, 41, 42]]), {"min_new_tokens": 12, "max_new_tokens": 12, "budget": 4}
    output = foredraft.generate(learnable_model().to(dtype), prompt, draft=f"head:{trained}", **options)
    with torch.autocast("cpu"), torch.inference_mode():
        mixed = foredraft.generate(learnable_model(), prompt, draft=f"head:{trained}", **options)
    assert output.shape == mixed.shape == (1, 16)


def test_a_registered_head_leaves_beams_as_they_were(head):
    def beams():
        output = BeamSearchSequenceGenerator(learnable_model(), beam_size=3, max_gen_len=10)(prompt, None)
        return [each.seq.tolist() for each in output.hypotheses[0]]

    prompt = torch.tensor([[1, 40, 41, 42]])
    before = beams()
    register_head(head)
    assert beams() == before


def test_the_documented_commands_run_however_short_the_time(capsys, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("One\nTwo\n")
    page = (Path(__file__).parents[2] / "docs/heads.md").read_text()
    lines = re.findall(r"^foredraft (.+)$", page, re.MULTILINE)
    for command, *words in map(shlex.split, lines):
        small = ["--minutes", 1e-6] if command == "train" else ["--max-new-tokens", 6]
        run = invoke(capsys, command, *words, "--model", tiny_folder, *small)
        assert run.status == 0, run.err
    assert len(lines) > 2


def test_a_run_that_is_killed_while_writing_and_while_learning_finishes(capsys, tiny_folder, tmp_path):
    out = tmp_path / "head"
    arguments = ["train", "--model", tiny_folder, "--out", str(out), *SMALL]
    for begun in (lambda: len(log(out)) > 2, lambda: len(checks(out)) > 1):
        with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.DEVNULL) as process:
            while not ((out / "training/log.jsonl").exists() and begun()):
                assert process.poll() is None
                time.sleep(0.005)
            process.kill()
        kept = {path: path.read_bytes() for path in (out / "training").glob("text-*")}
    before = checks(out)
    assert foredraft.load(tiny_folder, draft=f"head:{out}").generate("Hi", max_new_tokens=5).tokens  # as it stands

    assert invoke(capsys, *arguments).status == 0
    after = checks(out)[len(before) :]
    assert 0 < before[-1]["trained_rows"] <= after[0]["trained_rows"] < after[-1]["trained_rows"]
    assert after[0]["acceptance"][0] > before[0]["acceptance"][0]  # it didn't start afresh
    assert kept == {path: path.read_bytes() for path in (out / "training").glob("text-*")}


@pytest.mark.slow
def test_two_processes_train_one_head(tiny_folder, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    arguments = ["-m", "foredraft", "train", "--model", tiny_folder, "--out", tmp_path, "--device", "cpu", *SMALL]
    arguments += ["--max-text-mb", "1"]  # a shard is half as large with two writers, and so is the held-out text
    done = subprocess.run([*launch, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and done.stdout.count("The head is in") == 1, done.stderr
    assert {path.stem[-1] for path in tmp_path.glob("training/text-*")} == {"0", "1"}
    assert checks(tmp_path)[-1]["acceptance"][0] > checks(tmp_path)[0]["acceptance"][0]
