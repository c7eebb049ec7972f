"""The network of a trained draft head, as plain data, so that a backend can run a whole step of it in one call."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from foredraft.engine.arrays import Array

FEATURES = 13
"""How many numbers describe a place in the text. `candidates/head/pointer.py` lists them."""
SHORTLIST = 12
"""The pointer scores at most this many tokens from outside the head's vocabulary, since each costs a dot product."""


@dataclass(frozen=True)
class CellWeights:
    """Float32 arrays on the CPU.

    A step standardises a hidden state and two tokens' embeddings, (x - mean) / scale. If it is given the state of the
    target's middle layer, it standardises that as (m - middle_mean) middle_gain. Then it computes

        x = mix [state, token, copy] + middle m + kinds[kind]
        a = swiglu(gate_up rms_norm(x))
        x += down a

    x holds the next state, then a bonus for the copied token, then one score for all the tokens that it can't name.
    The scores of `tokens` are `output` state + `offsets`. Any other token scores gain (w - centre) . h + foreign_bias,
    where w is its row of the target's output layer and h is the state with the standardising undone.

    `pointer` a + `pointer_bias` gives a weight for each of the FEATURES, then a slope. Each place in the text adds
    exp(weights . features + slope score) to the exp(score) of the token that stands there. The score in that product
    is without the copied token's bonus.
    """

    mix: Array  # [hidden + 2, 3 hidden]
    gate_up: Array  # [2 width, hidden + 2]
    down: Array  # [hidden + 2, width]
    kinds: Array  # [kinds, hidden + 2]
    tokens: list[int]
    output: Array  # [tokens, hidden]
    offsets: Array  # [tokens]
    state_mean: Array  # [hidden], as are the next four
    state_scale: Array
    token_mean: Array
    token_scale: Array
    centre: Array
    middle: Array  # [hidden + 2, hidden]
    middle_mean: Array  # [hidden]
    middle_gain: Array  # [hidden]
    pointer: Array  # [FEATURES + 1, width]
    pointer_bias: Array  # [FEATURES + 1]
    gain: float
    foreign_bias: float


class CellInput(NamedTuple):
    """What a head is told at one node."""

    state: Any
    """The target's hidden state [1, hidden] or, if `own`, a state that a step returned earlier."""
    own: bool
    middle: Array | None
    """[1, hidden]: what entered the target's middle layer. It is known only beside the target's own state."""
    text: array[int]
    """The latest tokens, in int64. The last is the one that was chosen from `state`."""
    answer_start: int
    """The first place in `text` that is not of the prompt."""
    copy: int
    kind: int


class CellStep(Protocol):
    def __call__(self, given: CellInput, sharpness: float, most: int) -> tuple[Any, dict[int, float]]:
        """The next state, and the `most` likeliest tokens with their chances, from the scores times `sharpness`."""


@runtime_checkable
class HasFusedCell(Protocol):
    """A backend's capability; see `engine/capabilities.py` for the others."""

    def fused_cell(self, weights: CellWeights) -> CellStep:
        """The head's step on this backend's own kernels, which may round its weights to 8 or 4 bits."""
