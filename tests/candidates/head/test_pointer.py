"""The head's pointer, against a few obvious loops, and the library's against torch's."""

import math

import numpy as np
import pytest
import torch

from foredraft.candidates.head.file import Sizes
from foredraft.candidates.head.network import Head
from foredraft.candidates.head.pointer import Text, features
from foredraft.candidates.head.step import cell_step
from foredraft.kernels.native.abi import words
from foredraft.kernels.native.backend import NativeBackend
from foredraft.kernels.static.backend import StaticBackend
from foredraft.models.head_cell import SHORTLIST, CellInput
from tests.support import tiny_llama


def plain_features(text, answer_start, place):
    last = len(text) - 1

    def same(back):
        return back < place and text[last - back] == text[place - 1 - back]

    def echo(at):
        recent = sum(0.8**back for back, token in enumerate(text[::-1][:16]) if token == text[at])
        return recent / text.count(text[at]) if last - at >= 16 else 0

    matches = [all(map(same, range(length))) for length in (1, 2, 3, 4, 6, 12)]
    nearby = sum(echo(at) for at in range(len(text)) if 0 < abs(at - place) <= 12)
    recency, common = 2 / (2 + last - place), math.log(text.count(text[place])) / 2
    return [1, *matches, same(1), same(2), place >= answer_start, recency, common, nearby]


def repetitive_text(rng, size, kinds):
    text = rng.integers(kinds, size=size)
    text[size - size // 3 :] = text[: size // 3]
    return text


@pytest.mark.parametrize(("size", "rows"), [(1, 1), (3, 3), (20, 5), (60, 30)])
def test_each_row_has_the_features_of_its_own_text(size, rows):
    text = repetitive_text(np.random.default_rng(size), size, 6)
    for length, found in enumerate(features(Text(text, size // 2, rows)), size - rows + 1):
        wanted = [plain_features(text[:length].tolist(), size // 2, place) for place in range(length)]
        assert found[:length] == pytest.approx(np.array(wanted, float), abs=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_the_library_points_as_torch_does(seed):
    """The matrices are zeros, so that rounding them to int8 hides no fault."""
    rng, head = np.random.default_rng(seed), Head(Sizes(48, 32, 16))
    weights = {name: tensor.numpy() for name, tensor in head.state_dict().items()}
    weights |= {name: rng.normal(size=weights[name].shape).astype(np.float32) for name in ("pointer_bias", "bias")}
    weights |= {"vocabulary": np.arange(0, 32, 2), "state_mean": rng.normal(size=48).astype(np.float32) / 4}
    weights["state_scale"][:] = weights["token_scale"][:] = 1
    weights["kinds"][:, -2:] = 1.5, -1
    text = repetitive_text(rng, [1, 5, 90, 400][seed % 4], 60).tolist()
    given = CellInput(torch.ones(1, 48), False, None, words(text), len(text) // 2, text[-1], 0)
    backends = NativeBackend.from_model(tiny_llama()), StaticBackend(tiny_llama())
    native, in_torch = (cell_step(weights, backend)(given, 0.3, 100)[1] for backend in backends)
    assert native == pytest.approx(in_torch, rel=1e-3)
    foreign = set(text) - set(weights["vocabulary"]) - {text[-1]}
    assert len(foreign & set(native)) == min(len(foreign), SHORTLIST)
