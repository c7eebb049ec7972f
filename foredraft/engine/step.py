"""The record of a step, which selectors fill in and drafters, budgets and hooks read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from foredraft.engine.arrays import Array, to_torch
from foredraft.engine.output import Output
from foredraft.engine.request import Logprobs, Request
from foredraft.engine.tree import Tree

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True)
class Verified:
    """What the target said of one request's tree, and what came of it."""

    request: Request
    proposed: Tree
    """The drafter's tree, before pruning."""
    tree: Tree
    """The nodes that were verified."""
    output: Output
    row: int
    """The root's row in `output`; node i has row `row + 1 + i`."""
    length: int
    """How many tokens the request had before this step."""
    path: list[int] = field(default_factory=list)
    """The accepted nodes."""
    rule: str = ""
    """The name of the verifier that judged the tree. Empty for the usual rule."""
    layer_inputs: dict[int, Array] = field(default_factory=dict)
    """For each of the drafter's `observed_layers`, [1 + nodes, hidden]: its input at the root and at each node."""

    @property
    def logits(self) -> Tensor:
        """[1 + nodes, vocab]: what follows the root, then what follows each node."""
        return to_torch(self.logits_array)

    @property
    def logits_array(self) -> Array:
        """`logits` as the backend's own array, which needs no torch."""
        return self.output.logits_array[self.row : self.row + 1 + len(self.tree)]

    @property
    def hidden(self) -> Tensor:
        """[1 + nodes, hidden]: what the output layer made `logits` from. Only for a drafter that `wants_hidden`."""
        return to_torch(self.hidden_array)

    @property
    def hidden_array(self) -> Array:
        assert self.output.hidden_array is not None, "the drafter must set wants_hidden"
        return self.output.hidden_array[self.row : self.row + 1 + len(self.tree)]

    @property
    def tokens(self) -> list[int]:
        """The tokens that this step committed. Valid until the next step."""
        return self.request.tokens[self.length :]

    @property
    def prefill(self) -> bool:
        """Whether this pass ended the prompt and gave the first token."""
        return self.length == self.request.prompt_size

    def logits_after(self, node: int) -> Array:
        return self.output.logits_array[self.row + 1 + node]

    def commit(self, node: int, token: int) -> None:
        """Give the request `token`, which was chosen from the logits after `node`."""
        request = self.request
        if request.top_logprobs is not None:
            request.logprobs.append(Logprobs.of(self.logits_after(node), token, request.top_logprobs))
        request.commit(token)

    def top_tokens(self, count: int) -> list[list[tuple[int, float]]]:
        """For each row of `logits`, its best few tokens and their scores, best first."""
        return self.output.top(slice(self.row, self.row + 1 + len(self.tree)), count)

    def best_after(self, node: int) -> int:
        return self.output.best[self.row + 1 + node]


@dataclass(slots=True)
class Step:
    """One turn of the loop. Times are seconds."""

    verified: list[Verified] = field(default_factory=list)
    """An entry for each request that got logits; one still inside its prompt has none."""
    finished: list[Request] = field(default_factory=list)
    states: Array | None = None
    """The part of the pass's `Output.states` that is of the drafter's `wants_layers`, if it has some."""
    prefill_rows: int = 0
    draft_time: float = 0.0
    verify_time: float = 0.0
    walk_time: float = 0.0
