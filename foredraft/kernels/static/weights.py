"""Borrows the weights of a transformers model, once it is sure what the model computes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foredraft.engine.errors import UnsupportedModelError
from foredraft.kernels.llama import LlamaShape

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


class Layer(NamedTuple):
    """A projection is the list of its parts, since stacking them would take a copy."""

    attention_norm: Tensor
    qkv: list[Linear]
    qk_norms: list[Tensor]
    output: list[Linear]
    mlp_norm: Tensor
    gate_up: list[Linear]
    down: list[Linear]


@dataclass(frozen=True, eq=False)
class Weights:
    """Views of a model's own storage: they follow changes in place, and don't keep the model alive."""

    shape: LlamaShape
    embedding: Tensor
    layers: list[Layer]
    norm: Tensor
    head: Linear
    inv_freq: Tensor

    @classmethod
    def borrow(cls, model: Any) -> Weights:
        shape = LlamaShape.from_config(model.config)
        _check_modules(model, shape.family)
        body = model.model
        if len(body.layers) != shape.layers:
            raise UnsupportedModelError(f"it has {len(body.layers)} layers, and its config {shape.layers}")
        layers = [_layer(model, shape, index) for index in range(shape.layers)]
        # The model's own frequencies, not the config's: `model.half()` rounds them.
        embedding, norm, inv_freq = body.embed_tokens.weight, body.norm.weight, body.rotary_emb.inv_freq
        weights = cls(shape, embedding.detach(), layers, norm.detach(), _linear(model.lm_head), inv_freq.detach())
        _check_placement(list(model.parameters()), inv_freq)
        return weights

    def identity(self) -> list[Any]:
        """Equal for two borrowings if steps captured on one are right for the other."""
        tensors = _tensors([self.embedding, self.layers, self.norm, self.head, self.inv_freq])
        settings = [value for value in vars(self.shape).values() if not isinstance(value, Tensor)]
        return [*settings, *((t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors)]


def _layer(model: Any, shape: LlamaShape, index: int) -> Layer:
    block = model.model.layers[index]
    qk_norms = [block.self_attn.q_norm, block.self_attn.k_norm] if shape.qk_norm else []
    parts = shape.projections(index)
    return Layer(
        attention_norm=block.input_layernorm.weight.detach(),
        qk_norms=[norm.weight.detach() for norm in qk_norms],
        mlp_norm=block.post_attention_layernorm.weight.detach(),
        **{role: [_linear(model.get_submodule(name)) for name in names] for role, names in parts.items()},
    )


def _linear(module: Any) -> Linear:
    if type(module) is not nn.Linear:
        raise UnsupportedModelError(f"it has a {type(module).__name__} in place of a linear layer")
    return Linear(module.weight.detach(), None if module.bias is None else module.bias.detach())


def _check_modules(model: Any, family: str) -> None:
    """Our forward pass runs none of the model's code, so that code must be the stock one."""
    homes = (f"transformers.models.{family}.modeling_{family}", "transformers.activations")
    if not type(model).__name__.endswith("ForCausalLM"):
        raise UnsupportedModelError(f"it is a {type(model).__name__}, not a causal language model")
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise UnsupportedModelError("a global forward hook is registered")
    for name, module in model.named_modules():
        kind, name = type(module), name or "the model"
        if kind not in (nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU, nn.Dropout) and kind.__module__ not in homes:
            raise UnsupportedModelError(f"{name} is a {kind.__module__}.{kind.__name__}")
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        # transformers leaves hooks of its own behind once it has been asked for hidden states.
        if any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks):
            raise UnsupportedModelError(f"{name} has a forward hook")
        if "forward" in vars(module):
            raise UnsupportedModelError(f"the forward method of {name} has been replaced")
        if module.training and (getattr(module, "attention_dropout", 0) or getattr(module, "p", 0)):
            raise UnsupportedModelError("it is in training mode, with dropout")


def _check_placement(parameters: list[Tensor], inv_freq: Tensor) -> None:
    if len(devices := {str(tensor.device) for tensor in [*parameters, inv_freq]}) > 1:
        raise UnsupportedModelError(f"its weights are spread over {', '.join(sorted(devices))}")
    dtypes = {parameter.dtype for parameter in parameters}
    if len(dtypes) > 1 or parameters[0].dtype not in _DTYPES:
        raise UnsupportedModelError(f"its weights are {' and '.join(sorted(map(str, dtypes)))}")
    if any(type(parameter) is not nn.Parameter for parameter in parameters):
        raise UnsupportedModelError("its weights are quantised or sharded")


def _tensors(item: Any) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif item is not None:
        for part in item:
            yield from _tensors(part)
