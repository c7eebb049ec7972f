"""Reads a GGUF file: its metadata, and its tensors one at a time, in forms that the library packs."""

from __future__ import annotations

import math
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.kernels.native.weights import Blocks

_FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_BLOCKS = {Type.Q8_0: "int8", Type.Q4_0: "int4"}
_STRETCH = 1 << 20  # weights that are held as floats at a time, on their way from another type to Q8_0
_LENGTH, _ARRAY = struct.Struct("<Q"), struct.Struct("<IQ")


class _Reader(gguf.GGUFReader):
    """The stock reader makes a memory map of each item of an array, which for a vocabulary takes many seconds."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY or self.endianess != gguf.GGUFEndian.LITTLE:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        (kind, count), end = _ARRAY.unpack_from(data, orig_offs), orig_offs + _ARRAY.size
        parts: list[Any] = []
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                start = end + _LENGTH.size
                end = start + _LENGTH.unpack_from(data, end)[0]
                parts.append(data[start:end])
        elif kind in self.gguf_scalar_to_np:
            parts.append(np.frombuffer(data, self.gguf_scalar_to_np[kind], count, end))
            end += parts[0].nbytes
        else:
            return super()._get_field_parts(orig_offs, raw_type)
        return end - orig_offs, parts, list(range(len(parts))), [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType(kind)]


class GgufFile:
    """A whole, little-endian model in one file."""

    def __init__(self, path: str | Path) -> None:
        self.path = path
        with open(path, "rb") as file:
            if file.read(4) != b"GGUF":
                raise InputError(f"{path} is not a GGUF file; download or convert it again")
        try:
            reader = _Reader(path)
            self.metadata: dict[str, Any] = {name: field.contents() for name, field in reader.fields.items()}
        except (ValueError, LookupError, ArithmeticError, struct.error) as error:
            raise InputError(
                f"{path} is truncated, or GGUF of an unknown kind ({error}); download or convert it again"
            ) from None
        if reader.endianess != gguf.GGUFEndian.LITTLE:
            raise UnsupportedModelError("it is big-endian; convert it with gguf-convert-endian")
        if (count := self.metadata.get("split.count", 1)) not in (0, 1):
            raise UnsupportedModelError(f"it is one of {count} parts; join them with `llama-gguf-split --merge`")
        self.types = {tensor.name: tensor.tensor_type for tensor in reader.tensors}
        self.shapes = {tensor.name: tuple(tensor.shape.tolist()[::-1]) for tensor in reader.tensors}
        self._spans = {tensor.name: (tensor.data_offset, tensor.n_bytes) for tensor in reader.tensors}

    def require(self, key: str) -> Any:
        if key not in self.metadata:
            raise InputError(f"{self.path} lacks the metadata {key}; convert the model again")
        return self.metadata[key]

    @property
    def converted_types(self) -> list[str]:
        """The types in the file that the kernels lack."""
        return sorted({kind.name for kind in self.types.values() if kind not in _FLOATS and kind not in _BLOCKS})

    def tensor(self, name: str, rows: np.ndarray | None = None) -> Tensor | Blocks:
        """Floats, Q8_0 and Q4_0 as they are; a matrix of another type as Q8_0. `rows` puts them in a new order."""
        if name not in self.types:
            raise InputError(f"{self.path} lacks the tensor {name}; convert the model again")
        kind, shape, (offset, size) = self.types[name], self.shapes[name], self._spans[name]
        if not 1 <= len(shape) <= 2 or not size or (rows is not None and len(rows) != shape[0]):
            raise InputError(f"{self.path} has a tensor {name} of shape {list(shape)}, which its metadata rules out")
        # Read, not mapped, so that the pages already packed don't stay in this process.
        data = np.fromfile(self.path, np.uint8, size, offset=offset)
        if len(shape) == 1:
            vector = self._floats(name, data)
            return torch.from_numpy(vector if rows is None else vector[rows])
        data = data.reshape(shape[0], -1)
        data = data if rows is None else data[rows]
        if kind in _FLOATS:
            return torch.from_numpy(data).view(_FLOATS[kind])
        if kind not in _BLOCKS:
            stretches = np.array_split(data, min(math.ceil(math.prod(shape) / _STRETCH), len(data)))
            data = np.concatenate([gguf.quantize(self._floats(name, each), Type.Q8_0) for each in stretches])
        return Blocks(torch.from_numpy(data), _BLOCKS.get(kind, "int8"), shape)

    def _floats(self, name: str, data: np.ndarray) -> np.ndarray:
        try:
            return gguf.dequantize(data, self.types[name])
        except NotImplementedError:
            raise UnsupportedModelError(
                f"its tensor {name} is of type {self.types[name].name}; use a Q8_0 or Q4_0 file"
            ) from None
