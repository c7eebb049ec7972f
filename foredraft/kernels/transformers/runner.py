"""The base of the two ways to run a model: `PooledRunner`, and `StepwiseRunner` with its subclasses."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foredraft.engine.backend import Cache, Feed
from foredraft.kernels.transformers.architectures import Architecture
from foredraft.kernels.transformers.hooks import recorded_input
from foredraft.kernels.transformers.source import EncodedSource


class FeedOutput(NamedTuple):
    """One feed's rows of an `Output`."""

    logits: Tensor
    hidden: Tensor | None
    states: Tensor | None = None


class ModelCache(Cache):
    offset = 0
    """A token's position minus its index. In some models an image takes fewer positions than it has tokens."""

    def __init__(self, source: EncodedSource | None) -> None:
        self.source = source
        self.tokens: list[int] = []
        """The committed tokens, then the pending nodes."""
        self.parents: list[int] = []

    def extend(self, feed: Feed) -> None:
        self.tokens += [*feed.tokens, *feed.nodes]
        self.parents += feed.parents
        self.length += len(feed.tokens)

    def cut(self, length: int, path: Sequence[int]) -> None:
        """Keep the first `length` tokens, and commit the nodes on `path`."""
        self.tokens[length:] = [self.tokens[length + node] for node in path]
        self.length, self.parents = len(self.tokens), []


class ModelRunner(ABC):
    def __init__(self, model: Any, architecture: Architecture) -> None:
        self.model, self.architecture = model, architecture
        self.arguments = frozenset(inspect.signature(model.forward).parameters)
        # An offloaded model's weights are on "meta", and accelerate moves the inputs to where they run.
        self.device = torch.device("cpu") if model.device.type == "meta" else model.device
        self.prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self._text_config = model.config.get_text_config(decoder=True)

    def call(self, inputs: dict[str, Any], hidden: bool) -> tuple[Any, Tensor | None]:
        """The model's output and, if `hidden`, the input of its output layer."""
        # A config that was saved in training may ask for router logits, and the loss on them fails on our masks.
        if getattr(self._text_config, "output_router_logits", False):
            inputs = inputs | {"output_router_logits": False}
        with recorded_input(self.model.get_output_embeddings()) if hidden else nullcontext() as states:
            output = self.model(**inputs, return_dict=True)
        return output, states[-1] if states else None

    @abstractmethod
    def open(self, source: EncodedSource | None) -> Any: ...

    @abstractmethod
    def forward(self, feeds: Sequence[Feed], hidden: bool, layers: Sequence[int]) -> list[FeedOutput]:
        """Run the feeds. If it fails, every cache still holds the tokens that it held before."""

    @abstractmethod
    def select(self, cache: Any, length: int, path: Sequence[int]) -> None:
        """Keep the states of the first `length` tokens and of the nodes on `path`."""

    @abstractmethod
    def fork(self, cache: Any, length: int) -> Any: ...

    def fork_length(self, cache: Any, length: int) -> int:
        """How many tokens `fork` would keep."""
        return length

    @abstractmethod
    def close(self, cache: Any) -> None: ...

    @abstractmethod
    def cache_bytes(self, cache: Any) -> tuple[int, int]: ...
