"""A head's step in the library: no size, id or number gets past its checks. The sanitizers run this too."""

import math
from array import array
from dataclasses import replace

import pytest
import torch

from foredraft import InputError
from foredraft.kernels.native.abi import CellOptions, floats, words
from foredraft.kernels.native.backend import NativeBackend
from foredraft.kernels.native.library import library
from foredraft.models.head_cell import FEATURES, CellInput, CellWeights
from tests.support import tiny_llama

HIDDEN, WIDTH, KINDS, TOKENS = 48, 20, 3, [5, 9, 200, 17]
ONES = torch.ones(1, HIDDEN)
QUESTION = CellInput(ONES, own=False, middle=ONES, text=words([17]), answer_start=0, copy=30, kind=1)


@pytest.fixture(scope="module")
def backend():
    return NativeBackend.from_model(tiny_llama())


@pytest.fixture
def weights():
    generator, lanes = torch.Generator().manual_seed(0), HIDDEN + 2
    shapes = (lanes, 3 * HIDDEN), (2 * WIDTH, lanes), (lanes, WIDTH), (KINDS, lanes), (4, HIDDEN), (4,)
    shapes += (lanes, HIDDEN), (FEATURES + 1, WIDTH), (FEATURES + 1,)
    *cell, output, offsets, middle, pointer, bias = (0.1 * torch.randn(shape, generator=generator) for shape in shapes)
    zeros, ones = torch.zeros(HIDDEN), torch.ones(HIDDEN)
    units = zeros, ones, zeros, ones, zeros
    return CellWeights(*cell, TOKENS, output, offsets, *units, middle, zeros, ones, pointer, bias, 1.0, 0.0)


def step(cell, sharpness=1.0, most=8, **changes):
    return cell(QUESTION._replace(**changes), sharpness, most)[1]


def test_it_names_its_tokens_and_the_copied_one_best_first(backend, weights):
    cell = backend.fused_cell(weights)
    assert step(cell, sharpness=0.0) == pytest.approx(dict.fromkeys([*TOKENS, 30], 1 / 6))
    assert step(cell, sharpness=0.0, copy=9) == pytest.approx(dict.fromkeys(TOKENS, 1 / 5))
    assert set(step(cell, text=words([7, 30, 9, 7]))) == {*TOKENS, 30, 7}
    ranked = list(step(cell).items())
    assert ranked == sorted(ranked, key=lambda pair: -pair[1])
    for most in (1, 2, 5, 1024):
        assert list(step(cell, most=most).items()) == ranked[:most]


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("text", [words([token]) for token in (-1, 259, 2**32 + 4, -(2**63))], "token id"),
        ("text", [words([token, 4]) for token in (-1, 259, 2**32 + 5, -(2**63))], "token id"),
        ("text", [words([]), words([4] * 65537)], "from 1 to 65536 tokens"),
        ("middle", [torch.ones(rows, size) for rows, size in ((0, 48), (1, 47), (1, 49), (2, 48))], "wrong size"),
        ("copy", [-1, 259, 2**32 + 5, 2**63 - 1], "token id"),
        ("kind", [-1, KINDS, 2**32], "kind of match"),
        ("most", [-1, 0, 1025], "from 1 to 1024"),
        ("sharpness", [-1.0, math.nan, math.inf], "sharpness"),
        ("state", [torch.ones(rows, size) for rows, size in ((0, 48), (1, 47), (1, 49), (2, 48))], "wrong size"),
        ("state", [torch.ones(1, HIDDEN).half(), torch.ones(HIDDEN, 2)[:, 0]], "contiguous float32"),
    ],
)
def test_a_bad_question_is_refused_and_changes_nothing(backend, weights, name, values, message):
    cell = backend.fused_cell(weights)
    before = step(cell)
    for value in values:
        with pytest.raises(InputError, match=message):
            step(cell, **{name: value})
    assert step(cell) == before


