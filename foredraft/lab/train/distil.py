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
from foredraft.candidates.head.network import COPY, OTHER, Head, cell
from foredraft.candidates.head.pointer import add_pointer
from foredraft.engine.backend import Backend
from foredraft.lab.train.batches import TrainingBatch
from foredraft.lab.train.corpus import LARGEST, RecordedAnswer

DEPTH = 3
"""Steps of its own that a head is trained and judged on (HASS, arXiv 2408.15766)."""

_DEEPER = 0.3  # the share of rows that go on to the next depth, about as in a tree
_STATE_WEIGHT = 4.0
_COVERAGE = 0.93  # of the text's tokens, by the head's vocabulary
_MOST_TOKENS = 16384


class _Spread:
    """The mean and the standard deviation of each column, over rows that come a few at a time."""

    def __init__(self) -> None:
        self.rows, self._sums = 0, torch.zeros(())

    def add(self, rows: Tensor) -> None:
        if rows.numel():
            rows = rows.double()
            self.rows, self._sums = self.rows + len(rows), self._sums + torch.stack([rows.sum(0), rows.square().sum(0)])

    def mean_and_scale(self) -> tuple[Tensor, Tensor]:
        mean, square = self._sums / self.rows
        return mean, (square - mean.square()).clamp(min=1e-6).sqrt()


def new_head(answers: Iterable[RecordedAnswer], backend: Backend) -> Head:
    """An untrained head, with its vocabulary and its units taken from the text."""
    counts, states, middles = torch.zeros(backend.vocab_size, dtype=torch.float64), _Spread(), _Spread()
    for answer in answers:
        _, hidden, choices, scores, middle = map(torch.from_numpy, answer)
        counts.index_add_(0, choices.flatten(), _target_probs(scores.double()).flatten())
        states.add(hidden)
        middles.add(middle)
    shares, tokens = (counts / states.rows).sort(descending=True, stable=True)
    size = min(int((shares.cumsum(0) < _COVERAGE).sum()) + 1, _MOST_TOKENS)
    mean, scale = states.mean_and_scale()
    head = Head(Sizes(len(mean), 4 * len(mean) // 3, size), torch.Generator().manual_seed(0))
    vectors = token_vectors(backend, tokens[:size].tolist()).cpu()
    weights = (shares[:size] / shares[:size].sum()).float()
    head.vocabulary.copy_(tokens[:size])
    head.state_mean.copy_(mean)
    head.state_scale.copy_(scale)
    head.token_mean.copy_(weights @ vectors)
    head.token_scale.fill_((weights @ (vectors - head.token_mean).square()).mean().clamp(min=1e-12).sqrt())
    if middles.rows:
        mean, scale = middles.mean_and_scale()
        head.middle_mean.copy_(mean)
        # Drafting sees a column unclipped, so one that the text's 16 bits may have clipped is left out.
        head.middle_gain.copy_((mean.abs() + 4 * scale < LARGEST) / scale)
    return head


@dataclass
class Guesses:
    """What the head made of some rows of a batch."""

    rows: Tensor  # [n]
    states: Tensor  # [n, hidden], in standard units
    scores: Tensor  # [n, vocabulary + extra + 1]: for its vocabulary, for the `extra` tokens, and for all others
    extra: Tensor  # [n, extra]: the copied token and the pointer's shortlist, in case they are not in the vocabulary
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
        self._column_of = torch.full((backend.vocab_size,), len(vectors), device=device)
        self._column_of[head.vocabulary] = torch.arange(len(vectors), device=device)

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
        head, distinct = self.head, batch.places.tokens
        tokens, copies = (head.standard_tokens(self._vectors(ids)) for ids in (batch.tokens, batch.copies))
        text_columns = head.columns(self._vectors(distinct, output=True), self._centre)
        copy_matrix, copy_offsets = head.columns(self._vectors(batch.copies, output=True), self._centre)
        rows, states = torch.arange(len(tokens), device=self._device), head.standard_states(batch.hidden)
        for depth in range(DEPTH):
            middles = None if depth else head.standard_middles(batch.middle)
            outputs, pointer = cell(head, states, middles, tokens[rows], copies[rows], batch.kinds[rows])
            states, copy, gain = outputs[:, :COPY], batch.copies[rows, None], head.log_gain.exp()
            copy_score = (states * copy_matrix[rows]).sum(1, keepdim=True) + copy_offsets[rows, None]
            scores = torch.cat([F.linear(states, self._matrix, self._offsets), copy_score], 1)
            scores = (scores * gain + head.bias).scatter_add(1, self._column_of[copy], outputs[:, COPY:OTHER])
            foreign = len(self._matrix)  # the column of a copied token that is not in the vocabulary
            scores[:, foreign:].masked_fill_(self._column_of[copy] != foreign, -math.inf)
            scores, listed = add_pointer(
                torch.cat([scores, outputs[:, OTHER:]], 1),
                batch.places.strengths(pointer, rows),
                pointer[:, -1:] * (F.linear(states, *text_columns) * gain + head.bias[self._column_of[distinct]]),
                self._columns(distinct.expand(len(rows), -1), copy),
                distinct,
            )
            extra = torch.cat([copy, listed], 1)
            yield (guesses := Guesses(rows, states, scores, extra, self._columns(batch.choices[rows], extra)))
            deeper = go_on(guesses) & batch.goes_on[rows]
            rows, states = rows[deeper] + 1, states[deeper]

    def _columns(self, tokens: Tensor, extra: Tensor) -> Tensor:
        """Where `tokens` [n, any] are among scores for the vocabulary, for `extra` [n, some], and for all others."""
        is_extra = F.pad(tokens[:, :, None] == extra[:, None], (0, 1), value=True)
        columns = self._column_of[tokens]
        return columns + (columns == len(self._matrix)) * is_extra.byte().argmax(2)

    def _vectors(self, tokens: Tensor, *, output: bool = False) -> Tensor:
        distinct, places = tokens.unique(return_inverse=True)
        return token_vectors(self._backend, distinct.tolist(), output=output).to(self._device)[places]


def _right(guesses: Guesses) -> Tensor:
    return guesses.scores[:, :OTHER].argmax(1) == guesses.columns[:, 0]


def _target_probs(scores: Tensor) -> Tensor:
    return (scores / TEMPERATURE).softmax(1)
