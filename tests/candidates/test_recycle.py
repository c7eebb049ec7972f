"""The recycle drafter, its file, and the command that warms one."""

import pytest
from safetensors.torch import load_file, save_file

import foredraft
from foredraft import Allowance, InputError, Target, Tree
from foredraft.candidates.recycle import RecycleDrafter
from foredraft.candidates.table_file import FORMAT
from foredraft.cli.main import main
from foredraft.engine.backend import Feed
from foredraft.engine.request import Request
from foredraft.engine.step import Verified
from foredraft.kernels.native.backend import NativeBackend
from tests.support import byte_tokenizer, tiny_llama


@pytest.fixture
def target():
    return Target(NativeBackend.from_model(tiny_llama()), byte_tokenizer(), "tiny")


def taught(target, *, private=False):
    """A drafter that has seen one pass, in which the node 77 was rejected; and what follows that node."""
    drafter, request, tree = RecycleDrafter(), Request([5, 6], 9, private=private), Tree.chain([77])
    drafter.bind(target)
    output = target.backend.forward([Feed(target.backend.open(), [5, 6], tree.tokens, tree.parents, 2)])
    drafter.observe([Verified(request, tree, tree, output, 0, 2)])
    drafter.release(request)
    return drafter, output.best[1]


def guess(drafter):
    return drafter.propose([Request([9, 77], 9)], Allowance(4))[0]


def test_it_learns_from_rejected_nodes_unless_the_request_is_private(target):
    drafter, successor = taught(target)
    assert guess(drafter).tokens[0] == successor
    assert not guess(taught(target, private=True)[0])


def test_a_saved_table_drafts_as_the_live_one(target, tmp_path):
    drafter, _ = taught(target)
    drafter.save(tmp_path / "table")
    loaded = RecycleDrafter(tmp_path / "table")
    loaded.bind(target)
    assert guess(loaded).tokens == guess(drafter).tokens
    assert guess(loaded).probs == pytest.approx(guess(drafter).probs)


def test_a_drafter_that_has_met_no_model_has_nothing_to_save(tmp_path):
    with pytest.raises(InputError, match="met no model"):
        RecycleDrafter().save(tmp_path / "table")


def test_bad_table_files_are_refused_by_cause(target, tmp_path):
    good = tmp_path / "good"
    taught(target)[0].save(good)
    tensors = load_file(good)
    (tmp_path / "cut").write_bytes(good.read_bytes()[:-9])
    (tmp_path / "text").write_text("hello")
    save_file(tensors, tmp_path / "foreign")
    save_file(tensors, tmp_path / "newer", {"format": FORMAT, "version": "2"})
    save_file(tensors, tmp_path / "other", {"format": FORMAT, "version": "1", "vocabulary": "0"})
    save_file(
        tensors | {"tokens": tensors["tokens"][1:].clone()}, tmp_path / "short", {"format": FORMAT, "version": "1"}
    )
    tensors["entries"].view(-1, 3)[0, 2] = 0
    save_file(tensors, tmp_path / "unseen", {"format": FORMAT, "version": "1"})
    causes = {"absent": "no table file", "newer": "version 2", "other": "another vocabulary"}
    for name in ["cut", "text", "foreign", "short", "unseen", *causes]:
        with pytest.raises(InputError, match=causes.get(name, "truncated or not a drafter table")):
            RecycleDrafter(tmp_path / name).bind(target)


def test_a_warmed_table_raises_acceptance_and_can_be_added_to(tiny_folder, tmp_path):
    table, sizes = tmp_path / "table", []
    for _ in range(2):
        assert not main(["warm", "--model", tiny_folder, "--out", str(table), "--tokens", "3000"])
        sizes.append(table.stat().st_size)
    cold, warm = (
        foredraft.load(tiny_folder, draft=draft, budget=8).generate("Hello", max_new_tokens=60, end_tokens=[])
        for draft in ("recycle", f"recycle[table={table}]")
    )
    assert sizes[0] < sizes[1]
    assert warm.tokens == cold.tokens and warm.counters.accepted > cold.counters.accepted


def test_only_a_wide_tree_guesses_common_tokens_after_an_unknown_one(target):
    drafter, successor = taught(target)
    narrow, wide = (drafter.propose([Request([200], 9)], Allowance(nodes))[0] for nodes in (8, 64))
    assert not narrow and successor in [t for t, parent in zip(wide.tokens, wide.parents, strict=True) if parent == -1]
