"""What the loop needs from a drafter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from foredraft.engine.arrays import Array
from foredraft.engine.budget import Allowance
from foredraft.engine.errors import DrafterError, ForedraftError, describe_fault
from foredraft.engine.guesser import Guesser
from foredraft.engine.request import Request
from foredraft.engine.step import Verified
from foredraft.engine.target import Target
from foredraft.engine.tree import NO_TREE, Tree


@dataclass(frozen=True, slots=True)
class CachedTokens:
    """The tokens that a pass added to a request's KV cache: a chunk of the prompt, or a root and its accepted nodes."""

    request: Request
    start: int
    """The first one's place among the request's tokens."""
    count: int
    states: Array | None
    """[count, layers * hidden], float32: what entered the layers in the drafter's `wants_layers`, if there are any."""


class CandidateGenerator:
    """A drafter. Write `draft` for a simple one; override the rest to batch or to learn.

    Nothing that it proposes can change the output, only the speed. `observed_layers`, `continue_setup` and
    `as_guessers` are not part of the public surface.
    """

    wants_hidden = False
    """Whether `observe` needs `Verified.hidden`. Set it by the end of `bind`."""
    wants_layers: tuple[int, ...] = ()
    """The target's layers whose inputs `observe_cached` needs. Set it by the end of `bind`."""
    observed_layers: tuple[int, ...] = ()
    """Likewise for `observe`, which finds them in `Verified.layer_inputs`."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def draft(self, tokens: Sequence[int], budget: int) -> Tree:
        """Guess what follows `tokens`, in about `budget` nodes."""
        raise NotImplementedError(f"{self.name} must define draft(tokens, budget) or propose(...)")

    def bind(self, target: Target) -> None:
        """Meet the target, before any request."""

    def propose(self, requests: Sequence[Request], allowance: Allowance) -> list[Tree]:
        """A tree for each request, left unchanged. Steps may pass without a call, so catch up from its tokens."""
        # Copies, so that a drafter that appends its guesses as it goes can't change the output.
        return [self.draft(request.tokens.copy(), allowance.nodes) for request in requests]

    def observe(self, verified: Sequence[Verified]) -> None:
        """Learn what the target said at every verified node. Called after each step, prefill too."""

    def observe_cached(self, added: Sequence[CachedTokens]) -> None:
        """Keep a KV cache of the drafter's own in step with the target's.

        Called after `observe` when the pass held a chunk of a prompt, and after every pass if it `wants_layers`.
        """

    def release(self, request: Request) -> None:
        """Forget a request, which it may never have seen.

        This is also called when some of a request's tokens are taken back. That request may then be proposed for again.
        """

    def continue_setup(self, seconds: float) -> None:
        """Spend about this long on slow work that `bind` put off, so as not to delay the first token.

        The loop calls it before `propose`, and doesn't count it as drafting time. `math.inf` finishes the work.
        """

    def as_guessers(self) -> Sequence[Guesser]:
        """The guessers that it is made of, for a merge with other drafters. With none, its whole trees are merged."""
        return ()


class NoDrafter(CandidateGenerator):
    """Plain decoding."""

    name = "none"

    def propose(self, requests: Sequence[Request], allowance: Allowance) -> list[Tree]:
        return [NO_TREE] * len(requests)


class DrafterWrapper(CandidateGenerator):
    """Passes every call on to a drafter that is bound already. A subclass overrides the calls that it changes."""

    def __init__(self, drafter: CandidateGenerator) -> None:
        self.drafter = drafter
        self.wants_hidden, self.wants_layers = drafter.wants_hidden, drafter.wants_layers
        self.observed_layers = drafter.observed_layers

    @property
    def name(self) -> str:
        return self.drafter.name

    def propose(self, requests: Sequence[Request], allowance: Allowance) -> list[Tree]:
        return self.drafter.propose(requests, allowance)

    def observe(self, verified: Sequence[Verified]) -> None:
        self.drafter.observe(verified)

    def observe_cached(self, added: Sequence[CachedTokens]) -> None:
        self.drafter.observe_cached(added)

    def release(self, request: Request) -> None:
        self.drafter.release(request)

    def continue_setup(self, seconds: float) -> None:
        self.drafter.continue_setup(seconds)


def fault(drafter: CandidateGenerator | Guesser, method: str, error: Exception) -> DrafterError:
    """`error`, which `method` raised, as one that names the drafter."""
    if isinstance(error, DrafterError):
        return error
    named = DrafterError(f"drafter {drafter.name} failed in {method}: {describe_fault(error)}")
    named.__cause__ = error
    return named


@contextmanager
def blame(drafter: CandidateGenerator, method: str) -> Iterator[None]:
    """Turn what a drafter raises into an error that names it, unless it is written for the user already."""
    try:
        yield
    except ForedraftError:
        raise
    except Exception as error:
        raise fault(drafter, method, error) from error


def checked_proposal(
    drafter: CandidateGenerator, requests: Sequence[Request], allowance: Allowance, vocab_size: int
) -> list[Tree]:
    """`drafter.propose`, with a check that it gave one valid tree for each request."""
    with blame(drafter, "propose"):
        trees = list(drafter.propose(requests, allowance))
        if len(trees) != len(requests):
            raise DrafterError(f"drafter {drafter.name} gave {len(trees)} trees for {len(requests)} requests")
        for tree in trees:
            flaw = tree.flaw(vocab_size) if isinstance(tree, Tree) else f"it is a {type(tree).__name__}"
            if flaw:
                raise DrafterError(f"drafter {drafter.name} returned a bad tree: {flaw}")
    return trees
