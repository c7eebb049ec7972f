"""A draft head as a backend sees it, so that one with kernels of its own can take a whole step in one call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor


@dataclass(frozen=True)
class CellWeights:
    """A step puts a state and two tokens' embeddings in standard units, (x - mean) / scale, and computes

        x = mix [state, token, copy] + kinds[kind]
        x += down swiglu(gate_up rms_norm(x))

    which is the next state, a bonus for the copied token, and a score for all the tokens that go unnamed.
    `tokens` score `output` state + `offsets`. A copied token outside them scores gain (w - centre) . h + foreign_bias,
    where w is its row of the target's output layer and h is the state in the target's units.
    """

    mix: Tensor  # [hidden + 2, 3 hidden]
    gate_up: Tensor  # [2 width, hidden + 2]
    down: Tensor  # [hidden + 2, width]
    kinds: Tensor  # [kinds, hidden + 2]
    tokens: list[int]
    output: Tensor  # [tokens, hidden]
    offsets: Tensor  # [tokens]
    state_mean: Tensor  # [hidden], as are the next four
    state_scale: Tensor
    token_mean: Tensor
    token_scale: Tensor
    centre: Tensor
    gain: float
    foreign_bias: float


class CellStep(Protocol):
    def __call__(
        self, state: Any, own: bool, token: int, copy: int, kind: int, sharpness: float, most: int
    ) -> tuple[Any, dict[int, float]]:
        """The next state, and the `most` likeliest tokens with their chances once scores are times `sharpness`.

        `state` is the target's [1, hidden], or if `own`, one that this returned.
        """
