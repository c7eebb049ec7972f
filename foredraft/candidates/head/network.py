"""The head's network: a recurrent cell that goes from one hidden state of the target to the next.

As in EAGLE (arXiv 2401.15077), it reads a state and the token chosen from it, and its result goes through the
target's own output layer, cut to the common tokens (FR-Spec, arXiv 2502.14856). At the root it also reads a middle
layer, after EAGLE-3 (arXiv 2503.01840). It has no attention, and so no cache and no prefill. In its place it is shown
the token that a match in the text would copy, and it has a pointer.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor, nn

from foredraft.candidates.head.file import WEIGHTS, Sizes
from foredraft.candidates.head.layers import swiglu
from foredraft.candidates.head.pointer import FIRST_WEIGHTS
from foredraft.files.writing import atomic_write
from foredraft.models.head_cell import CellWeights

COPY, OTHER = -2, -1
"""The cell's last two outputs: a bonus for the copied token, and a score for all the tokens that it can't name."""


def cell(
    weights: Head | CellWeights, states: Tensor, middles: Tensor | None, tokens: Tensor, copies: Tensor, kinds: Tensor
) -> tuple[Tensor, Tensor]:
    """One step, from standardised inputs of [rows, hidden]: outputs [rows, hidden + 2], and the pointer's weights."""
    x = F.linear(torch.cat([states, tokens, copies], 1), weights.mix) + weights.kinds[kinds]
    if middles is not None:
        x = x + F.linear(middles, weights.middle)
    active = swiglu(F.linear(F.rms_norm(x, x.shape[1:]), weights.gate_up))
    return x + F.linear(active, weights.down), F.linear(active, weights.pointer, weights.pointer_bias)


class Head(nn.Module):
    """The weights. The target's embedding and output layer are borrowed, not stored."""

    vocabulary: Tensor  # the tokens that it scores, besides the copied one
    state_mean: Tensor
    state_scale: Tensor
    token_mean: Tensor
    token_scale: Tensor
    middle_mean: Tensor
    middle_gain: Tensor  # zeros if it doesn't read the middle layer

    def __init__(self, sizes: Sizes, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.sizes, shapes = sizes, sizes.shapes()

        def parameter(name: str, gain: float = 0.0) -> nn.Parameter:
            if generator is None or not gain:
                return nn.Parameter(torch.zeros(shapes[name]))
            return nn.Parameter(torch.randn(shapes[name], generator=generator) * gain / shapes[name][1] ** 0.5)

        self.mix, self.gate_up = parameter("mix", 0.17), parameter("gate_up", 0.58)
        self.down, self.kinds, self.log_gain = parameter("down"), parameter("kinds"), parameter("log_gain")
        self.bias = parameter("bias")  # the last is for a copied token outside the vocabulary
        self.middle, self.pointer = parameter("middle", 0.1), parameter("pointer")
        self.pointer_bias = nn.Parameter(torch.tensor(FIRST_WEIGHTS))
        self.register_buffer("vocabulary", torch.zeros(sizes.vocabulary, dtype=torch.long))
        for name in ("state_mean", "state_scale", "token_mean", "token_scale", "middle_mean", "middle_gain"):
            self.register_buffer(name, torch.zeros(sizes.hidden))

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], sizes: Sizes) -> Head:
        head = cls(sizes)
        head.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
        return head

    def save(self, folder: Path) -> None:
        with atomic_write(folder / WEIGHTS) as temporary:
            temporary.write_bytes(save({name: tensor.cpu() for name, tensor in self.state_dict().items()}))

    def standard_states(self, hidden: Tensor) -> Tensor:
        return (hidden - self.state_mean) / self.state_scale

    def standard_middles(self, middles: Tensor) -> Tensor:
        """A row of NaN, which wasn't recorded, counts as the mean."""
        return ((middles - self.middle_mean) * self.middle_gain).nan_to_num()

    def standard_tokens(self, vectors: Tensor) -> Tensor:
        return (vectors - self.token_mean) / self.token_scale

    def columns(self, vectors: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
        """The matrix and the offsets that score standard states as these rows of the output layer score real ones.

        Taking the same `centre` from every row changes no chance, and leaves more bits for what differs.
        """
        vectors = vectors - centre
        return vectors * self.state_scale, vectors @ self.state_mean
