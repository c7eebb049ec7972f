"""What some backends can do beyond verifying drafts. A backend has a capability if it has the methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

from foredraft.engine.arrays import Array
from foredraft.engine.backend import Backend, Cache, Feed
from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.engine.output import Output

Capability = TypeVar("Capability")

Linear = Callable[[Array], Array]
"""From float32 [rows, inputs] to float32 [rows, outputs]."""

AFTER_LAST_LAYER = 1 << 30
"""Among the `layers` of a `forward` call, what enters the final norm. Only a backend that `HasMtpLayer` takes it."""


@runtime_checkable
class HasLowBitCopy(Protocol):
    dtype: str
    """It is int4 if most of the model's own matrices have four-bit levels or narrower, and int8 for wider ones."""
    weight_bits: float
    """The mean size of its layers' weights, with their scales. Floats count as 16."""

    @property
    def weight_bytes(self) -> int:
        """The bytes of weights that a pass reads."""

    def low_bit_copy(
        self, dtype: str, *, vocab_size: int | None = None, skip: Sequence[int] = (), sample: Sequence[int] = ()
    ) -> Backend:
        """An int8 or int4 copy of the model that works on this backend's own caches.

        It scores only the first `vocab_size` tokens, and leaves out the layers in `skip`. `sample` is the ids of
        ordinary text: the rounding is fitted to the activations that it causes.
        """

    def low_bit_steps(
        self, dtype: str, *, vocab_size: int | None = None, skip: Sequence[int] = (), sample: Sequence[int] = ()
    ) -> Iterator[Backend | None]:
        """The same work in short pieces, one for each `next`, of which the last gives the copy. It refuses at once."""


@runtime_checkable
class HasHiddenStates(Protocol):
    """Its `forward` takes `hidden=True`."""

    def token_vectors(self, tokens: Sequence[int], *, output: bool = False) -> Array:
        """The rows [tokens, hidden] of the embedding, or of the output layer, in float32 on the backend's device."""


@runtime_checkable
class HasLayerStates(Protocol):
    """Its `forward` takes `layers=`."""

    def state_shape(self) -> tuple[int, int]:
        """How many layers the model has, and the size of a layer's input."""


@runtime_checkable
class HasReadableCache(Protocol):
    spec: Any
    """The model's `ModelSpec`."""

    def read_layer(self, cache: Cache, layer: int, start: int) -> Array:
        """The keys and values that an attention layer attends to, for the committed tokens from `start` on.

        They are a copy, in float32 [tokens, 2, kv_heads, head_dim]. Those that a window has left behind may be zeros.
        """


@runtime_checkable
class HasLinear(Protocol):
    def linear(self, weight: Array, *, gated: bool = False, dtype: str = "int8") -> Linear:
        """A drafter's matrix [outputs, inputs] on this backend's own kernels, rounded to `dtype` unless that is auto.

        A gated one has its gate rows, then its up rows, and gives silu(gate) * up.
        """


class TakesVectors(Protocol):
    """The layers of a draft network, with caches of their own."""

    def open(self) -> Cache: ...

    def forward_vectors(self, feeds: Sequence[Feed], vectors: Any) -> Output:
        """A pass with `hidden=True` that starts from `vectors` [rows, hidden], in place of the tokens' embeddings."""

    def keep(self, cache: Any, path: Sequence[int]) -> None: ...

    def close(self, cache: Cache) -> None: ...


class MtpInputs(Protocol):
    """What a drafter needs to make the inputs of an MTP layer. The arrays are NumPy's, in float32."""

    context_limit: int
    norm_eps: float

    def norm_weight(self, name: str) -> Array:
        """What an RMS norm multiplies by: `token_norm`, `state_norm`, or `target_norm`, the model's final one."""

    def fusion(self) -> Array:
        """The matrix [hidden, 2 * hidden] that joins a token's embedding and a hidden state."""


class MtpLayers(TakesVectors, Protocol):
    def linear(self, weight: Array, *, dtype: str) -> Linear:
        """A matrix [outputs, inputs] on the same kernels."""


@runtime_checkable
class HasMtpLayer(HasHiddenStates, Protocol):
    def mtp_weights(self, vocab_size: int, checkpoint: Any = None) -> MtpInputs:
        """The layer in the model's files, or in a `Checkpoint`, to score this many tokens. Refuses if there is none."""

    def draft_layers(self, weights: Any, dtype: str) -> MtpLayers:
        """Load what `mtp_weights` gave, as a small model on this backend's kernels."""


@runtime_checkable
class HasGraphs(Protocol):
    def captured(self, function: Callable[..., Array], *examples: Array) -> Callable[..., Array]:
        """A drafter's function of tensors [rows, ...], replayed as a graph if the backend uses those.

        It must treat each row alone, take zeros, and never read a value back to the host. The `examples` give each
        argument's dtype and the shape of its rows.
        """


@runtime_checkable
class HasCacheSizes(Protocol):
    def most_cache_bytes(self, tokens: int) -> int:
        """The most bytes that a cache fills on its way to this many tokens, with its checkpoints."""


_REFUSALS: dict[Any, str] = {
    HasLowBitCopy: "has no int8 or int4 kernels; use the native one",
    HasHiddenStates: "has no hidden states to lend to a draft head; use another backend or drafter",
    HasMtpLayer: "can't run an MTP layer; use the native or the transformers one",
    HasReadableCache: "can't lend its KV cache to an assistant; use the native or the static one",
    HasLayerStates: "can't show what enters the model's layers; use another backend or drafter",
}


def capability(backend: Backend, wanted: Callable[[], Capability]) -> Capability:
    """`backend` as the protocol `wanted`, for a drafter that can't do without it. Refuses a backend that lacks it."""
    protocol: Any = wanted  # mypy takes a protocol class for a callable, but not for a `type`
    if not isinstance(backend, protocol):
        raise UnsupportedModelError(f"the {backend.name} backend {_REFUSALS[protocol]}")
    able: Any = backend
    return able


def check_layers(backend: Backend, layers: Sequence[int]) -> None:
    """Refuse the `layers` of a `forward` call unless the model has them."""
    for layer in layers:
        if not 0 <= layer < (count := capability(backend, HasLayerStates).state_shape()[0]):
            raise InputError(f"the model has layers 0 to {count - 1}, and no layer {layer}")
