"""Tests of the Triton kernels in Triton's interpreter. `test_triton.py` runs this file in a process of its own."""

import numpy as np
import pytest
import torch

from foredraft.engine.backend import Feed
from foredraft.kernels.static import graphs
from foredraft.kernels.static.backend import StaticBackend
from foredraft.kernels.static.kernels import Kernels
from foredraft.kernels.static.plan import SequenceRows, row_table
from foredraft.kernels.static.triton_path import launches
from foredraft.kernels.static.triton_path.launches import TILINGS, TritonKernels
from foredraft.kernels.static.tuning import Tuning
from foredraft.kernels.static.weights import Linear
from foredraft.lab.check_trials import same_draws
from foredraft.models.spec import Attention, Dense, Experts, Router
from tests.support import family_model, tiny_llama
from tests.zoo import FAMILIES

TORCH, TRITON = Kernels(), TritonKernels()


@pytest.fixture(autouse=True)
def few_blocks(monkeypatch):
    """The interpreter runs a grid's blocks one by one."""
    monkeypatch.setattr(launches, "SPLITS", 2)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def one_order_of_sums(monkeypatch):
    """The interpreter's `tl.dot` is `np.matmul`, whose BLAS on some CPUs sums a row in an order that depends on its
    place in the tile. That would be blamed on our kernels."""

    def matmul(a, b, dtype):
        return (a.astype(dtype)[..., None] * b.astype(dtype)[..., None, :, :]).sum(-2)

    monkeypatch.setattr(np, "matmul", matmul)


@pytest.mark.parametrize("tiling", TILINGS)
def test_a_matrix_in_parts_is_one_launch_and_rows_are_apart(tiling):
    x, parts = torch.randn(37, 100), [Linear(torch.randn(size, 100), torch.randn(size)) for size in (70, 1, 33)]
    kernels = TritonKernels([tiling])
    torch.testing.assert_close(product := kernels.linear(x, parts), TORCH.linear(x, parts), atol=1e-4, rtol=0)
    assert torch.equal(kernels.linear(x[35:36], parts), product[35:36])


def attend(kernels, sequences, queries, pool, attention, sinks):
    bucket = kernels.bucket(sequences)
    rows, table = torch.from_numpy(row_table(sequences, bucket)), torch.from_numpy(kernels.table(sequences, bucket))
    mask = kernels.mask(table, rows.view(-1, 4), bucket, attention.window, pool.dtype)
    padded = torch.cat([queries, queries.new_zeros(bucket.rows - len(queries), *queries.shape[1:])])
    return kernels.attend(padded, pool, mask, attention, sinks)[: len(queries)]


@pytest.mark.parametrize(
    ("window", "cap", "splits", "dtype"),
    [(0, 0.0, 16, torch.float32), (70, 2.0, 2, torch.float32), (0, 0.0, 2, torch.float16)],
)
def test_attention_over_a_tree_is_torchs_and_that_of_each_path_alone(window, cap, splits, dtype, monkeypatch):
    monkeypatch.setattr(launches, "SPLITS", splits)
    attention = Attention(6, 2, 20, 0.3, None, window, soft_cap=cap)
    pool, queries = torch.randn(300, 2, 2, 20).to(dtype), torch.randn(14, 6, 20).to(dtype)
    pool[:2], pool[280:] = 0, torch.nan  # the slots of padding, and some that are not in use
    sinks, slots = torch.randn(6) if cap else None, np.arange(265, 1, -1, dtype=np.int32)
    # 254 committed tokens, so the paths cross from one run of keys to the next. The rows fill two tiles.
    tree = SequenceRows(slots, [-1, -1, 0, 1, 3, 3, 2, 5, 7, 7], [0] * 11)
    batch = [SequenceRows(slots[:5], [], [0] * 3), tree]
    together = attend(TRITON, batch, queries, pool, attention, sinks)
    torch.testing.assert_close(together, attend(TORCH, batch, queries, pool, attention, sinks), atol=2e-3, rtol=0)
    path = SequenceRows(slots[[*range(254), *(254 + node for node in (1, 3, 5, 7, 9))]], [], [0])
    assert torch.equal(together[-1:], attend(TRITON, [path], queries[-1:], pool, attention, sinks))


