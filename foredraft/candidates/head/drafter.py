"""Drafts with a head that `foredraft train` made."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from foredraft.candidates.chances import given_noise
from foredraft.candidates.grower import NodeDrafter
from foredraft.candidates.head.file import TEMPERATURE, HeadConfig, Identity, load_weights, middle_layer, require_target
from foredraft.candidates.head.matches import LONGEST, WINDOW, Matches
from foredraft.candidates.head.step import cell_step
from foredraft.engine.arrays import Array
from foredraft.engine.guesser import Chances, Cost
from foredraft.engine.guesser import Path as TreePath
from foredraft.engine.request import Request
from foredraft.engine.step import Verified
from foredraft.engine.target import Target
from foredraft.models.head_cell import CellInput

_WIDTH = 5  # tokens named at a node


class _Root(NamedTuple):
    """The target's states from which a request's last token was chosen, and the request's length then."""

    length: int
    hidden: Array
    middle: Array | None


class HeadDrafter(NodeDrafter):
    """It starts from the target's hidden state at the root, and goes on from its own state at each node."""

    name = "head"
    cost = Cost("node")
    wants_hidden = True

    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, HeadConfig.load(folder)
        self._roots: dict[Request, _Root] = {}
        self._matches: dict[Request, Matches] = {}
        self._nodes: dict[tuple[Request, TreePath], tuple[Any, Chances]] = {}  # this step's states and guesses
        self._texts: dict[Request, array[int]] = {}  # and the tokens that the pointer looks at

    def bind(self, target: Target) -> None:
        require_target(self.config.target, Identity.of(target), self.folder)
        self.attach(target)

    def attach(self, target: Target) -> None:
        """Bind to a model that is known to be the head's."""
        weights, self._vocab_size = load_weights(self.folder, self.config), target.backend.vocab_size
        layer = middle_layer(target.backend) if weights["middle_gain"].any() else None
        self._step = cell_step(weights, target.backend)
        self.observed_layers = () if layer is None else (layer,)

    def guess(self, request: Request, path: TreePath) -> Chances:
        length = len(request.tokens)
        if request not in self._roots or self._roots[request].length != length:  # it hasn't seen the root's state
            return {}
        matches = self._matches.get(request) or self._matches.setdefault(request, Matches(request.prompt_size))
        matches.index(request.tokens, length)
        chances, sampler = self._node(request, path)[1], request.sampler
        return chances if sampler.greedy else given_noise(chances, sampler, length + len(path), self._vocab_size)

    def finish(self) -> None:
        self._nodes, self._texts = {}, {}

    def observe(self, verified: Sequence[Verified]) -> None:
        super().observe(verified)
        for entry in verified:
            committed = len(entry.request.tokens) - entry.length
            if 0 < committed <= len(entry.path) + 1:
                row = 0 if committed == 1 else 1 + entry.path[committed - 2]
                middles = entry.layer_inputs.get(self.observed_layers[0]) if self.observed_layers else None
                middle = None if middles is None else middles[row : row + 1]
                self._roots[entry.request] = _Root(len(entry.request.tokens), entry.hidden_array[row : row + 1], middle)

    def release(self, request: Request) -> None:
        self._roots.pop(request, None)
        self._matches.pop(request, None)

    def _node(self, request: Request, path: TreePath) -> tuple[Any, Chances]:
        if (request, path) not in self._nodes:
            state, middle = (self._node(request, path[:-1])[0], None) if path else self._roots[request][1:]
            text = self._texts.get(request) or self._texts.setdefault(request, array("q", request.tokens[-WINDOW:]))
            answer_start = max(len(text) - len(request.tokens) + request.prompt_size, 0)
            copy, kind = self._matches[request].after((*request.tokens[-LONGEST:], *path))
            given = CellInput(state, bool(path), middle, text + array("q", path), answer_start, copy, kind)
            sharpness = TEMPERATURE / max(request.sampler.sampling.temperature, TEMPERATURE)
            self._nodes[request, path] = self._step(given, sharpness, _WIDTH)
        return self._nodes[request, path]
