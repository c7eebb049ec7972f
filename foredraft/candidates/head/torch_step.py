"""A trained head's step in torch, on the target's device."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foredraft.candidates.head.layers import captured, token_vectors
from foredraft.candidates.head.network import COPY, OTHER, cell
from foredraft.candidates.head.pointer import Places, Text, add_pointer
from foredraft.engine.arrays import to_torch, top_tokens
from foredraft.engine.backend import Backend
from foredraft.engine.guesser import Chances
from foredraft.models.head_cell import FEATURES, CellInput, CellWeights


class TorchStep:
    def __init__(self, weights: CellWeights, backend: Backend) -> None:
        device = token_vectors(backend, [0]).device
        arrays = {name: each for name, each in vars(weights).items() if isinstance(each, np.ndarray)}
        tensors: dict[str, Any] = {name: to_torch(array).to(device) for name, array in arrays.items()}
        self._weights = replace(weights, **tensors)
        self._backend, self._column_of = backend, {token: column for column, token in enumerate(weights.tokens)}
        self._kinds = torch.arange(len(weights.kinds), device=device)
        row = token_vectors(backend, [0])
        self._no_middle = self._weights.middle_mean[None]
        self._cell = captured(backend, partial(_cell_and_scores, self._weights), row, row, row, row, self._kinds[:1])

    def __call__(self, given: CellInput, sharpness: float, most: int) -> tuple[Any, Chances]:
        w, device = self._weights, self._kinds.device
        state = given.state if given.own else (to_torch(given.state).to(device) - w.state_mean) / w.state_scale
        middle = self._no_middle if given.middle is None else to_torch(given.middle).to(device)
        vectors = token_vectors(self._backend, [given.text[-1], given.copy])
        outputs = self._cell(state, middle, vectors[:1], vectors[1:], self._kinds[given.kind : given.kind + 1])
        state, pointer, scores = outputs.split([state.shape[1], FEATURES + 1, len(w.tokens) + 2], 1)
        scores, foreign = self._with_text(scores.cpu(), pointer.cpu(), state, given)
        (best,) = top_tokens((scores * sharpness).softmax(1)[:, :OTHER], most)
        size = len(w.tokens)
        return state, {w.tokens[at] if at < size else foreign[at - size]: p for at, p in best if p > 0}

    def _with_text(self, scores: Tensor, pointer: Tensor, state: Tensor, given: CellInput) -> tuple[Tensor, list[int]]:
        """Add the copied token's bonus and the pointer. Also gives the tokens of the columns after the vocabulary."""
        w, places = self._weights, Places.of([Text(np.asarray(given.text), given.answer_start, 1)])
        tokens, size = [*places.tokens.tolist(), given.copy], len(w.tokens)
        vectors = token_vectors(self._backend, tokens, output=True) - w.centre
        by_state = w.gain * (vectors @ (state[0] * w.state_scale + w.state_mean)).cpu() + w.foreign_bias
        columns = torch.tensor(
            [self._column_of.get(each, size + (each != given.copy)) for each in tokens], device="cpu"
        )
        plain = torch.where(columns < size, scores[0, columns], by_state)
        bonus, scores[0, COPY] = scores[0, COPY].clone(), -math.inf
        scores[0, columns[-1]] = plain[-1] + bonus
        strengths = places.strengths(pointer, slice(None))
        scores, listed = add_pointer(scores, strengths, pointer[:, -1:] * plain[:-1], columns[None, :-1], places.tokens)
        return scores, [given.copy, *listed[0].tolist()]


def _cell_and_scores(
    w: CellWeights, states: Tensor, middles: Tensor, tokens: Tensor, copies: Tensor, kinds: Tensor
) -> Tensor:
    """Side by side: the next state, the pointer's weights, the vocabulary's scores, and the cell's last two outputs."""
    tokens, copies = ((vectors - w.token_mean) / w.token_scale for vectors in (tokens, copies))
    outputs, pointer = cell(w, states, (middles - w.middle_mean) * w.middle_gain, tokens, copies, kinds)
    return torch.cat([outputs[:, :COPY], pointer, outputs[:, :COPY] @ w.output.T + w.offsets, outputs[:, COPY:]], 1)
