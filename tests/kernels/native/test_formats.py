"""Every GGUF type of integer levels, on random blocks, against the `gguf` package's reading of them."""

import ctypes
from functools import cache

import gguf
import numpy as np
import pytest

from foredraft import InputError, UnsupportedModelError
from foredraft.candidates.auto import AutoDrafter
from foredraft.candidates.self_draft import SelfDrafter
from foredraft.engine.backend import Feed
from foredraft.engine.target import Target
from foredraft.kernels.native import abi
from foredraft.kernels.native.backend import NativeBackend
from foredraft.kernels.native.library import available_isas, library, weight_formats
from foredraft.loading.weights import FLOAT_FORMATS, Weight, grid_of
from foredraft.models.spec import Role
from tests.support import tiny_llama

KINDS = [kind for kind in weight_formats() if not kind.startswith(FLOAT_FORMATS)]
WIDENED = {"Q2_K": 100, "Q3_K": 114, "TQ1_0": 100, "TQ2_0": 100, "NVFP4": 160}  # the bytes of 256 weights, packed
VOCAB, HIDDEN = 259, 256


@cache
def valid_blocks(kind, smallest, largest):
    """Random bytes, less the blocks whose largest weight is out of this range."""
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    blocks = np.random.default_rng(0).integers(0, 256, (6000, size), np.uint8)
    if kind == "NVFP4" and largest < 100:  # its four scales are seldom all small
        blocks[:, :4] %= 32
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])).max(-1)
    return blocks[(smallest <= sizes) & (sizes <= largest)]


def random_weight(kind, rows, inputs, sizes=(0.02, 0.5)):
    random = np.random.default_rng([rows, inputs, *kind.encode()])
    if kind in ("F16", "F32"):
        data = random.normal(0, 0.1, (rows, inputs)).astype(np.float16 if kind == "F16" else np.float32).view(np.uint8)
    else:
        count = inputs // gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
        data = random.choice(valid_blocks(kind, *sizes), (rows, count)).reshape(rows, -1)
    return Weight("random", kind, (rows, inputs), data)


@cache
def model():
    return tiny_llama(hidden_size=HIDDEN, intermediate_size=256, num_hidden_layers=1, tie_word_embeddings=True)


def backend_with(weights_for, **options):
    """`weights_for(role, parts)` may give other parts for a matrix."""
    source = NativeBackend.check_model(model())
    stored = source.parts
    source.parts = lambda role: (len(stored(role)[0].shape) == 2 and weights_for(role, stored(role))) or stored(role)
    return NativeBackend.from_weights(source, **options)


def all_of(*kinds):
    """Gives a matrix's parts these types in turn."""
    return lambda _, parts: [random_weight(kinds[n % len(kinds)], *part.shape) for n, part in enumerate(parts)]


def product(weights, rows, isa, threads=1):
    parts = abi.part_list((weight.data, weight.format) for weight in weights)
    for part, weight in zip(parts, weights, strict=True):
        if (grid := grid_of(weight.format)) is not None:
            part.grid = grid.ctypes.data, grid.size
    outputs = sum(len(weight.data) for weight in weights)
    source = abi.MatrixSource(parts=(ctypes.addressof(parts), len(parts)), inputs=rows.shape[1], outputs=outputs)
    linear = library().fd_create_linear(available_isas().index(isa), threads, source)
    result = np.empty((len(rows), outputs), np.float32)
    library().fd_apply(linear, *abi.floats(rows), *abi.floats(result))
    library().fd_free(linear)
    return result


