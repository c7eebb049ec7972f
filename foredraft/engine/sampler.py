"""How a request turns a row of logits into a token.

A draw is argmax(p / noise), with exponential noise keyed by (seed, sample, position). So a token
depends on nothing but its logits and its place, and a drafter that looks at the same noise tends
to draw the same token (Gumbel coupling, arXiv 2408.07978).
"""

from __future__ import annotations

import hashlib
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import torch
from torch import Tensor

from foredraft.engine.backend import best_tokens
from foredraft.engine.errors import require, require_count

Processor = Callable[[Sequence[int], Tensor], Tensor]
"""(the request's tokens, scores [vocab]) -> scores. It may change the scores in place."""

_KEPT_NOISES = 32


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The usual settings, applied in transformers' order. A temperature of 0 is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        require("temperature", self.temperature, Real, lambda t: 0 <= t < math.inf, "0 or more")
        require_count("top_k", self.top_k, 0)
        require("top_p", self.top_p, Real, lambda p: 0 <= p <= 1, "from 0 to 1")
        require("min_p", self.min_p, Real, lambda p: 0 <= p <= 1, "from 0 to 1")
        require("repetition_penalty", self.repetition_penalty, Real, lambda r: 0 < r < math.inf, "above 0")
        if self.seed is not None:
            require("seed", self.seed, Integral, lambda _: True, "a whole number")


class Sampler:
    """One request's settings, processors and random stream."""

    def __init__(self, sampling: Sampling | None = None, sample: int = 0, processors: Sequence[Processor] = ()) -> None:
        self.sampling = sampling = sampling or Sampling()
        self.processors = processors
        self.greedy = sampling.temperature == 0
        self.takes_argmax = self.greedy and not processors and sampling.repetition_penalty == 1
        self._key = (secrets.randbits(64) if sampling.seed is None else int(sampling.seed), sample)
        self._noises: dict[tuple[int, int], Tensor] = {}

    def scores(self, logits: Tensor, tokens: Sequence[int]) -> Tensor:
        """The scores [vocab] that the token after `tokens` is chosen by. Runs the processors."""
        scores = self.penalise(logits, tokens)
        for processor in self.processors:
            scores = processor(tokens, scores)
        return self.warp(scores)

    def penalise(self, logits: Tensor, tokens: Sequence[int]) -> Tensor:
        """A copy of `logits` on the CPU, with the repetition penalty applied."""
        scores = logits.to("cpu", copy=True)
        if (penalty := self.sampling.repetition_penalty) != 1:
            seen = torch.tensor([token for token in set(tokens) if token < len(scores)], dtype=torch.long)
            old = scores[seen]
            scores[seen] = torch.where(old < 0, old * penalty, old / penalty)
        return scores

    def warp(self, scores: Tensor) -> Tensor:
        """Apply temperature, top-k, top-p and min-p. What they rule out becomes -inf."""
        if self.greedy:
            return scores
        sampling = self.sampling
        # With the best score at 0, a tiny temperature can't overflow.
        scores = (scores - scores.max()).clamp_(max=0) / min(max(float(sampling.temperature), 1e-30), 1e30)
        if 0 < sampling.top_k < len(scores):
            scores.masked_fill_(scores < scores.topk(sampling.top_k).values[-1], -math.inf)
        if sampling.top_p < 1:
            scores.masked_fill_(scores < _nucleus_floor(scores, sampling.top_p), -math.inf)
        if sampling.min_p > 0:
            scores.masked_fill_(scores < math.log(sampling.min_p), -math.inf)
        return scores

    def race(self, scores: Tensor, position: int) -> Tensor:
        """Scores whose argmax is the token at `position`: log(p / noise), less a constant."""
        return scores if self.greedy else scores - self.log_noise(position, len(scores))

    def draw(self, scores: Tensor, position: int) -> int:
        """The token at `position`, or NO_TOKEN."""
        return best_tokens(self.race(scores, position)[None])[0]

    def log_noise(self, position: int, size: int) -> Tensor:
        """The log of the noise [size] of the token at `position`. Looking ahead changes nothing."""
        if (position, size) not in self._noises:
            if len(self._noises) == _KEPT_NOISES:
                del self._noises[next(iter(self._noises))]
            uniform = torch.rand(size, generator=self.stream(position), dtype=torch.float32, device="cpu")
            # The smallest noises are multiples of 2**-24. Centring them is fair to tokens about that rare.
            self._noises[position, size] = uniform.clamp_(min=1e-10).log_().neg_().sub_(2**-25).log_()
        return self._noises[position, size]

    def forget(self, position: float = math.inf) -> None:
        """Free the noise kept for the positions up to this one. Each is as large as a row of logits."""
        self._noises = {key: noise for key, noise in self._noises.items() if key[0] > position}

    def stream(self, *purpose: int | str) -> torch.Generator:
        """A random stream of this request that is independent of those for any other `purpose`."""
        digest = hashlib.blake2b(repr((self._key, purpose)).encode(), digest_size=8).digest()
        return torch.Generator().manual_seed(int.from_bytes(digest, "little"))


def _nucleus_floor(scores: Tensor, top_p: float) -> Tensor:
    """The lowest score among the fewest best tokens whose probabilities reach `top_p`."""
    probs = scores.softmax(-1)
    count = 64  # sorting a whole vocabulary takes as long as a small model's step
    while True:
        count = min(count, len(scores))
        best = probs.topk(count)
        inside = int((best.values.cumsum(-1) < top_p).sum())
        if inside < count or count == len(scores):
            return scores[best.indices[min(inside, count - 1)]]
        count *= 16
