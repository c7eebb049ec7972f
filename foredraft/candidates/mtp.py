"""Drafts with the layer for multi-token prediction that comes with the model (DeepSeek-V3, arXiv 2412.19437).

    x = fusion(token_norm(embedding[token]), state_norm(feature))          # the two side by side
    next_feature = final_norm(layer(x))
    logits = head @ next_feature

The feature of a committed token is the hidden state from which the target chose it, after the target's final norm.
That of a guess is the `next_feature` from which it was guessed.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Literal

import numpy as np

from foredraft.candidates.feature_network import Context, FeatureNetwork
from foredraft.candidates.neural import FeatureDrafter, PendingTree
from foredraft.engine.arrays import memory_errors, to_numpy
from foredraft.engine.backend import Feed
from foredraft.engine.capabilities import AFTER_LAST_LAYER, HasMtpLayer, MtpInputs, capability
from foredraft.engine.drafter import CachedTokens
from foredraft.engine.errors import ForedraftError, InputError, require_count
from foredraft.engine.guesser import Cost
from foredraft.engine.request import Request
from foredraft.engine.target import Target

_BACKLOG = 32  # unread features; reading many at once is cheap
_CHUNK = 240  # the most rows of one request in a pass


class MtpDrafter(FeatureDrafter):
    """It attends to the tokens whose states it was shown: not to those that a request's cache came with.

    It guesses among the first `vocab` token ids, since the whole output layer would cost more than its own layer.
    """

    name = "mtp"
    cost = Cost("pass", max_tokens=8, min_confidence=0.1)
    logit_error = 1.0  # it is trained on the same text as the target
    wants_layers = (AFTER_LAST_LAYER,)
    backend: FeatureNetwork

    def __init__(self, vocab: int = 32768, dtype: str = "int4") -> None:
        super().__init__()
        require_count("vocab", vocab, 1)
        if dtype not in ("auto", "int8", "int4"):
            raise InputError(f"the dtype of mtp must be auto, int8 or int4, not {dtype!r}")
        self.vocab, self.dtype = vocab, dtype

    def bind(self, target: Target) -> None:
        self._target = capability(target.backend, HasMtpLayer)
        self._weights = weights = self.find_weights()
        self.vocab_size = self.input_size = target.backend.vocab_size
        self._final_norm = _Norm(weights, "target_norm")
        self._token_norm, self._state_norm = _Norm(weights, "token_norm"), _Norm(weights, "state_norm")
        self._contexts: dict[Request, Context] = {}
        self._state: Literal["waiting", "loaded", "failed"] = "waiting"
        self._early: list[CachedTokens] = []  # what it is shown while it waits

    def find_weights(self) -> MtpInputs:
        return self._target.mtp_weights(self.vocab)

    def continue_setup(self, seconds: float) -> None:
        """Loads the layer, in one piece."""
        if self._state != "waiting":
            return
        failures: tuple[type[BaseException], ...] = (OSError, ForedraftError, *memory_errors())
        try:
            layers = self._target.draft_layers(self._weights, self.dtype)
            self._fusion = layers.linear(self._weights.fusion(), dtype="auto" if self.dtype == "auto" else "int8")
            self.backend = FeatureNetwork(layers, self._fuse)
            self._state = "loaded"
        except failures as error:
            logging.getLogger("foredraft").warning("drafting goes on without the model's MTP layer: %s", error)
            self._state = "failed"
        early, self._early = self._early, []
        self.observe_cached(early)

    def observe_cached(self, added: Sequence[CachedTokens]) -> None:
        if self._state == "waiting":
            self._early += added
        if self._state != "loaded":
            return
        for each in added:
            request, context = each.request, self._contexts.get(each.request)
            if context is None or context.end != each.start:
                self.release(request)
                context = self._contexts[request] = Context(self.backend.layers.open(), each.start)
            context.unread.extend(self._final_norm(to_numpy(each.states)))
            context.end += each.count
            # A prompt is read along with the target's prefill. The last feature waits: it is the next tree's root.
            while len(context.unread) > (1 if each.start < request.prompt_size else _BACKLOG):
                self.backend.forward([Feed(context, _next_tokens(request, context, leave=1)[:_CHUNK], outputs=0)])

    def release(self, request: Request) -> None:
        self._early = [each for each in self._early if each.request is not request]
        if (context := self._contexts.pop(request, None)) is not None:
            self.backend.layers.close(context.cache)

    def open_tree(self, request: Request) -> PendingTree | None:
        context = self._contexts.get(request)
        if context is None or not context.unread or context.end != len(request.tokens) - 1:
            return None  # it hasn't seen the state that the root came from
        return PendingTree(context, _next_tokens(request, context), self._weights.context_limit - context.end)

    def _fuse(self, tokens: Sequence[int], features: np.ndarray) -> np.ndarray:
        embedded = self._token_norm(to_numpy(self._target.token_vectors(tokens)))
        return to_numpy(self._fusion(np.concatenate([embedded, self._state_norm(features)], axis=1)))


class _Norm:
    """A norm of the same kind as the model's final one."""

    def __init__(self, weights: MtpInputs, name: str) -> None:
        self._eps, self._weight = weights.norm_eps, weights.norm_weight(name)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + self._eps) * self._weight


def _next_tokens(request: Request, context: Context, leave: int = 0) -> list[int]:
    """The token that follows each unread feature, but for the last `leave` of them."""
    return request.tokens[context.end - len(context.unread) + 1 : context.end + 1 - leave]
