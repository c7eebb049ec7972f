"""The weights of a checkpoint in safetensors files, sharded or not."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.loading.layout import Layout, is_of_language_model, language_model_name, of_expert
from foredraft.loading.mtp import MtpWeights
from foredraft.loading.mtp_names import appended_mtp_tensors, has_mtp, mtp_in_safetensors
from foredraft.loading.stored import StoredTensor
from foredraft.loading.weights import FLOAT_FORMATS, Weight, WeightSource
from foredraft.models.family import family_of
from foredraft.models.names import ways
from foredraft.models.spec import Role

# Tensors that the logits don't depend on: the RoPE tables that older checkpoints hold, and the heads of a reward
# model or of a drafter.
_EXTRAS = r".*\.rotary_emb\.|(v_head|value_head|score|medusa_head|mtp)\."
_ROWS_COMPARED = 1024  # at a time


class SafetensorsWeights(WeightSource):
    def __init__(self, config: Mapping[str, Any], file: Callable[[str], Path | None]) -> None:
        """`config` is the content of config.json, and `file` finds one of the checkpoint's files by name."""
        family = family_of(config)
        self.spec = family.spec(config)
        if file("adapter_config.json"):
            raise UnsupportedModelError("it comes with an adapter")
        stored, layers = stored_tensors(file), len(self.spec.layers)
        if family.mtp and has_mtp(stored, layers):
            self.mtp = partial(MtpWeights, self, family.names, mtp_in_safetensors, stored)
        appended = appended_mtp_tensors(stored, layers) if family.mtp else ()
        tensors = [tensor for name, tensor in stored.items() if name not in appended]
        if family.is_multimodal(config):
            tensors = [tensor for tensor in tensors if is_of_language_model(tensor.name)]
        self._tensors = {language_model_name(tensor.name): tensor for tensor in tensors}
        embeddings = [f"{way.modules[0]}.weight" for way in ways(family.names, "embedding")]
        if self._tensors.keys().isdisjoint(embeddings):
            raise UnsupportedModelError(f"its checkpoint has no tensor named {embeddings[0]}")
        shapes = self._shapes(re.compile(f"{_EXTRAS}|{family.extras}" if family.extras else _EXTRAS))
        # transformers, too, uses a stored head that differs from the embedding, whatever the config says.
        spec = replace(self.spec, tied=self.spec.tied and "lm_head.weight" not in shapes)
        self._layout = Layout(spec, family.names, shapes)
        if self.spec != spec and not _equal(*self.parts(Role("head")), *self.parts(Role("embedding"))):
            self.spec = spec

    def parts(self, role: Role) -> list[Weight]:
        return self._layout.parts(role, self._read)

    def _shapes(self, extras: re.Pattern[str]) -> dict[str, tuple[int, ...]]:
        """The blocks and the scales of an MXFP4 tensor count as one tensor, under the name of the blocks."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, tensor in self._tensors.items():
            if extras.match(name) or (name.endswith("_scales") and tensor.format == "U8"):
                continue
            if scales := self._scales_of(name):
                if tensor.shape != (*scales.shape, 16) or len(scales.shape) != 3:
                    raise InputError(
                        f"it has {name} of shape {list(tensor.shape)}, which is not MXFP4; download it again"
                    )
                shapes[name] = (*scales.shape[:-1], 32 * scales.shape[-1])
            elif tensor.format in FLOAT_FORMATS:
                shapes[name] = tensor.shape
            else:
                raise UnsupportedModelError(f"{name} has weights of type {tensor.format}")
        return shapes

    def _scales_of(self, name: str) -> StoredTensor | None:
        scales = self._tensors.get(name.removesuffix("_blocks") + "_scales") if name.endswith("_blocks") else None
        return scales if scales and scales.format == self._tensors[name].format == "U8" else None

    def _read(self, name: str, expert: int | None) -> Weight:
        weight, scales = of_expert(self._tensors[name].read(), expert), self._scales_of(name)
        return _mxfp4(weight, of_expert(scales.read(), expert)) if scales else weight


def stored_tensors(file: Callable[[str], Path | None]) -> dict[str, StoredTensor]:
    """All the tensors of a checkpoint, by name. `file` finds one of its files by name."""
    paths = [single] if (single := file("model.safetensors")) else _shards(file)
    return {tensor.name: tensor for path in paths for tensor in _tensors_in(path)}


def _mxfp4(blocks: Weight, scales: Weight) -> Weight:
    """In GGUF's form. There a block of 32 numbers starts with its scale, and its byte i holds the numbers i and 16 + i.
    Here byte i holds the numbers 2i and 2i + 1."""
    rows, count = scales.shape
    pairs = blocks.data.reshape(rows, count, 16)
    first, second = pairs[..., :8], pairs[..., 8:]
    data = np.empty((rows, count, 17), np.uint8)
    data[..., 0] = scales.data
    data[..., 1::2] = (first & 0x0F) | (second << 4)
    data[..., 2::2] = (first >> 4) | (second & 0xF0)
    return Weight(blocks.name, "MXFP4", (rows, 32 * count), data.reshape(rows, -1))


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


def _tensors_in(path: Path) -> list[StoredTensor]:
    """The library checks the file. It doesn't tell where a tensor lies, so that is read from the header."""
    try:
        with safe_open(path, "numpy") as checked:
            names = checked.keys()
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or not safetensors ({error}); download or save it again") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    tensors = []
    for name in names:
        entry = header[name]
        start, end = entry["data_offsets"]
        tensors.append(StoredTensor(name, entry["dtype"], tuple(entry["shape"]), path, data_start + start, end - start))
    return tensors


def _equal(first: Weight, second: Weight) -> bool:
    stretches = (slice(row, row + _ROWS_COMPARED) for row in range(0, len(first.data), _ROWS_COMPARED))
    return first.format == second.format and all(
        np.array_equal(first.data[rows], second.data[rows]) for rows in stretches
    )
