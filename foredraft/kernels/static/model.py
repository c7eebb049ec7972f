"""The forward pass, from a plan on the device to hidden states. It never talks to the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.kernels.llama import LlamaShape
from foredraft.kernels.static.plan import ENTER, LEAVE, POSITION, SLOT, TOKEN
from foredraft.kernels.static.weights import Layer, Linear, Weights


class Kernels:
    """The two operations that have a Triton version as well. These are torch's."""

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return F.linear(x, linear.weight, linear.bias)

    def sight(self, visible: Tensor, keys: Tensor, groups: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """What `attend` needs to know of `visible` [batch, rows, span]. Layers share it."""
        mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf)
        return _slots(keys), mask.repeat_interleave(groups, dim=1)[:, None]

    def attend(self, queries: Tensor, pool: Tensor, slots: Tensor, mask: Tensor) -> Tensor:
        """[batch, rows, kv_heads, groups, head_dim], in and out."""
        keys, values = pool[slots].permute(2, 0, 3, 1, 4).unbind()  # each [batch, kv_heads, span, head_dim]
        # The heads of a group become extra rows: the fused kernels take a mask or grouped heads, not both.
        mixed = F.scaled_dot_product_attention(queries.transpose(1, 2).flatten(2, 3), keys, values, mask)
        return mixed.unflatten(2, (queries.shape[1], queries.shape[3])).transpose(1, 2)


def run_layer(
    x: Tensor,  # [batch, rows, hidden]
    turn: Tensor,  # [batch, rows, 2, 1, rotary]: cosines, then sines with the first half negated
    slots: Tensor,  # [batch, rows]
    sight: tuple[Tensor, Tensor],
    pool: Tensor,  # [slots, 2, kv_heads, head_dim]
    layer: Layer,
    shape: LlamaShape,
    kernels: Kernels,
) -> Tensor:
    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, shape.norm_eps)

    def project(x: Tensor, parts: list[Linear], *sizes: int) -> Sequence[Tensor]:
        outputs = [kernels.linear(x, part) for part in parts]
        return outputs[0].split(list(sizes), -1) if len(parts) < len(sizes) else outputs

    sizes = (shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim, shape.kv_heads * shape.head_dim)
    qkv = project(norm(x, layer.attention_norm), layer.qkv, *sizes)
    queries, keys, values = (part.unflatten(-1, (-1, shape.head_dim)) for part in qkv)
    if layer.qk_norms:
        queries, keys = norm(queries, layer.qk_norms[0]), norm(keys, layer.qk_norms[1])
    queries, keys = _rotate(torch.cat([queries, keys], 2), turn).split([shape.heads, shape.kv_heads], 2)
    pool[slots] = torch.stack([keys, values], 2)
    mixed = kernels.attend(queries.unflatten(2, (shape.kv_heads, -1)), pool, *sight)
    x = x + project(mixed.flatten(2), layer.output)[0]

    gate, up = project(norm(x, layer.mlp_norm), layer.gate_up, shape.intermediate, shape.intermediate)
    return x + project(F.silu(gate) * up, layer.down)[0]


def run_step(
    plan: Tensor,  # [batch, span + rows, 4]
    span: int,
    weights: Weights,
    pools: Sequence[Tensor],
    kernels: Kernels,
    layer_runner: Callable[..., Tensor] = run_layer,
    taps: Sequence[int] = (),
) -> Tensor:
    """Write the rows' keys and values to `pools`, and give [batch * rows, (1 + taps) * hidden]: their
    hidden states, then what entered each layer in `taps`."""
    shape, keys, rows = weights.shape, plan[:, :span], plan[:, span:]
    x = F.embedding(rows[..., TOKEN], weights.embedding)
    angles = rows[..., POSITION, None].float() * weights.inv_freq.float()
    cos, sin = angles.cos(), angles.sin()
    turn = (torch.cat([cos, cos, -sin, sin], -1) * shape.rope_scale).to(x.dtype).unflatten(-1, (2, 1, -1))
    slots = _slots(rows)
    sights = {
        window: kernels.sight(visibility(keys, rows, window), keys, shape.heads // shape.kv_heads, x.dtype)
        for window in sorted(set(shape.windows))
    }
    tapped = {}
    for index, (layer, pool, window) in enumerate(zip(weights.layers, pools, shape.windows, strict=True)):
        if index in taps:
            tapped[index] = x
        x = layer_runner(x, turn, slots, sights[window], pool, layer, shape, kernels)
    x = F.rms_norm(x, weights.norm.shape, weights.norm, shape.norm_eps)
    return (torch.cat([x, *(tapped[index] for index in taps)], -1) if taps else x).flatten(0, 1)


def visibility(keys: Tensor, rows: Tensor, window: int) -> Tensor:
    """[batch, rows, span]: whether a key is the row itself or an ancestor, inside any window."""
    keys, rows = keys[:, None], rows[:, :, None]
    visible = (keys[..., ENTER] <= rows[..., ENTER]) & (rows[..., ENTER] < keys[..., LEAVE])
    return visible & (rows[..., POSITION] - keys[..., POSITION] < window) if window else visible


def _slots(entries: Tensor) -> Tensor:
    """With strides that owe nothing to the plan's, or compiled code would be tied to one span."""
    return entries[..., SLOT].to(torch.long, memory_format=torch.contiguous_format)


def _rotate(heads: Tensor, turn: Tensor) -> Tensor:
    cos, sin = turn.unbind(2)
    rotary = cos.shape[-1]
    part = heads[..., :rotary]
    turned = part * cos + part.roll(rotary // 2, -1) * sin
    return turned if rotary == heads.shape[-1] else torch.cat([turned, heads[..., rotary:]], -1)
