"""Builds a model's layer for multi-token prediction (MTP) from transformers' own modules.

transformers drops that layer when it loads a model. Its shape is that of the model's last layer, so it is read from the
files into a second model of the same class, which has just one layer.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from foredraft.engine.arrays import to_numpy
from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.kernels.transformers.modules import token_table
from foredraft.loading.mtp_names import has_mtp, mtp_in_safetensors
from foredraft.loading.stored import StoredTensor

if TYPE_CHECKING:
    from foredraft.loading.checkpoint import FolderCheckpoint

MTP_MODEL_TYPES = ("deepseek_v3", "glm4_moe")

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn}
_FROM_TARGET = ("model.embed_tokens.weight", "lm_head.weight")
_EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_SCALES = "_scale_inv"  # after the name of an FP8 matrix: one factor for each block of it


def check_model_type(model: Any) -> None:
    if (kind := model.config.model_type) not in MTP_MODEL_TYPES:
        raise UnsupportedModelError(
            f"the transformers backend runs the MTP layers of {' and '.join(MTP_MODEL_TYPES)}, not of {kind}; "
            "use the native backend or another drafter"
        )
    if not type(model.config).__module__.startswith("transformers.models."):
        raise UnsupportedModelError("the MTP layer of a model with code of its own can't be run; use another drafter")


class MtpModules:
    """Checks the layer's tensors at once, and reads them in `load`. It is also the `MtpInputs` that a drafter reads."""

    def __init__(self, target: Any, checkpoint: FolderCheckpoint, vocab_size: int, context_limit: int) -> None:
        config, tensors, decoder = target.config, checkpoint.tensors(), target.get_decoder()
        if not has_mtp(tensors, config.num_hidden_layers):
            raise UnsupportedModelError(f"{checkpoint.name} holds no MTP layer; use another drafter")
        self.norm_eps, self.context_limit = config.rms_norm_eps, context_limit
        self._stored = mtp_in_safetensors(tensors, config.num_hidden_layers, config.hidden_size)
        self._target_norm, self._rotary = decoder.norm.weight.detach(), decoder.rotary_emb
        if self._target_norm.is_meta:
            raise UnsupportedModelError("an MTP layer reads the model's final norm, which is offloaded")
        self._head = token_table(target, output=True)[:vocab_size]
        self._config = _one_layer(config, len(self._head))
        block = (checkpoint.config.get("quantization_config") or {}).get("weight_block_size")
        self._block, self._tensors = block or (), tensors
        self._sources = _sources(self._empty_model(), self._stored.layer)
        for tensor in (*self._stored.inputs.values(), *(each for parts in self._sources.values() for each in parts)):
            self._check_format(tensor)

    def fusion(self) -> np.ndarray:
        return to_numpy(self._read(self._stored.inputs["fusion"]).float())

    def norm_weight(self, name: str) -> np.ndarray:
        return to_numpy((self._target_norm if name == "target_norm" else self._read(self._stored.inputs[name])).float())

    def load(self) -> Any:
        """The model of one layer, beside the target's output layer and in its dtype. Its embedding is a stand-in."""
        model, head = self._empty_model(), self._head
        weights = dict.fromkeys(_FROM_TARGET, head)
        for name, empty in model.state_dict().items():
            if name in self._sources:
                dtype = torch.float32 if ".mlp.gate." in name else head.dtype  # transformers routes in float32
                weights[name] = torch.empty(empty.shape, dtype=dtype, device=head.device)
                parts = self._sources[name]
                for place, part in zip(weights[name].view(len(parts), *parts[0].shape), parts, strict=True):
                    place.copy_(self._read(part))
        model.load_state_dict(weights, assign=True)
        model.model.rotary_emb = copy.deepcopy(self._rotary)  # some kinds change their state in a pass
        return model.requires_grad_(False).eval()

    def _empty_model(self) -> Any:
        with torch.device("meta"):
            return MODEL_FOR_CAUSAL_LM_MAPPING[type(self._config)](self._config)

    def _check_format(self, tensor: StoredTensor) -> None:
        if tensor.format not in _DTYPES:
            raise UnsupportedModelError(f"its MTP layer's {tensor.name} has weights of type {tensor.format}")
        if tensor.format == "F8_E4M3":
            scales, block = self._tensors.get(tensor.name + _SCALES), self._block
            blocks = tuple(-(-size // step) for size, step in zip(tensor.shape, block, strict=False))
            if scales is None or scales.format != "F32" or len(blocks) != 2 or scales.shape != blocks:
                raise UnsupportedModelError(
                    f"its MTP layer's {tensor.name} is in FP8, without a scale for each block of weight_block_size"
                )

    def _read(self, tensor: StoredTensor) -> Tensor:
        values = torch.from_numpy(tensor.read().data.copy()).view(_DTYPES[tensor.format]).view(tensor.shape)
        if tensor.format != "F8_E4M3":
            return values
        scales = self._read(self._tensors[tensor.name + _SCALES])
        rows, columns = (torch.arange(size) // step for size, step in zip(tensor.shape, self._block, strict=True))
        return values.float() * scales[rows][:, columns]


def _one_layer(config: Any, vocab_size: int) -> Any:
    config = copy.deepcopy(config)
    config.update({"num_hidden_layers": 1, "first_k_dense_replace": 0, "vocab_size": vocab_size})
    config.update({"pad_token_id": None, "tie_word_embeddings": False})
    config._attn_implementation = "sdpa"  # it takes a tree's mask, as the target's kernel may not
    return config


def _sources(model: Any, stored: Mapping[str, StoredTensor]) -> dict[str, list[StoredTensor]]:
    """For each of the model's tensors, the stored ones that fill it, end to end."""
    sources = {}
    for name, empty in model.state_dict().items():
        if name in _FROM_TARGET:
            continue
        module, _, last = name.rpartition(".")
        names, shape = [name], tuple(empty.shape)
        if name not in stored and last in _EXPERT_PARTS:  # most checkpoints have tensors for each expert
            (experts, rows, columns), parts = shape, _EXPERT_PARTS[last]
            names = [f"{module}.{expert}.{part}.weight" for expert in range(experts) for part in parts]
            shape = (rows // len(parts), columns)
        if wrong := [each for each in names if each not in stored or stored[each].shape != shape]:
            lacking = wrong[0].removeprefix("model.").removeprefix("layers.0.")
            raise InputError(f"its MTP layer lacks {lacking} of shape {list(shape)}; download or save it again")
        sources[name] = [stored[each] for each in names]
    return sources
