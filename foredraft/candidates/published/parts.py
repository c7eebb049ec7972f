"""The parts that the networks of published heads are made of, on the target's device and kernels.

Rows are float32, in and out. Each part treats each row alone, so a GPU can replay it in a graph.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.candidates.head.layers import linear, token_vectors
from foredraft.candidates.published.file import PublishedFile
from foredraft.candidates.published.layout import EMBEDDING, OUTPUT
from foredraft.engine.backend import Backend
from foredraft.engine.errors import InputError
from foredraft.models.spec import Rope

Part = Callable[[Tensor], Tensor]

_OUTPUT_ROWS = 32768  # of the output layer in one matrix, since a matrix is in float32 while it is being packed


def check_dtype(dtype: str) -> None:
    if dtype not in ("auto", "int8", "int4"):
        raise InputError(f"the dtype of a head must be auto, int8 or int4, not {dtype!r}")


class Parts:
    """Makes parts from a head's tensors, which it knows by their names without `.weight`."""

    def __init__(self, file: PublishedFile[Any], target: Backend, dtype: str) -> None:
        """The native backend rounds matrices to `dtype`. Others keep them in the target's own dtype."""
        self.file, self.config, self.target, self._dtype = file, file.config, target, dtype
        self.device = token_vectors(target, [0]).device
        self._embedding = file.get(EMBEDDING)  # left where it is: a pass reads a few rows

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self.device)

    def matrix(self, *names: str, gated: bool = False) -> Part:
        """The named matrices, stacked by rows, with their biases if they have any."""
        weight = torch.cat([self.file[f"{name}.weight"].float() for name in names])
        times = linear(self.target, weight, gated=gated, dtype=self._dtype)
        if f"{names[0]}.bias" not in self.file:
            return times
        bias = torch.cat([self.file[f"{name}.bias"] for name in names]).to(self.device, torch.float32)
        return lambda x: times(x) + bias

    def norm(self, name: str) -> Part:
        """An RMS norm, or no change if the head has no such tensor."""
        if f"{name}.weight" not in self.file:
            return lambda x: x
        weight, eps = self.file[f"{name}.weight"].to(self.device, torch.float32), self.config.norm.eps
        return lambda x: F.rms_norm(x, x.shape[-1:], weight, eps)

    def output_layer(self, scale: float = 1.0, soft_cap: float = 0.0) -> Part:
        """Gives logits over the target's vocabulary, with -inf for the tokens that the head can't name."""
        tokens, size = self.file.tokens.to(self.device), self.config.vocab_size
        dtype = "int8" if self._dtype == "int4" else self._dtype  # an error here goes straight into the logits
        matrices = []
        for start in range(0, len(tokens), _OUTPUT_ROWS):
            rows = slice(start, min(start + _OUTPUT_ROWS, len(tokens)))
            if OUTPUT in self.file:
                weight = self.file.rows(OUTPUT, rows)
            else:
                weight = token_vectors(self.target, tokens[rows].tolist(), output=True)
            matrices.append(linear(self.target, weight, dtype=dtype))
        is_mapped = "d2t" in self.file

        def logits(x: Tensor) -> Tensor:
            scores = torch.cat([matrix(x) for matrix in matrices], -1) * scale
            if soft_cap:
                scores = soft_cap * torch.tanh(scores / soft_cap)
            return x.new_full((len(x), size), -math.inf).index_copy_(1, tokens, scores) if is_mapped else scores

        return logits

    def embed(self, tokens: list[int]) -> Tensor:
        if self._embedding is None:
            return token_vectors(self.target, tokens)
        return self._embedding[tokens].to(self.device, torch.float32)

    def rotation(self, rope: Rope) -> Callable[[Tensor, Tensor], Tensor]:
        """RoPE, as a function of heads [rows, heads, head_dim] and their positions [rows]."""
        frequencies = torch.tensor(rope.frequencies, dtype=torch.float32, device=self.device)

        def rotate(heads: Tensor, positions: Tensor) -> Tensor:
            angles = positions[:, None, None] * frequencies
            (first, second), cos, sin = heads.chunk(2, -1), angles.cos(), angles.sin()
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1) * rope.scale

        return rotate

    @contextmanager
    def running(self) -> Iterator[None]:
        """Goes around a pass, since the caller may have autocast on."""
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
            yield


class Layer:
    """A Llama layer, with Qwen3's norms on queries and keys if it has them. Attention itself is left to `attend`."""

    def __init__(self, parts: Parts, prefix: str = "") -> None:
        attention, mlp = f"{prefix}self_attn", f"{prefix}mlp"
        self._rotate, self._head_dim = parts.rotation(parts.config.rotary), parts.config.head_dim
        self.input_norm = parts.norm(f"{prefix}input_layernorm")
        self._query, self._query_norm = parts.matrix(f"{attention}.q_proj"), parts.norm(f"{attention}.q_norm")
        self._key_value = parts.matrix(f"{attention}.k_proj", f"{attention}.v_proj")
        self._key_norm, self._mix = parts.norm(f"{attention}.k_norm"), parts.matrix(f"{attention}.o_proj")
        self._mlp_norm = parts.norm(f"{prefix}post_attention_layernorm")
        self._gate_up = parts.matrix(f"{mlp}.gate_proj", f"{mlp}.up_proj", gated=True)
        self._down = parts.matrix(f"{mlp}.down_proj")

    def queries(self, inputs: Tensor, positions: Tensor) -> Tensor:
        """[rows, heads, head_dim]"""
        return self._rotate(self._query_norm(self._query(inputs).unflatten(-1, (-1, self._head_dim))), positions)

    def entries(self, inputs: Tensor, positions: Tensor) -> Tensor:
        """Keys and values, as [rows, 2, kv_heads, head_dim]."""
        keys, values = self._key_value(inputs).unflatten(-1, (2, -1, self._head_dim)).unbind(1)
        return torch.stack([self._rotate(self._key_norm(keys), positions), values], 1)

    def after_attention(self, residual: Tensor, mixed: Tensor) -> Tensor:
        x = residual + self._mix(mixed)
        return x + self._down(self._gate_up(self._mlp_norm(x)))


def attend(queries: Tensor, kv: Tensor, unseen: Tensor | None = None, *, scale: float = 0.0) -> Tensor:
    """From [rows, heads, head_dim] to [rows, heads * head_dim], over `kv` [2, kv_heads, span, head_dim].

    `unseen` [rows, n] is true where a row may not attend to one of the last n keys. A `scale` of 0 is the usual one.
    """
    keys, values = kv
    grouped = queries.unflatten(1, (len(keys), -1)).transpose(0, 1)  # [kv_heads, rows, groups, head_dim]
    scores = (grouped.flatten(1, 2) @ keys.mT * (scale or keys.shape[-1] ** -0.5)).unflatten(1, grouped.shape[1:3])
    if unseen is not None:
        scores[..., -unseen.shape[1] :].masked_fill_(unseen[:, None], -math.inf)
    mixed = scores.softmax(-1).flatten(1, 2) @ values
    return mixed.unflatten(1, grouped.shape[1:3]).transpose(0, 1).flatten(1)
