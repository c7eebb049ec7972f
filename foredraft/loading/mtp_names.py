"""Where a checkpoint keeps its layer for multi-token prediction (MTP), and what it calls that layer's tensors.

| Files | The layer |
|---|---|
| Qwen3.5's safetensors | Under `mtp.` |
| GLM-4.5's and DeepSeek-V3's | Appended: numbered as one more of the model's own layers |
| GGUF | Appended too, with `nextn.` before the tensors that other blocks lack |

Of several layers, only the first is read.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from foredraft.engine.errors import InputError
from foredraft.loading.stored import StoredTensor

Tensors = Mapping[str, StoredTensor]

_QWEN_INPUTS = {"fusion": "fc", "token_norm": "pre_fc_norm_embedding", "state_norm": "pre_fc_norm_hidden"}
_APPENDED_INPUTS = {"fusion": "eh_proj", "token_norm": "enorm", "state_norm": "hnorm"}
_ONLY_IN_MTP = re.compile(r"model\.layers\.(\d+)\.(eh_proj|enorm|hnorm|shared_head)\.")


class StoredMtp(NamedTuple):
    layer: dict[str, StoredTensor]
    """The layer and its final norm, under the names of a model that has just that layer."""
    inputs: dict[str, StoredTensor]
    """What makes the layer's input, by role: `fusion`, `token_norm` and `state_norm`."""


def appended_mtp_tensors(names: Collection[str], layers: int) -> set[str]:
    """Of the tensors in safetensors files, those of MTP layers that come after the model's own `layers`."""
    numbers = {int(match[1]) for name in names if (match := _ONLY_IN_MTP.match(name))}
    prefixes = tuple(f"model.layers.{number}." for number in numbers if number >= layers)
    return {name for name in names if name.startswith(prefixes)}


def has_mtp(names: Collection[str], layers: int) -> bool:
    """Whether safetensors files hold any part of such a layer."""
    return any(name.startswith("mtp.") for name in names) or bool(appended_mtp_tensors(names, layers))


def mtp_in_safetensors(tensors: Tensors, layers: int, hidden: int) -> StoredMtp:
    if layer := _renamed(tensors, "mtp.", "model."):
        return _split(layer, "model.", _QWEN_INPUTS, hidden)
    layer = _renamed(tensors, f"model.layers.{layers}.", prefix := "model.layers.0.")
    _drop(layer, prefix, "embed_tokens", "shared_head.head")
    if norm := layer.pop(f"{prefix}shared_head.norm.weight", None):
        layer["model.norm.weight"] = norm
    return _split(layer, prefix, _APPENDED_INPUTS, hidden)


def mtp_in_gguf(tensors: Tensors, layers: int, hidden: int) -> StoredMtp:
    """The layer may leave its final norm to the model."""
    layer, prefix = _renamed(tensors, f"blk.{layers}.", "blk.0."), "blk.0.nextn."
    _drop(layer, prefix, "embed_tokens", "shared_head_head")
    layer["output_norm.weight"] = layer.pop(f"{prefix}shared_head_norm.weight", tensors["output_norm.weight"])
    return _split(layer, prefix, _APPENDED_INPUTS, hidden)


def _renamed(tensors: Tensors, prefix: str, new_prefix: str) -> dict[str, StoredTensor]:
    return {new_prefix + name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}


def _drop(layer: dict[str, StoredTensor], prefix: str, *copies: str) -> None:
    """The layer shares the model's embedding and output layer, and files may hold a second copy of each."""
    for module in copies:
        layer.pop(f"{prefix}{module}.weight", None)


def _split(layer: dict[str, StoredTensor], prefix: str, modules: Mapping[str, str], hidden: int) -> StoredMtp:
    inputs = {}
    for role, module in modules.items():
        shape = (hidden, 2 * hidden) if role == "fusion" else (hidden,)
        tensor = layer.pop(f"{prefix}{module}.weight", None)
        if tensor is None or tensor.shape != shape:
            raise InputError(f"its MTP layer lacks {module}.weight of shape {list(shape)}; download or save it again")
        inputs[role] = tensor
    return StoredMtp(layer, inputs)
