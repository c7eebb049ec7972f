"""Self-speculation: a low-bit copy of the target drafts over the target's own KV cache
(ML-SpecQD, arXiv 2503.13565)."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from functools import partial
from time import monotonic

from foredraft.candidates.neural import NeuralDrafter, PendingTree
from foredraft.candidates.sampled import check_branches
from foredraft.engine.backend import Backend
from foredraft.engine.budget import Allowance
from foredraft.engine.capabilities import HasLayerStates, HasLowBitCopy, capability
from foredraft.engine.errors import InputError, require_count
from foredraft.engine.guesser import Cost
from foredraft.engine.request import Request
from foredraft.engine.target import Target

_EXTRA_ROW = 0.15  # at best a row adds a twentieth to the copy's pass, and it saves a whole pass if it is right

# Model-written text of a few kinds. The copy's rounding is fitted to the activations that it causes.
_SAMPLE = """Why were 3 of the town's 12 bridges closed in March?

The river rose overnight, and engineers said that repairs would cost $4.5 million. Here is how to add it up:

```python
def total(costs):
    return sum(costs)
```

For example, 2 + 7 = 9. "It was a long week," she told reporters, "but everyone is safe."
"""


class SelfDrafter(NeuralDrafter):
    """It needs no prefill and no cache of its own, and sees the context exactly as the target does.

    `vocab` scores only that many of the first token ids; `skip` leaves out that many layers, spread
    over the middle of the model. The copy is made between the first steps, so that the first token doesn't wait.
    """

    name = "self"
    backend: Backend

    def __init__(
        self,
        dtype: str = "int4",
        vocab: int | None = None,
        skip: int = 0,
        max_tokens: int = 16,
        min_confidence: float = 0.3,
        independent: bool = False,
        branches: int = 1,
    ) -> None:
        super().__init__()
        check_branches(branches, independent)
        self.branches = branches
        require_count("skip", skip, 0)
        require_count("vocab", 1 if vocab is None else vocab, 1)
        self.dtype, self.vocab, self.skip, self.independent = dtype, vocab, skip, independent
        self.cost = Cost("pass", max_tokens, min_confidence, _EXTRA_ROW)
        self.logit_error = 0.35 if dtype == "int4" or skip else 0.1
        self._steps: Iterator[Backend | None] | None = None  # the work that is left of making the copy
        self._ready = False

    def bind(self, target: Target) -> None:
        backend, vocabulary = target.backend, target.vocabulary
        copier = capability(backend, HasLowBitCopy)
        layers = capability(backend, HasLayerStates).state_shape()[0] if self.skip else 0
        if self.skip > layers // 2:
            raise InputError(f"skip must be at most half the model's {layers} layers, not {self.skip}")
        skipped = [layers // 4 + n * (layers // 2) // self.skip for n in range(self.skip)]
        sample = vocabulary.encode(_SAMPLE, add_special_tokens=True) if vocabulary else []
        sample = [token for token in sample if token < backend.vocab_size]
        self._begin_copy = partial(copier.low_bit_steps, self.dtype, vocab_size=self.vocab, skip=skipped, sample=sample)
        self._steps, self._ready = self._begin_copy(), False
        self.vocab_size = self.input_size = backend.vocab_size

    def continue_setup(self, seconds: float) -> None:
        if self._steps is None:
            return
        deadline = monotonic() + seconds
        try:
            while (copy := next(self._steps)) is None:
                if monotonic() >= deadline:
                    return
            self.backend, self._steps, self._ready = copy, None, True
        except MemoryError:
            self._steps = None
            logging.getLogger("foredraft").warning("drafting without the %s copy: no memory for it", self.dtype)
        except BaseException:  # such as Ctrl-C, after which the work can't go on from where it was
            self._steps = self._begin_copy()
            raise

    def start(self, requests: Sequence[Request], allowance: Allowance) -> None:
        if allowance.cost is None:  # a fixed budget's trees must not depend on the clock
            self.continue_setup(math.inf)
        super().start(requests, allowance)

    def open_tree(self, request: Request) -> PendingTree | None:
        if not self._ready or request.cache is None:
            return None
        return PendingTree(request.cache, max_depth=self.backend.headroom(len(request.tokens)))
