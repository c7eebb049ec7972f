"""Pads several sequences into one call of a kernel, and takes its results apart again.

A sequence's keys are never broken up: [padding, past, rows, padding]. So a kernel that counts
distances by index, for a sliding window say, counts right.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foredraft.engine.errors import ModelError
from foredraft.engine.tree import ROOT, Tree
from foredraft.kernels.external.layouts import CausalLayout
from foredraft.kernels.external.protocol import Kernel


@dataclass(slots=True)
class Lane:
    """One sequence in a call. Its entries are its tokens, then its nodes."""

    tokens: list[int]
    tree: Tree
    past: list[Tensor]
    held: int
    """How many entries `past` holds. The rest are the rows to run."""
    outputs: int

    @property
    def size(self) -> int:
        return len(self.tokens) + len(self.tree)

    def places(self) -> Tensor:
        """Where each row would stand in the text."""
        length = len(self.tokens)
        nodes = [length - 1 + depth for depth in self.tree.depths()[max(self.held - length, 0) :]]
        return torch.tensor([*range(self.held, length), *nodes])

    def visible(self, prefix: int) -> Tensor:
        """[rows, entries]: the ancestors of each row, itself, and the `prefix` that everything sees."""
        length, entries = len(self.tokens), torch.arange(self.size)
        ancestors = torch.eye(len(self.tree), dtype=torch.bool)
        for node, parent in enumerate(self.tree.parents):
            if parent != ROOT:
                ancestors[node] |= ancestors[parent]
        visible = (entries <= entries[self.held :, None]) | (entries < prefix)
        visible[max(length - self.held, 0) :, length:] = ancestors[max(self.held - length, 0) :]
        return visible


class Batch:
    """Lanes that all have a past, or all have none."""

    def __init__(self, kernel: Kernel, layout: CausalLayout, lanes: Sequence[Lane]) -> None:
        self.kernel, self.spec, self.layout, self.lanes = kernel, kernel.spec, layout, lanes
        self.held = max(lane.held for lane in lanes)
        self.rows = max(lane.size - lane.held for lane in lanes)
        # Prompts end together, for the kernels that score only their last row.
        self.firsts = [0 if self.held else self.rows - lane.size for lane in lanes]

    def run(self) -> list[Tensor]:
        """Each lane's logits [outputs, vocab]. Its past becomes the kernel's present."""
        if set_context_mode := getattr(self.kernel, "set_context_mode", None):
            set_context_mode(not self.held)
        inputs = [tensor.to(self.spec.device) for tensor in (*self._ids(), self._mask())]
        logits, *present = map(torch.as_tensor, self.kernel.infer([*inputs, *self._past()]))
        self._check_present(present)
        scores = [self._logits(logits, index) for index in range(len(self.lanes))]
        for index, lane in enumerate(self.lanes):
            lane.past = [self._present(tensor, index) for tensor in present]
            lane.held = lane.size if present else 0
        return scores

    def _rows(self, index: int) -> slice:
        lane = self.lanes[index]
        return slice(self.firsts[index], self.firsts[index] + lane.size - lane.held)

    def _keys(self, index: int) -> slice:
        end = self.held + self._rows(index).stop
        return slice(end - self.lanes[index].size, end)

    def _ids(self) -> tuple[Tensor, Tensor]:
        ids, positions = [], []
        for index, lane in enumerate(self.lanes):
            padding = self._rows(index).start, self.rows - self._rows(index).stop
            ids.append(torch.nn.functional.pad(torch.tensor([*lane.tokens, *lane.tree.tokens][lane.held :]), padding))
            positions.append(torch.nn.functional.pad(self.layout.positions(lane.tokens, lane.places()), padding))
        return torch.stack(ids).to(self.spec.id_dtype), torch.stack(positions).to(self.spec.id_dtype)

    def _mask(self) -> Tensor:
        spec, keys, kind = self.spec, self.held + self.rows, self.spec.mask or self.layout.mask
        if kind == "padding":
            mask = torch.zeros(len(self.lanes), keys, dtype=spec.mask_dtype or spec.id_dtype)
            for index in range(len(self.lanes)):
                mask[index, self._keys(index)] = 1
            return mask
        allowed = torch.zeros(len(self.lanes), 1, self.rows, keys, dtype=torch.bool)
        allowed.diagonal(self.held, 2, 3).fill_(True)  # padding sees itself, since a softmax over nothing is NaN
        for index, lane in enumerate(self.lanes):
            allowed[index, 0, self._rows(index), self._keys(index)] = lane.visible(self.layout.prefix(lane.tokens))
        if kind == "additive":
            dtype = spec.mask_dtype or spec.cache_dtype
            return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)
        return (allowed if kind == "allowed" else ~allowed).to(spec.mask_dtype or torch.bool)

    def _past(self) -> list[Tensor]:
        spec = self.spec
        if len(self.lanes) == 1 and self.held:
            return [tensor.contiguous() for tensor in self.lanes[0].past]
        past = [
            torch.zeros(self._shape(s, self.held), dtype=spec.cache_dtype, device=spec.device) for s in spec.past_shapes
        ]
        for index, lane in enumerate(self.lanes if self.held else ()):
            for padded, own in zip(past, lane.past, strict=True):
                self._part(padded, index, lane.held).copy_(own)
        return past

    def _shape(self, empty: Sequence[int], keys: int) -> list[int]:
        shape = list(empty)
        shape[self.spec.batch_axis], shape[self.spec.sequence_axis] = len(self.lanes), keys
        return shape

    def _part(self, tensor: Tensor, index: int, entries: int) -> Tensor:
        spec = self.spec
        return tensor.narrow(spec.batch_axis, index, 1).narrow(spec.sequence_axis, self._keys(index).start, entries)

    def _present(self, tensor: Tensor, index: int) -> Tensor:
        if len(self.lanes) == 1 and not self.spec.reuses_outputs:
            return tensor
        return self._part(tensor, index, self.lanes[index].size).clone(memory_format=torch.contiguous_format)

    def _logits(self, logits: Tensor, index: int) -> Tensor:
        outputs, end, vocab = self.lanes[index].outputs, self._rows(index).stop, self.spec.vocab_size
        rows = logits[:, None] if logits.ndim == 2 else logits
        skipped = self.rows - rows.shape[1] if rows.ndim == 3 else -1
        if skipped < 0 or len(rows) != len(self.lanes) or rows.shape[2] < vocab:
            raise ModelError(f"the kernel's logits are {list(logits.shape)}, not {[len(self.lanes), self.rows, vocab]}")
        if outputs and end - outputs < skipped:
            raise ModelError(
                f"the kernel scored {rows.shape[1]} of {self.rows} rows; declare multi_token=False in its spec"
            )
        return rows[index, end - outputs - skipped : end - skipped, :vocab].to(torch.float32, copy=True)

    def _check_present(self, present: list[Tensor]) -> None:
        wanted = [self._shape(shape, self.held + self.rows) for shape in self.spec.past_shapes]
        if present and len(present) != len(wanted):
            raise ModelError(f"the kernel returned {len(present)} cache tensors, and its spec has {len(wanted)}")
        for place, (tensor, shape) in enumerate(zip(present, wanted, strict=False)):
            if list(tensor.shape) != shape:
                raise ModelError(
                    f"the kernel's cache tensor {place} is {list(tensor.shape)}, not {shape}; "
                    "it must return the past and the new rows together"
                )
