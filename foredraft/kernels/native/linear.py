"""A lone int8 matrix on the library's kernels, for a drafter's own small network."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from foredraft.kernels.native.library import library
from foredraft.kernels.native.weights import as_parts, floats


class NativeLinear:
    """What `Backend.linear` gives."""

    def __init__(self, weight: Tensor, gated: bool, isa: int, threads: int) -> None:
        weight = weight.detach().to("cpu", torch.float32).contiguous()
        self._library, self._outputs, part = library(), len(weight) // (1 + gated), as_parts([weight])
        self.key = self._library.fd_create_linear(
            isa, threads, part.buffer_info()[0], weight.shape[1], self._outputs, gated
        )
        weakref.finalize(self, self._library.fd_free, self.key)

    def __call__(self, rows: Tensor) -> Tensor:
        rows = rows.contiguous()
        result = torch.empty((rows.shape[0], self._outputs), dtype=torch.float32, device="cpu")
        self._library.fd_apply(self.key, *floats(rows), result.data_ptr(), result.numel())
        return result
