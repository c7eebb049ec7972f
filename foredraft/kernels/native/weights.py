"""Hands a model's tensors to the library one matrix at a time, from files or from memory."""

from __future__ import annotations

import json
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm.auto import tqdm

from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.kernels.llama import LlamaShape
from foredraft.kernels.native.library import FORMATS, ROUNDED, library, words

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

# In the order of the library's enums.
_ROLES = ("qkv", "output", "gate_up", "down", "embedding", "head")
_LAYER_NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")
_FINAL_NORM, _INV_FREQ = 4, 5


@dataclass(frozen=True)
class Blocks:
    """A matrix that is rounded already, in GGUF's Q8_0 (`dtype` is "int8") or Q4_0 ("int4")."""

    data: Tensor  # [outputs, the bytes of a row], uint8, contiguous
    dtype: str
    shape: tuple[int, ...]


class Tensors(Protocol):
    """A model's tensors, by the names that transformers gives them. A matrix may be `Blocks`."""

    def __contains__(self, name: str, /) -> bool: ...

    def __getitem__(self, name: str, /) -> Any: ...


class TensorFiles:
    """The tensors of a safetensors checkpoint, sharded or not."""

    def __init__(self, file: Callable[[str], Path | None]) -> None:
        self._paths: dict[str, Path] = {}
        for path in [single] if (single := file("model.safetensors")) else _shards(file):
            with _open(path) as tensors:
                self._paths |= dict.fromkeys(tensors.keys(), path)
        if EMBEDDING not in self._paths:
            raise UnsupportedModelError(f"its checkpoint has no tensor named {EMBEDDING}")

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._paths:
            raise InputError(f"the checkpoint lacks {name}, which its config calls for")
        # Mapped anew for each tensor, so that the pages already read don't stay in this process.
        with _open(self._paths[name]) as tensors:
            return tensors.get_tensor(name)


def _shards(file: Callable[[str], Path | None]) -> list[Path]:
    index = file("model.safetensors.index.json")
    if index is None:
        raise UnsupportedModelError("it has no model.safetensors")
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is not an index of shards ({error}); download or save it again") from None
    paths = {name: file(name) for name in names}
    if missing := [name for name, path in paths.items() if path is None]:
        raise InputError(f"{index} names {missing[0]}, which is missing; download or save it again")
    return [path for path in paths.values() if path]


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or not safetensors ({error}); download or save it again") from None


def pack(model: int, shape: LlamaShape, tensors: Tensors, dtype: str = "auto", *, progress: bool = False) -> str:
    """Fill the library's `model`. With "int8" or "int4", a matrix that is wider is rounded as it comes.
    With "bfloat16", one that is in bf16 uses the CPU's bf16 dot products, if it has them.

    Returns the dtype that most of the layers' matrices have, "auto" for fp32 arithmetic.
    """
    asked = {"int8": "int8", "int4": "int4", "bfloat16": torch.bfloat16}.get(dtype, torch.float32)

    def matrix(layer: int, role: str, modules: Sequence[str], *, biased: bool = False) -> int:
        parts = [tensors[f"{module}.weight"] for module in modules]
        parts = [part if isinstance(part, Blocks) else part.contiguous() for part in parts]
        if foreign := [part.dtype for part in parts if part.dtype not in FORMATS]:
            raise UnsupportedModelError(f"{modules[0]} has weights of type {foreign[0]}")
        bias = torch.cat([tensors[f"{module}.bias"].float().flatten() for module in modules]) if biased else None
        listed = as_parts(parts)
        inputs = {"output": shape.heads * shape.head_dim, "down": shape.intermediate}.get(role, shape.hidden)
        # An error in these two goes straight into the logits, so they keep 8 bits.
        widest = "int8" if asked == "int4" and role in ("embedding", "head") else asked
        try:
            if any(part.shape[1:] != (inputs,) for part in parts):
                raise InputError("its size doesn't match the config")
            weights = listed.buffer_info()[0], len(parts), *floats(bias)
            return library().fd_set_matrix(model, layer, _ROLES.index(role), *weights, FORMATS[widest])
        except InputError as error:
            raise InputError(f"cannot load {modules[0]}, of shape {list(parts[0].shape)}: {error}") from None

    def vector(layer: int, which: int, name: str) -> None:
        values = tensors[name].float().contiguous()
        try:
            library().fd_set_vector(model, layer, which, *floats(values))
        except InputError as error:
            raise InputError(f"cannot load {name}, of shape {list(values.shape)}: {error}") from None

    # The largest come first, while there is nothing else in memory beside their two copies.
    tied = shape.tied and (HEAD not in tensors or torch.equal(tensors[HEAD], tensors[EMBEDDING]))
    matrix(0, "embedding", [EMBEDDING.removesuffix(".weight")])
    if not tied:
        matrix(0, "head", [HEAD.removesuffix(".weight")])
    vector(0, _FINAL_NORM, "model.norm.weight")
    library().fd_set_vector(model, 0, _INV_FREQ, *floats(shape.inv_freq))
    formats: Counter[int] = Counter()
    for layer in tqdm(range(shape.layers), "Loading", unit="layer", leave=False, disable=None if progress else True):
        for role, modules in shape.projections(layer).items():
            formats[matrix(layer, role, modules, biased=shape.has_bias(role))] += 1
        for which, norm in enumerate(_LAYER_NORMS[: 4 if shape.qk_norm else 2]):
            vector(layer, which, f"model.layers.{layer}.{norm}.weight")
    return ROUNDED.get(formats.most_common(1)[0][0], "auto")


def as_parts(tensors: Iterable[Tensor | Blocks]) -> array[int]:
    """The library's `Part` for each of these contiguous tensors, which must outlive its use."""
    stored = [(t.data if isinstance(t, Blocks) else t, FORMATS.get(t.dtype, -1)) for t in tensors]
    return words(word for data, kind in stored for word in (data.data_ptr(), data.nbytes, kind))


def floats(tensor: Tensor | None) -> tuple[int, int]:
    """The address and the size of a buffer, or of none."""
    if tensor is None:
        return 0, 0
    if not (tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()):
        raise InputError(f"expected a contiguous float32 tensor on the CPU, not {tensor.dtype} on {tensor.device}")
    return tensor.data_ptr(), tensor.numel()
