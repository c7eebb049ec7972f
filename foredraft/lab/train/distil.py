"""What a head is taught: the target's next choices and next state, from true states and from its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.candidates.head.file import TEMPERATURE, Sizes
from foredraft.candidates.head.layers import token_vectors
from foredraft.candidates.head.network import COPY, OTHER, Head
from foredraft.engine.backend import Backend
from foredraft.lab.train.batches import TrainingBatch
from foredraft.lab.train.corpus import RecordedAnswer

DEPTH = 3
"""Steps of its own that a head is trained and judged on (HASS, arXiv 2408.15766)."""

_DEEPER = 0.3  # the share of rows that go on to the next depth, about as in a tree
_STATE_WEIGHT = 4.0
_COVERAGE = 0.93  # of the text's tokens, by the head's vocabulary
_MOST_TOKENS = 16384


def new_head(answers: Iterable[RecordedAnswer], backend: Backend) -> Head:
    """An untrained head, with its vocabulary and its units taken from the text."""
    counts, rows, sums = torch.zeros(backend.vocab_size, dtype=torch.float64), 0, torch.zeros(())
    for answer in answers:
        _, hidden, choices, scores = map(torch.from_numpy, answer)
        counts.index_add_(0, choices.flatten(), _target_probs(scores.double()).flatten())
        hidden = hidden.double()
        rows, sums = rows + len(hidden), sums + torch.stack([hidden.sum(0), hidden.square().sum(0)])
    shares, tokens = (counts / rows).sort(descending=True, stable=True)
    size = min(int((shares.cumsum(0) < _COVERAGE).sum()) + 1, _MOST_TOKENS)
    mean, square = sums / rows
    head = Head(Sizes(len(mean), 4 * len(mean) // 3, size), torch.Generator().manual_seed(0))
    vectors, weights = (
        token_vectors(backend, tokens[:size].tolist()).cpu(),
        (shares[:size] / shares[:size].sum()).float(),
    )
    head.vocabulary.copy_(tokens[:size])
    head.state_mean.copy_(mean)
    head.state_scale.copy_((square - mean.square()).clamp(min=1e-6).sqrt())
    head.token_mean.copy_(weights @ vectors)
    head.token_scale.fill_((weights @ (vectors - head.token_mean).square()).mean().clamp(min=1e-12).sqrt())
    return head


@dataclass
class Guesses:
    """What the head made of some rows of a batch."""

    rows: Tensor  # [n]
    states: Tensor  # [n, hidden], in standard units
    scores: Tensor  # [n, vocabulary + 2]: its tokens, the copied one if that is none of them, and all others
    columns: Tensor  # [n, CHOICES]: where the target's choices are among those


class Distiller(nn.Module):
    """Calling it gives a batch's loss."""

    def __init__(self, head: Head, backend: Backend, device: torch.device, seed: int = 0) -> None:
        super().__init__()
        self.head, self._backend, self._device = head.to(device), backend, device
        self._generator = torch.Generator().manual_seed(seed)
        vectors = self._vectors(head.vocabulary, output=True)
        self._centre = vectors.mean(0)
        self._matrix, self._offsets = head.columns(vectors, self._centre)
        self._places = torch.full((backend.vocab_size,), len(vectors), device=device)
        self._places[head.vocabulary] = torch.arange(len(vectors), device=device)

    def forward(self, batch: TrainingBatch) -> Tensor:
        losses = []
        for guesses in self._unroll(batch, self._some):
            chosen = guesses.scores.log_softmax(1).gather(1, guesses.columns)
            wanted = self.head.standard_states(batch.next_hidden[guesses.rows])
            drift = F.smooth_l1_loss(guesses.states, wanted, reduction="none").mean(1)
            losses.append(_STATE_WEIGHT * drift - (chosen * _target_probs(batch.scores[guesses.rows])).sum(1))
        return torch.cat(losses).mean()

    @torch.no_grad()
    def acceptance(self, batches: Iterable[TrainingBatch]) -> list[float]:
        """At each depth, how often its first guess is the target's best token, given that those above were."""
        hits, tries = [0] * DEPTH, [0] * DEPTH
        for batch in batches:
            for depth, guesses in enumerate(self._unroll(batch.to(self._device), _right)):
                hits[depth] += int(_right(guesses).sum())
                tries[depth] += len(guesses.rows)
        return [hit / max(tried, 1) for hit, tried in zip(hits, tries, strict=True)]

    def _some(self, guesses: Guesses) -> Tensor:
        return (torch.rand(len(guesses.rows), generator=self._generator) < _DEEPER).to(self._device)

    def _unroll(self, batch: TrainingBatch, go_on: Callable[[Guesses], Tensor]) -> Iterator[Guesses]:
        """Every row from the target's state; then some of the rows after them from the head's own, and so on."""
        head = self.head
        tokens, copies = (head.standard_tokens(self._vectors(ids)) for ids in (batch.tokens, batch.copies))
        copy_matrix, copy_offsets = head.columns(self._vectors(batch.copies, output=True), self._centre)
        rows, states = torch.arange(len(tokens), device=self._device), head.standard_states(batch.hidden)
        for _ in range(DEPTH):
            outputs = head(states, tokens[rows], copies[rows], batch.kinds[rows]).float()
            states, copy = outputs[:, :COPY], batch.copies[rows, None]
            copy_score = (states * copy_matrix[rows]).sum(1, keepdim=True) + copy_offsets[rows, None]
            scores = torch.cat([F.linear(states, self._matrix, self._offsets), copy_score], 1)
            scores = (scores * head.log_gain.exp() + head.bias).scatter_add(
                1, self._places[copy], outputs[:, COPY:OTHER]
            )
            foreign = len(self._matrix)  # the column of a copied token that is not in the vocabulary
            scores[:, foreign:].masked_fill_(self._places[copy] != foreign, -math.inf)
            choices = batch.choices[rows]
            columns = self._places[choices] + ((self._places[choices] == foreign) & (choices != copy))
            yield (guesses := Guesses(rows, states, torch.cat([scores, outputs[:, OTHER:]], 1), columns))
            deeper = go_on(guesses) & batch.goes_on[rows]
            rows, states = rows[deeper] + 1, states[deeper]

    def _vectors(self, tokens: Tensor, *, output: bool = False) -> Tensor:
        distinct, places = tokens.unique(return_inverse=True)
        return token_vectors(self._backend, distinct.tolist(), output=output).to(self._device)[places]


def _right(guesses: Guesses) -> Tensor:
    return guesses.scores[:, :OTHER].argmax(1) == guesses.columns[:, 0]


def _target_probs(scores: Tensor) -> Tensor:
    return (scores / TEMPERATURE).softmax(1)
