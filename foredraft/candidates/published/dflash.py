"""Drafts with a published DFlash head (arXiv 2602.06036)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from torch import Tensor

from foredraft.candidates.chances import softmax
from foredraft.candidates.grower import NodeDrafter
from foredraft.candidates.published.block_account import BlockAccount
from foredraft.candidates.published.context import Contexts
from foredraft.candidates.published.dflash_config import DFlashConfig
from foredraft.candidates.published.dflash_network import DFlashNetwork
from foredraft.candidates.published.file import PublishedFile
from foredraft.candidates.published.parts import Parts, check_dtype
from foredraft.engine.arrays import log_softmax, memory_errors, top_tokens
from foredraft.engine.budget import Allowance
from foredraft.engine.drafter import CachedTokens
from foredraft.engine.guesser import Chances, Path
from foredraft.engine.request import Request
from foredraft.engine.step import Verified
from foredraft.engine.target import Target

_WIDTH = 8  # the tokens named at each depth


class DFlashDrafter(NodeDrafter):
    """One pass at the start of a step scores every depth at once, whatever the tokens above that depth are.

    So from then on it is a table: all nodes of one depth get the same answer, and the grower combines the best tokens
    of each depth into a tree. It attends only to tokens whose hidden states it was shown, which leaves out a
    prefix-cache hit.
    """

    name = "head"

    def __init__(self, source: Any, dtype: str = "int8") -> None:
        """`source` is the head's folder, or the head as a transformers model."""
        check_dtype(dtype)
        self._file, self.dtype = PublishedFile(DFlashConfig, source), dtype
        self._blocks: dict[Request, Tensor] = {}  # this step's logits, [depths, vocabulary]
        self._answers: dict[Request, dict[int, Chances]] = {}  # by depth, until they are judged

    def bind(self, target: Target) -> None:
        config, self.wants_layers = self._file.config, self._file.layers_in(target.backend)
        with self._file.named():
            self.network = DFlashNetwork(Parts(self._file, target.backend, self.dtype))
        self._contexts = Contexts(self.network.open)
        self.account = BlockAccount(config.block_size - config.first_guess)

    def observe_cached(self, added: Sequence[CachedTokens]) -> None:
        self._contexts.add(added, lambda due: self.network.read([self._contexts[request] for request in due]))

    def release(self, request: Request) -> None:
        self._answers.pop(request, None)
        self._contexts.release(request)

    def start(self, requests: Sequence[Request], allowance: Allowance) -> None:
        self._answers = {}
        ready = [request for request in requests if request.remaining > 1 and self._reaches_the_root(request)]
        if not ready or not self.account.pays(len(ready), allowance):
            return
        started = perf_counter()
        try:
            logits = self.network.blocks([self._contexts[each] for each in ready], [each.tokens[-1] for each in ready])
        except memory_errors():  # the step does without its guesses, and the loop knows how to free some memory
            return
        self._blocks = dict(zip(ready, logits.cpu(), strict=True))
        self._answers = {request: {} for request in ready}
        self.account.times[len(ready)].record(perf_counter() - started)

    def guess(self, request: Request, path: Path) -> Chances:
        block, depth = self._blocks.get(request), len(path)
        if block is None or depth >= len(block):
            return {}
        answers = self._answers[request]
        if depth not in answers:
            answers[depth] = _chances(block[depth], request, depth)
        return answers[depth]

    def finish(self) -> None:
        self._blocks = {}

    def observe(self, verified: Sequence[Verified]) -> None:
        super().observe(verified)
        for entry in verified:
            answers = self._answers.pop(entry.request, {})
            for depth, token in enumerate(entry.tokens):
                if not answers.get(depth):
                    break
                self.account.note(was_right := token == next(iter(answers[depth])))
                if not was_right:
                    break

    def _reaches_the_root(self, request: Request) -> bool:
        """Whether it has the state from which the target chose the request's last token."""
        return self._contexts[request].positions[-1:] == [len(request.tokens) - 2]


def _chances(logits: Tensor, request: Request, depth: int) -> Chances:
    """The likeliest tokens at one depth, best first. The penalty for repetition counts only committed tokens."""
    sampler = request.sampler
    scores = sampler.penalise(logits, request.tokens)
    if sampler.greedy:  # over the whole row, since deep in a block the best few tokens may have little of its mass
        return {token: math.exp(score) for token, score in top_tokens(log_softmax(scores)[None], _WIDTH)[0]}
    # The target will draw with the same noise, so the two tend to draw the same token.
    scores = sampler.add_noise(sampler.warp(scores), len(request.tokens) + depth)
    return softmax(top_tokens(scores[None], _WIDTH)[0], 1 / max(sampler.sampling.temperature, 1e-3))
