"""Borrows the weights of a transformers model, once it is sure what the model computes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from foredraft.engine.errors import UnsupportedModelError
from foredraft.kernels.llama import LlamaShape
from foredraft.kernels.stock import stock_shape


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
        shape, body = stock_shape(model), model.model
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
    return Linear(module.weight.detach(), None if module.bias is None else module.bias.detach())


def _check_placement(parameters: list[Tensor], inv_freq: Tensor) -> None:
    if len(devices := {str(tensor.device) for tensor in [*parameters, inv_freq]}) > 1:
        raise UnsupportedModelError(f"its weights are spread over {', '.join(sorted(devices))}")
    if len(dtypes := {str(parameter.dtype) for parameter in parameters}) > 1:
        raise UnsupportedModelError(f"its weights are {' and '.join(sorted(dtypes))}")


def _tensors(item: Any) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif item is not None:
        for part in item:
            yield from _tensors(part)