def whole_inputs(rows, inputs):
    """Integers times a power of two for each block, with 127 as its largest, which rounding to 8 bits leaves alone."""
    random = np.random.default_rng(1)
    levels = random.integers(-127, 128, (rows, inputs // 32, 32))
    levels[..., 5] = 127
    return (levels * 2.0 ** random.integers(-3, 3, (rows, inputs // 32, 1))).reshape(rows, -1).astype(np.float32)


def relative_error(got, expected):
    return np.abs(got - expected).max() / np.abs(expected).max()


def test_the_library_has_every_type_that_the_gguf_package_reads():
    assert {kind.name for kind in gguf.quants._type_traits} - {"BF16"} <= set(KINDS)


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("kind", KINDS)
def test_the_packed_weights_are_the_files(kind, isa, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_ISA", isa)
    embedding = random_weight(kind, VOCAB, HIDDEN, sizes=(0, 3e38))
    backend = backend_with(lambda role, _: role == Role("embedding") and [embedding])
    assert np.array_equal(backend.token_vectors(range(VOCAB)), embedding.floats())


@pytest.mark.parametrize("kind", KINDS)
def test_the_packed_weights_are_about_as_small_as_the_files(kind):
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    backend, floats = backend_with(all_of(kind)), backend_with(all_of("F16"))
    packed = 512 * backend.weight_bytes / floats.weight_bytes
    if kind in WIDENED or grid_of(kind) is not None:
        assert packed == WIDENED.get(kind, 146)
    else:
        assert 1 <= packed / (256 // weights * size) < 1.03


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("kind", KINDS)
def test_products_are_right_and_have_the_same_bits_for_any_rows_and_threads(kind, isa):
    """The rows are more than a band, the inputs more than a chunk, and the outputs no whole number of panels."""
    weight, rows = random_weight(kind, 41, 768), whole_inputs(91, 768)
    together = product([weight], rows, isa, threads=2)
    assert relative_error(together, rows.astype(float) @ weight.floats().T) < 1e-6
    for count in range(1, 18):
        assert np.array_equal(product([weight], rows[-count:], isa), together[-count:])


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("kind", KINDS)
def test_the_largest_levels_and_inputs_overflow_no_sum(kind, isa):
    """Bytes that are all alike give blocks of one level. The main scales are set apart, to a finite number."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = np.repeat(np.arange(256, dtype=np.uint8)[:, None], 256 // weights * size, 1)
    scale_at = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208, "TQ1_0": 52, "TQ2_0": 64}.get(kind, 0)
    for start in range(scale_at, data.shape[1], size):
        data[:, start : start + (4 if kind in ("Q2_K", "Q4_1", "Q5_1", "Q4_K", "Q5_K") else 2)] = 0x70
    weight = Weight("alike", kind, (256, 256), data)
    with np.errstate(all="ignore"):
        weight = Weight("alike", kind, (-1, 256), data[np.isfinite(weight.floats()).all(-1)])
    rows = np.repeat(np.float32([[127], [-127]] * 10), 256, 1)
    expected, sizes = rows.astype(float) @ weight.floats().T, 127 * np.abs(weight.floats()).sum(-1)
    for count in (2, 10, 20):
        assert (np.abs(product([weight], rows[:count], isa) - expected[:count]) <= 1e-5 * sizes).all()


@pytest.mark.parametrize("isa", available_isas())
def test_each_part_of_a_matrix_keeps_its_own_type(isa):
    weights = [
        random_weight(*each, 256) for each in [("Q4_K", 70), ("Q4_K", 3), ("F16", 1), ("Q6_K", 45), ("IQ2_S", 9)]
    ]
    for count in (1, 20):
        rows = whole_inputs(count, 256)
        apart = np.concatenate([product([weight], rows, isa) for weight in weights], axis=1)
        assert np.array_equal(product(weights, rows, isa, threads=3), apart)


def logits_of(backend, tokens=range(3, 30)):
    return np.asarray(backend.forward([Feed(backend.open(), list(tokens), outputs=len(tokens))]).logits)


def as_floats(weights_for):
    def floats(role, parts):
        return [Weight("floats", "F32", part.shape, part.floats().view(np.uint8)) for part in weights_for(role, parts)]

    return floats


@pytest.mark.parametrize("isa", available_isas())
def test_a_model_of_mixed_types_gives_the_logits_and_the_copy_of_its_weights(isa, monkeypatch):
    """Q, K and V differ in type, and so do gate and up."""
    monkeypatch.setenv("FOREDRAFT_ISA", isa)
    kinds = all_of("Q5_K", "Q6_K", "Q8_0")
    mixed, floats = backend_with(kinds), backend_with(as_floats(kinds))
    assert mixed.weight_bytes < 0.21 * floats.weight_bytes
    assert relative_error(logits_of(mixed), logits_of(floats)) < 0.1
    # Their caches differ in precision, and otherwise the copies would be the same.
    copies = [logits_of(backend.low_bit_copy("int4"), [7]) for backend in (mixed, floats)]
    assert relative_error(*copies) < 0.02


def test_gate_and_up_in_two_types_give_the_bits_that_they_give_in_one():
    def in_q4_0(up_widened):
        def weights_for(role, parts):
            weights = all_of("Q4_0")(role, parts)
            if up_widened and role.name == "gate_up":
                blocks = weights[1].data.reshape(-1, 18)
                levels = np.hstack([blocks[:, 2:] & 15, blocks[:, 2:] >> 4]) - np.uint8(8)
                weights[1] = Weight("up", "Q8_0", parts[1].shape, np.hstack([blocks[:, :2], levels]).reshape(256, -1))
            return weights

        return backend_with(weights_for, threads=2)

    one, two = in_q4_0(False), in_q4_0(True)
    assert two.weight_bytes > one.weight_bytes
    for tokens in ([5], range(3, 30)):
        assert np.array_equal(logits_of(one, tokens), logits_of(two, tokens))


@pytest.mark.parametrize("kind", KINDS)
def test_logits_have_the_same_bits_alone_in_a_tree_and_in_a_batch(kind):
    plain, threaded = (backend_with(all_of(kind, kind, "Q6_K"), threads=threads) for threads in (1, 3))
    cache, tokens = plain.open(), list(range(3, 15))
    alone = np.concatenate([plain.forward([Feed(cache, [token])]).logits for token in tokens])
    tree = Feed(threaded.open(), tokens[:2], [99, tokens[2], 98, tokens[3]], [-1, -1, 0, 1], outputs=4)
    batch = np.asarray(threaded.forward([tree, Feed(threaded.open(), tokens, outputs=12)]).logits)
    assert np.isfinite(alone).all() and np.array_equal(batch[[1, 3]], alone[2:4]) and np.array_equal(batch[4:], alone)


@pytest.mark.parametrize(
    ("kind", "dtype", "rounded"),
    [("IQ4_XS", "int4", False), ("Q4_K", "int4", False), ("Q5_K", "int8", True), ("Q6_K", "int8", True)],
)
def test_int4_rounds_only_wider_levels(kind, dtype, rounded):
    stored, int8, int4 = (backend_with(all_of(kind), dtype=each) for each in ("auto", "int8", "int4"))
    assert (stored.dtype, int8.dtype, int4.dtype) == (dtype, dtype, "int4")
    assert np.array_equal(logits_of(int8), logits_of(stored))
    assert np.array_equal(logits_of(int4), logits_of(stored)) != rounded


def test_a_type_without_a_kernel_is_refused_by_name():
    unknown = Weight("token_embd.weight", "Q8_K", (VOCAB, HIDDEN), np.zeros((VOCAB, 292), np.uint8))
    with pytest.raises(UnsupportedModelError, match=r"token_embd\.weight is of type Q8_K"):
        backend_with(lambda role, _: role == Role("embedding") and [unknown])


def test_a_grid_of_the_wrong_size_is_refused(monkeypatch):
    monkeypatch.setattr("foredraft.kernels.native.builder.grid_of", lambda _: grid_of("IQ2_XXS"))
    with pytest.raises(InputError, match="grid has the wrong size"):
        backend_with(all_of("IQ2_S"))


@pytest.mark.parametrize(("kind", "copied"), [("Q8_0", True), ("Q6_K", True), ("Q5_K", False), ("Q4_K", False)])
def test_auto_copies_a_target_that_is_wide_enough_for_it_to_pay(kind, copied, monkeypatch):
    monkeypatch.setattr("foredraft.candidates.auto._SMALLEST_FOR_SELF", 0)
    target, drafter = Target(backend_with(all_of(kind))), AutoDrafter()
    drafter.bind(target)
    assert any(member.name == "self" for member in drafter.members) == copied
    SelfDrafter().bind(target)  # whoever asks for a copy gets one