@pytest.mark.parametrize("spoilt", [torch.inf, torch.nan])
def test_a_drafted_node_that_overflows_leaves_the_other_rows_as_they_were(spoilt):
    attention, pool, queries = Attention(2, 1, 16, 0.3, None, 0), torch.randn(9, 2, 1, 16), torch.randn(4, 2, 16)
    tree = [SequenceRows(np.arange(2, 9, dtype=np.int32), [-1, 0, -1], [0] * 4)]
    clean = attend(TRITON, tree, queries, pool, attention, None)
    pool[8] = spoilt  # the key and value of the last node, which no other row sees
    assert torch.equal(attend(TRITON, tree, queries, pool, attention, None)[:3], clean[:3])


def test_a_sigmoid_router_with_preferences_is_torchs_and_survives_nan():
    experts = Experts(5, 2, Dense(8), Router("sigmoid", eps=1e-6, scale=0.7, preference=True))
    logits, preference = torch.randn(3, 5), torch.randn(5)
    ours, theirs = (kernels.route(logits, experts, preference, None) for kernels in (TRITON, TORCH))
    torch.testing.assert_close(ours, theirs, check_dtype=False)
    assert TRITON.route(logits * torch.nan, experts, preference, None)[0].tolist() == [[0, 1]] * 3


def check_model(model):
    """A prompt's logits are those of transformers, and the same to the bit when its last tokens are in a tree."""
    backend, text = StaticBackend(model, "triton"), [5, 9, 14, 3]
    logits = backend.forward([Feed(cache := backend.open(), text, outputs=4)]).logits
    torch.testing.assert_close(logits, model(torch.tensor([text])).logits[0], atol=1e-4, rtol=0)
    backend.crop(cache, 2)
    assert torch.equal(backend.forward([Feed(cache, [14], [7, 3], [-1, -1], 3)]).logits[[0, 2]], logits[2:])


QUICK = ["llama/biases"]
OTHERS = [name for name in FAMILIES if name not in QUICK and not name.startswith(("lfm2", "qwen3_5"))]


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_a_family(name):
    check_model(family_model(name))


@pytest.mark.slow
def test_gated_attention_and_a_shared_expert():
    check_model(
        tiny_llama("qwen3_5_moe_text", **FAMILIES["qwen3_5_moe_text"] | {"layer_types": ["full_attention"] * 3})
    )


def smallest_model():
    return tiny_llama(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, hidden_size=16, vocab_size=32)


def test_one_graph_serves_other_trees_and_longer_contexts(monkeypatch):
    def capture(step):  # the tape doesn't see Triton's kernels, so this runs the step again on the same plan tensor
        output = step()
        return lambda: output.copy_(step()), output

    monkeypatch.setattr(graphs, "_capture_tape", capture)
    monkeypatch.setattr("foredraft.kernels.static.plan.ROW_BUCKETS", (1, 4))
    backend = StaticBackend(model := smallest_model(), "triton")
    backend.tuning = Tuning(graph=True, triton=True)
    backend.forward([Feed(cache := backend.open(), [5, 9])])
    backend.forward([Feed(cache, [14])])
    logits = backend.forward([Feed(cache, [3], [7, 8], [-1, 0], 3)]).logits
    torch.testing.assert_close(logits, model(torch.tensor([[5, 9, 14, 3, 7, 8]])).logits[0, 3:], atol=1e-4, rtol=0)
    assert len(backend.graphs) == 3


@pytest.mark.slow
def test_sampled_text_is_the_same_with_a_drafter():
    backend = StaticBackend(smallest_model(), "triton")
    backend.act_as_device()
    same_draws(backend, 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (None, None),
        (lambda out: out * (1 + 1e-4 * len(out)), "depend on the other rows"),
        (lambda out: -out, "away from torch's"),
    ],
)
def test_the_self_check_falls_back_to_torch_if_a_kernel_is_wrong(spoil, fault, monkeypatch):
    monkeypatch.setattr(Tuning, "choose", lambda *_: Tuning(triton=True, on_trial=True))
    if spoil:
        right = TritonKernels.attend
        monkeypatch.setattr(TritonKernels, "attend", lambda *arguments: spoil(right(*arguments)))
    backend = StaticBackend(smallest_model())
    assert backend.tuning.triton == (fault is None) and backend.pool.in_use == 0
    assert fault in backend.triton_fault if fault else backend.triton_fault is None
