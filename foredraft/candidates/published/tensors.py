"""The tensors of a published head: in safetensors, in a pickle of torch's, in GGUF, or in memory."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.loading.gguf_file import GgufFile
from foredraft.loading.stored import StoredTensor

_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
}


class HeadTensor(NamedTuple):
    key: str
    """Its name in the file."""
    dtype: str
    """That of what `read` gives, as safetensors spells it."""
    shape: list[int]
    read: Callable[[slice], Tensor]
    """Gives these rows."""


def tensors_in(folder: Path) -> list[HeadTensor]:
    """Those of the folder's safetensors files, or if there are none, of its pickles."""
    for stem, suffix, read in (("model", "safetensors", _in_safetensors), ("pytorch_model", "bin", _in_pickle)):
        if paths := list(folder.glob(f"{stem}.{suffix}")) or sorted(folder.glob(f"{stem}-*-of-*.{suffix}")):
            return [tensor for path in paths for tensor in read(path)]
    raise InputError("it has no model.safetensors and no pytorch_model.bin; download it again")


def tensors_of(state: Mapping[str, Tensor]) -> list[HeadTensor]:
    """Those of a `state_dict`."""
    return [
        HeadTensor(
            key, _TYPE_NAMES.get(tensor.dtype, str(tensor.dtype)), list(tensor.shape), tensor.detach().__getitem__
        )
        for key, tensor in state.items()
    ]


def tensors_in_gguf(file: GgufFile) -> list[HeadTensor]:
    """Quantised ones are unpacked as they are read."""
    return [HeadTensor(key, "F32", list(each.shape), partial(_unpack, each)) for key, each in file.tensors.items()]


def _unpack(tensor: StoredTensor, rows: slice) -> Tensor:
    weight = tensor.read()
    if len(weight.shape) == 1:
        return torch.from_numpy(weight.floats()[rows])
    data = weight.data[rows]
    return torch.from_numpy(replace(weight, shape=(len(data), *weight.shape[1:]), data=data).floats())


def _in_safetensors(path: Path) -> list[HeadTensor]:
    with _open(path) as file:
        headers = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        return [
            HeadTensor(key, header.get_dtype(), header.get_shape(), partial(_read, path, key))
            for key, header in headers.items()
        ]


def _read(path: Path, key: str, rows: slice) -> Tensor:
    with _open(path) as file:
        return file.get_slice(key)[rows]


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path.name} is truncated or not safetensors ({error}); download it again") from None


def _in_pickle(path: Path) -> list[HeadTensor]:
    """With `weights_only`, torch builds tensors and plain containers, and runs no code that the file names."""
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:  # torch's own message advises turning the check off
        raise UnsupportedModelError(
            f"{path.name} is damaged, or holds objects other than tensors, which are not loaded since they could run "
            "code; download it again, or use a copy in safetensors"
        ) from None
    except MemoryError:
        raise
    except Exception:  # a damaged file gives errors of many kinds
        raise InputError(f"{path.name} is truncated or not a file of torch's; download it again") from None
    if not isinstance(state, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
        raise UnsupportedModelError(f"{path.name} holds something other than tensors by name; save its state_dict")
    return tensors_of(state)
