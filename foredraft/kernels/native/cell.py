"""A draft head on the library's kernels, in int8 (`src/cell.h`)."""

from __future__ import annotations

import weakref
from array import array
from typing import TYPE_CHECKING, Any

import torch

from foredraft.engine.cell import CellWeights
from foredraft.kernels.native.library import library, words
from foredraft.kernels.native.weights import floats

if TYPE_CHECKING:
    from foredraft.kernels.native.backend import NativeBackend


class NativeCell:
    """What `Backend.fused_cell` gives."""

    def __init__(self, weights: CellWeights, backend: NativeBackend, model: int) -> None:
        self._library, self._backend, self._model = library(), backend, model  # the backend keeps the model alive
        linear, w = backend.linear, weights
        matrices = linear(w.mix), linear(w.gate_up, gated=True), linear(w.down), linear(w.output)
        units = w.state_mean, w.state_scale, w.token_mean, w.token_scale, w.centre
        vectors, tokens = torch.cat([*units, w.offsets, w.kinds.flatten()]), words(w.tokens)
        self._key = self._library.fd_create_cell(
            *(matrix.key for matrix in matrices), *tokens.buffer_info(), *floats(vectors), w.gain, w.foreign_bias
        )
        weakref.finalize(self, self._library.fd_free, self._key)

    def __call__(
        self, state: Any, own: bool, token: int, copy: int, kind: int, sharpness: float, most: int
    ) -> tuple[Any, dict[int, float]]:
        address, size = state.buffer_info() if own else floats(state)
        after, tokens, chances = array("f", (0,)) * size, array("q", (0,)) * most, array("f", (0,)) * most
        question = own, token, copy, kind, sharpness
        buffers = address, *after.buffer_info(), tokens.buffer_info()[0], *chances.buffer_info()
        count = self._library.fd_step(self._key, self._model, *question, *buffers)
        return after, dict(zip(tokens[:count], chances, strict=False))