@pytest.mark.parametrize("name", ["mix", "middle", "gate_up", "down", "pointer", "output"])
def test_a_matrix_of_another_size_is_refused(backend, weights, name):
    rows, columns = getattr(weights, name).shape
    halved = [(rows, columns // 2), (rows, 1), (2, columns)]  # whose inputs would pass for several rows
    for shape in [(rows + 2, columns), (rows - 2, columns), (rows, columns + 1), (rows, 2 * columns), *halved]:
        with pytest.raises(InputError, match=r"wrong size|don't fit"):
            step(backend.fused_cell(replace(weights, **{name: torch.ones(shape)})))


def test_lists_of_another_size_are_refused(backend, weights):
    for change in (
        {"tokens": []},
        {"tokens": [*TOKENS, 1]},
        {"offsets": torch.ones(3)},
        {"pointer_bias": torch.ones(FEATURES)},
        {"centre": torch.ones(HIDDEN + 1)},
        {"kinds": torch.ones(0)},
        {"kinds": torch.ones(0), "centre": torch.ones(0), "offsets": torch.ones(2)},
    ):
        with pytest.raises(InputError, match=r"wrong size|don't fit"):
            backend.fused_cell(replace(weights, **change))


def test_wrong_ids_and_missing_buffers_are_refused(backend, weights):
    calls, model, w = library(), backend._model, weights
    given = w.mix, w.middle, w.gate_up, torch.cat([w.down, w.pointer]), w.output
    matrices = [backend.linear(matrix, gated=matrix is w.gate_up) for matrix in given]
    tokens, vectors = words(TOKENS), torch.ones(7 * HIDDEN + len(TOKENS) + FEATURES + 1 + HIDDEN + 2).numpy()
    creation = [*(matrix.key for matrix in matrices), *tokens.buffer_info(), *floats(vectors), 1.0, 0.0]

    def create(*given):
        return calls.fd_create_cell(CellOptions(*given[:5], given[5:7], given[7:9], *given[9:]))

    cell = create(*creation)
    state, after, best, chances = array("f", [1] * HIDDEN), array("f", [0] * HIDDEN), words([0]), array("f", [0])
    question = [
        cell,
        model,
        1,
        0,
        30,
        0,
        1.0,
        *tokens.buffer_info(),
        None,
        state.buffer_info()[0],
        *after.buffer_info(),
    ]
    question += [best.buffer_info()[0], *chances.buffer_info()]

    def refused(function, arguments, places, values):
        for place in places:
            for value in values:
                with pytest.raises(InputError):
                    function(*arguments[:place], value, *arguments[place + 1 :])

    refused(create, creation, range(5), [-1, 0, model, cell, 2**62])
    refused(create, creation, [5, 7], [None])
    refused(create, creation, [6, 8], [-(2**63), -1, 0, 1])
    refused(calls.fd_step, question, [0, 1], [-1, 0, matrices[0].key, 2**62])
    refused(calls.fd_step, question, [7, 10, 11, 13, 14], [None])
    refused(calls.fd_step, question, [8, 12, 15], [-1, 0, 2**32 + 1, 2**32 + HIDDEN])
    for hidden in (24, 64):
        other = NativeBackend.from_model(tiny_llama(hidden_size=hidden))
        refused(calls.fd_step, question, [1], [other._model])

    del matrices  # the cell keeps them alive
    assert calls.fd_step(*question) == 1
    calls.fd_free(cell)
    refused(calls.fd_step, question, [0], [cell])


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38, 0.0])
def test_no_number_in_the_weights_or_the_state_gives_a_false_chance(backend, weights, value):
    answers = [step(backend.fused_cell(weights), **{name: ONES * value}) for name in ("state", "middle")]
    for name, given in vars(weights).items():
        if name != "tokens":
            for places in ([0], slice(None)):
                spoilt = torch.as_tensor(given).clone()
                spoilt.view(-1)[places] = value
                cell = backend.fused_cell(replace(weights, **{name: spoilt if spoilt.ndim else value}))
                state, chances = cell(QUESTION._replace(text=words([*range(40, 60), 9, 17])), 1.0, 8)
                answers += [chances, step(cell, state=state, own=True, copy=9)]
    for chances in answers:
        assert set(chances) <= {*TOKENS, 30, *range(40, 60)}
        assert all(chance > 0 for chance in chances.values()) and sum(chances.values()) <= 1 + 1e-6
