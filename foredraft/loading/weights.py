"""`WeightSource`: a model's weights by role, as the bytes that are stored."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from foredraft.engine.errors import UnsupportedModelError
from foredraft.models.spec import ModelSpec, Role

FLOAT_FORMATS = ("F32", "F16", "BF16")
_GRID_FORMATS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


@dataclass(frozen=True, eq=False)
class Weight:
    """One stored tensor. `data` may be a view of a mapped file, which is unmapped when nothing refers to it."""

    name: str  # as its source calls it
    format: str  # one of FLOAT_FORMATS, or another of GGUF's types, such as "Q8_0"
    shape: tuple[int, ...]
    data: np.ndarray  # uint8 [shape[0], the bytes of a row], contiguous, not to be written; a vector is one row

    def floats(self) -> np.ndarray:
        """The values, in float32."""
        return self._decode(self.data).reshape(self.shape)

    def unsupported(self) -> UnsupportedModelError:
        """The error for a format that can't be read."""
        return UnsupportedModelError(f"its tensor {self.name} is of type {self.format}; use a Q4_K_M or Q8_0 file")

    def _decode(self, rows: np.ndarray) -> np.ndarray:
        if self.format == "BF16":  # the upper half of a float32
            return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        if self.format in FLOAT_FORMATS:
            return rows.view(np.float32 if self.format == "F32" else np.float16).astype(np.float32)
        import gguf  # not at the top, since it would slow every start

        try:
            return gguf.dequantize(rows, gguf.GGMLQuantizationType[self.format])
        except NotImplementedError:
            raise self.unsupported() from None


@cache
def grid_of(format: str) -> np.ndarray | None:
    """The grid that a format's weights are indexes into, or None if it has none.

    It is uint8 [entries, levels], and each byte numbers one of the grid's values from the smallest up.
    """
    if format not in _GRID_FORMATS:
        return None
    from gguf import quants  # not at the top, since it would slow every start

    decoder = getattr(quants, format)
    decoder.init_grid()
    return np.searchsorted(decoder.grid_map, decoder.grid[0, 0]).astype(np.uint8)


class WeightSource(ABC):
    """The tensors of `spec.shapes()`. A source checks on opening that it has just those, in those shapes."""

    spec: ModelSpec
    mtp: Callable[[int], Any] | None = None
    """If its files hold an MTP layer, opens that as `MtpWeights` which score so many tokens."""

    @abstractmethod
    def parts(self, role: Role) -> list[Weight]:
        """The tensors that make `role` when stacked by rows, such as Q, K and V. Any thread may ask."""

    def vector(self, role: Role) -> np.ndarray:
        """A norm's weight or a bias, in float32."""
        return np.concatenate([part.floats() for part in self.parts(role)])
