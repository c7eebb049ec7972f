"""A draft head on the library's kernels (`src/cell.h`)."""

from __future__ import annotations

import weakref
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from foredraft.engine.arrays import to_numpy
from foredraft.engine.errors import InputError
from foredraft.kernels.native.abi import CellOptions, floats, words
from foredraft.kernels.native.library import library
from foredraft.kernels.native.linear import NativeLinear
from foredraft.models.head_cell import CellInput, CellWeights


class NativeCell:
    """What `NativeBackend.fused_cell` gives."""

    def __init__(self, weights: CellWeights, linear: Callable[..., NativeLinear], model: int) -> None:
        """`linear` is the backend's method. Holding it keeps the backend, and so the library's `model`, alive."""
        self._library, self._linear, self._model, w = library(), linear, model, weights
        if w.pointer.shape[1] != w.down.shape[1]:
            raise InputError("the head's matrices don't fit together")
        down = np.concatenate([to_numpy(w.down), to_numpy(w.pointer)])
        matrices = linear(w.mix), linear(w.middle), linear(w.gate_up, gated=True), linear(down), linear(w.output)
        units = w.state_mean, w.state_scale, w.token_mean, w.token_scale, w.middle_mean, w.middle_gain, w.centre
        vectors = np.concatenate([to_numpy(each).ravel() for each in (*units, w.offsets, w.pointer_bias, w.kinds)])
        keys, tokens = [matrix.key for matrix in matrices], words(w.tokens)
        options = CellOptions(*keys, tokens.buffer_info(), floats(vectors), w.gain, w.foreign_bias)
        self._key = self._library.fd_create_cell(options)
        weakref.finalize(self, self._library.fd_free, self._key)

    def __call__(self, given: CellInput, sharpness: float, most: int) -> tuple[Any, dict[int, float]]:
        state: Any = given.state if given.own else to_numpy(given.state)
        middle = None if given.middle is None else to_numpy(given.middle)
        address, size = state.buffer_info() if given.own else floats(state)
        if middle is not None and middle.size != size:
            raise InputError("the middle layer's state has the wrong size")
        after, tokens, chances = array("f", (0,)) * size, array("q", (0,)) * most, array("f", (0,)) * most
        inputs = given.own, given.answer_start, given.copy, given.kind, sharpness, *given.text.buffer_info()
        buffers = floats(middle)[0], address, *after.buffer_info(), tokens.buffer_info()[0], *chances.buffer_info()
        count = self._library.fd_step(self._key, self._model, *inputs, *buffers)
        return after, dict(zip(tokens[:count], chances, strict=False))
