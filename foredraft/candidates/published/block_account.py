"""Decides whether to run a network that guesses a whole block of tokens in one pass."""

from __future__ import annotations

from foredraft.candidates.pass_record import PassRecord
from foredraft.engine.budget import Allowance


class BlockAccount(PassRecord):
    """The network's record of speed and accuracy.

    The budget's own account is for all the drafters together, so without this one a network that doesn't pay would
    get the cheap drafters beside it left out too.
    """

    def __init__(self, guesses: int) -> None:
        """`guesses` is how many tokens deep a pass goes."""
        super().__init__()
        self._guesses = guesses

    def pays(self, requests: int, allowance: Allowance) -> bool:
        """Whether a pass for this many requests is expected to beat plain decoding. A fixed budget always has one."""
        if allowance.cost is None:
            return True
        seconds, accuracy = self.pass_seconds(requests, allowance.cost(0)), self.accuracy
        chains = [accuracy**depth for depth in range(1, self._guesses + 1) for _ in range(requests)]
        if allowance.best_count(chains, seconds)[1] > allowance.best_count([], 0.0)[1]:
            return True
        self.left_out(requests, allowance.cost(0))
        return False
