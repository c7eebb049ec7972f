"""Drafts with a head that `foredraft train` made."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from time import perf_counter

import torch
from torch import Tensor

from foredraft.candidates.draft import Costly
from foredraft.candidates.guesses import Chances, Guesser, given_noise, top_tokens
from foredraft.candidates.guesses import Path as TreePath
from foredraft.candidates.head.file import Config, Identity, load_weights, require_target
from foredraft.candidates.head.matches import LONGEST, Matches
from foredraft.candidates.head.network import COPY, OTHER, TEMPERATURE
from foredraft.candidates.merged import DraftGrower
from foredraft.engine.budget import Allowance
from foredraft.engine.drafter import Target
from foredraft.engine.request import Request
from foredraft.engine.step import Verified

_WIDTH = 5  # tokens named at a node
_GAIN = 0.15  # the tokens that asking at a sure node adds to a step, over the tokens of a step
_CHILD = 0.4  # a typical best child's chance

# For the paths of one tree: the cell's outputs [1, hidden + 2], and the token that could be copied next.
_Known = dict[TreePath, tuple[Tensor, int]]


class HeadDrafter(DraftGrower):
    """The tree asks the head at one node after another, best first, while a node is likely enough to repay the call."""

    name = "head"
    wants_hidden = True

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._config = folder, Config.load(folder)
        self._roots: dict[Request, tuple[int, Tensor]] = {}  # a length, and the state that its last token came from
        self._matches: dict[Request, Matches] = {}
        self._call_time = 0.0

    def bind(self, target: Target) -> None:
        require_target(self._config.target, Identity.of(target), self._folder)
        self._backend = backend = target.backend
        head = load_weights(self._folder, self._config).requires_grad_(False)
        self._tokens = head.vocabulary.tolist()
        self._places = {token: place for place, token in enumerate(self._tokens)}
        vectors = backend.token_vectors(self._tokens, output=True)
        self._head, self._centre = head.to(vectors.device), vectors.mean(0)
        matrix, offsets = head.columns(vectors, self._centre)
        self._gain, self._foreign_bias = float(head.log_gain.exp()), float(head.bias[-1])
        self._cell, self._output = head.cell(backend.linear), backend.linear(matrix * self._gain)
        self._offsets = offsets * self._gain + head.bias[:-1]

    def guessers(self, requests: Sequence[Request], allowance: Allowance) -> list[list[tuple[str, Guesser]]]:
        floor = 0.0
        if allowance.cost is not None:
            share = self._call_time / allowance.cost(0) * allowance.requests
            floor = max(allowance.min_prob / _CHILD, min(share / _GAIN, 1.0))
        guessers = [self.guesser(request) if floor <= 1 else None for request in requests]
        return [[(self.name, Costly(guesser, floor))] if guesser else [] for guesser in guessers]

    def observe(self, verified: Sequence[Verified]) -> None:
        super().observe(verified)
        for entry in verified:
            committed = len(entry.request.tokens) - entry.length
            if 0 < committed <= len(entry.path) + 1:
                row = 0 if committed == 1 else 1 + entry.path[committed - 2]
                self._roots[entry.request] = len(entry.request.tokens), entry.hidden[row : row + 1]

    def release(self, request: Request) -> None:
        super().release(request)
        self._roots.pop(request, None)
        self._matches.pop(request, None)

    def guesser(self, request: Request) -> Guesser | None:
        """None if it hasn't seen the state that the request's last token came from."""
        length, hidden = self._roots.get(request, (0, None))
        if hidden is None or length != len(request.tokens):
            return None
        matches = self._matches.get(request) or self._matches.setdefault(request, Matches(request.prompt_size))
        matches.index(request.tokens, length)
        return partial(self._guess, request, {})

    def _guess(self, request: Request, known: _Known, path: TreePath) -> Chances:
        started, sampler = perf_counter(), request.sampler
        outputs, copy = self._advance(request, known, path)
        scores = self._scores(outputs, copy)
        if not sampler.greedy:
            scores *= TEMPERATURE / max(sampler.sampling.temperature, TEMPERATURE)
        chances = {
            self._tokens[place] if place < len(self._tokens) else copy: chance
            for place, chance in top_tokens(scores.softmax(1)[:, :OTHER], _WIDTH)[0]
            if chance > 0
        }
        if not sampler.greedy:
            chances = given_noise(chances, sampler, len(request.tokens) + len(path), self._backend.vocab_size)
        seconds = perf_counter() - started
        usual = self._call_time or seconds
        self._call_time = usual + (min(seconds, 2 * usual) - usual) / 16
        return chances

    def _advance(self, request: Request, known: _Known, path: TreePath) -> tuple[Tensor, int]:
        if path not in known:
            if path:
                state = self._advance(request, known, path[:-1])[0][:, :COPY]
            else:
                state = self._head.standard_states(self._roots[request][1].to(self._centre.device))
            tail = (*request.tokens[-LONGEST:], *path)
            copy, kind = self._matches[request].after(tail)
            vectors = self._head.standard_tokens(self._backend.token_vectors([tail[-1], copy]))
            known[path] = self._cell(state, vectors[:1], vectors[1:], kind), copy
        return known[path]

    def _scores(self, outputs: Tensor, copy: int) -> Tensor:
        """[1, vocabulary + 2], on the CPU: its tokens, then the copied one if that is none of them, then all others."""
        state = outputs[:, :COPY]
        scores = torch.cat([self._output(state) + self._offsets, outputs[:, COPY:]], 1).cpu()
        row = scores.numpy()[0]
        if (place := self._places.get(copy)) is not None:
            row[place] += row[COPY]
            row[COPY] = -math.inf
        else:
            matrix, offset = self._head.columns(self._backend.token_vectors([copy], output=True), self._centre)
            row[COPY] += self._gain * float(matrix[0] @ state[0] + offset) + self._foreign_bias
        return scores
