"""The head's pointer: any place in the text can lend weight to the token that stands there (arXiv 1609.07843).

A place is described by a few features of the tokens around it, and the cell says what each feature is worth at this
step. `kernels/native/src/pointer.cpp` computes the same for one step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.candidates.head.matches import LENGTHS, LONGEST
from foredraft.models.head_cell import FEATURES, SHORTLIST

FIRST_WEIGHTS = (0.0, 2.0, 0.5, 0.4, 0.0, 0.3, 0.5, 0.4, 0.4, 0.3, -0.4, -0.4, 0.3, 0.7)
"""Where training starts: a weight for each feature, and the slope."""

# Stored heads were trained on these numbers.
_RECENT, _FADING, _NEAR = 16, 0.8, 12

_NEVER = -1e4  # a score with no chance; minus infinity would make gradients NaN


class Text(NamedTuple):
    tokens: np.ndarray
    answer_start: int
    rows: int
    """A guess is made after each of this many last tokens."""


def features(text: Text) -> np.ndarray:
    """[rows, places, FEATURES]: what speaks for the token at each place being the next one."""
    tokens, answer_start, rows = text
    size = len(tokens)
    distance = np.arange(size - rows, size)[:, None] - np.arange(size)  # from a place to a row's last token
    lasts, places = (np.pad(tokens, (_RECENT, 0), constant_values=padding) for padding in (-1, -2))
    equal = lasts[size - rows :, None] == places

    def same(back: int, before: int) -> np.ndarray:
        """Whether the token `back` from the row's last one also stands `before` the place."""
        return equal[_RECENT - back : _RECENT - back + rows, _RECENT - before : _RECENT - before + size]

    matched = np.logical_and.accumulate([same(back, back + 1) for back in range(LONGEST)])
    _, slots = np.unique(tokens, return_inverse=True)
    counts = np.maximum(np.bincount(slots[: size - rows], minlength=size)[slots] + same(0, 0).cumsum(0), 1)
    echoes = sum(np.float32(_FADING**back) * same(back, 0) for back in range(_RECENT)) * (distance >= _RECENT) / counts
    sums = np.pad(echoes, ((0, 0), (_NEAR + 1, _NEAR))).cumsum(1)
    found = (
        1,
        *(matched[length - 1] for length in reversed(LENGTHS)),  # the text's last tokens stand just before it
        same(1, 2),  # its last token but one does, whatever the last is
        same(2, 3),  # and the one before that
        np.arange(size) >= answer_start,
        2 / (2 + distance.clip(min=0)),  # it is recent
        np.log(counts) / 2,  # its token is common in the text
        sums[:, 2 * _NEAR + 1 :] - sums[:, :size] - echoes,  # the latest tokens, rare ones above all, stand around it
    )
    return np.stack(np.broadcast_arrays(*found), 2, dtype=np.float32)


class Places(NamedTuple):
    """The texts of several rows, padded to one length."""

    features: Tensor  # [rows, places, FEATURES]
    slots: Tensor  # [rows, places]: an index into `tokens`, or their count for a place that the row can't see
    tokens: Tensor  # [distinct]

    @classmethod
    def of(cls, texts: Sequence[Text]) -> Places:
        distinct = np.unique(np.concatenate([text.tokens for text in texts]))
        shape = sum(text.rows for text in texts), max(len(text.tokens) for text in texts)
        found, slots, end = np.zeros((*shape, FEATURES), np.float32), np.full(shape, len(distinct)), 0
        for text in texts:
            start, end, size = end, end + text.rows, len(text.tokens)
            written = np.tri(text.rows, size, size - text.rows, dtype=bool)
            found[start:end, :size] = features(text)
            slots[start:end, :size] = np.where(written, np.searchsorted(distinct, text.tokens), len(distinct))
        return cls(torch.from_numpy(found), torch.from_numpy(slots), torch.from_numpy(distinct).long())

    def to(self, device: torch.device) -> Places:
        return Places(*(tensor.to(device) for tensor in self))

    def strengths(self, pointer: Tensor, rows: Tensor | slice) -> Tensor:
        """[rows, distinct]: the log of the sum of exp(weights . features) over each token's places."""
        slots, count = self.slots[rows], len(self.tokens)
        by_place = (pointer[:, None, :FEATURES] @ self.features[rows].mT)[:, 0].masked_fill(slots == count, _NEVER)
        top = by_place.detach().amax(1, keepdim=True)
        sums = by_place.new_zeros(len(slots), count + 1).scatter_add(1, slots, (by_place - top).exp())[:, :count]
        return (sums.clamp(min=1e-20).log() + top).masked_fill(sums == 0, _NEVER)


def add_pointer(
    scores: Tensor, strengths: Tensor, sloped: Tensor, columns: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """`scores` with the pointer's share, and the shortlist: the strongest of the `tokens` that had no column.

    The last column of `scores` stands for all unnamed tokens, and the shortlist's new columns come just before it.
    For each row and each of `tokens`, `sloped` holds the slope times its score, and `columns` where that score is.
    """
    pointed, has_column = strengths + sloped, columns < scores.shape[1] - 1
    scores = scores.scatter_add(1, columns, F.softplus(pointed - scores.gather(1, columns)) * has_column)
    strongest, listed = strengths.masked_fill(has_column, _NEVER).topk(min(SHORTLIST, len(tokens)))
    unused = strongest <= _NEVER
    added = pointed.gather(1, listed).masked_fill(unused, _NEVER)
    return torch.cat([scores[:, :-1], added, scores[:, -1:]], 1), tokens[listed].masked_fill(unused, -1)
