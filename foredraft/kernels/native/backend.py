"""The Backend over the C++ library: a whole pass is one call. Only what takes or gives tensors imports torch."""

from __future__ import annotations

import math
import os
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from foredraft.engine.arrays import Array, to_numpy, to_torch
from foredraft.engine.backend import Cache, Feed
from foredraft.engine.capabilities import AFTER_LAST_LAYER, MtpInputs, check_layers
from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.engine.output import Output
from foredraft.kernels.native import abi, copy_cache
from foredraft.kernels.native.abi import floats, words
from foredraft.kernels.native.blocks import build
from foredraft.kernels.native.builder import LOW_BIT, LOW_BIT_SIZES, Builder
from foredraft.kernels.native.cell import NativeCell
from foredraft.kernels.native.library import available_isas, chosen_isa, library
from foredraft.kernels.native.linear import NativeLinear
from foredraft.kernels.native.recurrent import LayerState, RecurrentContents
from foredraft.kernels.native.threads import default_threads, share_threads_with_torch
from foredraft.kernels.spec_backend import SpecBackend, SpecCache
from foredraft.loading.weights import WeightSource
from foredraft.models.head_cell import CellStep, CellWeights
from foredraft.models.spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

    from foredraft.loading.checkpoint import Checkpoint
    from foredraft.loading.in_memory import ModelWeights

_LONGEST_CONTEXT = 1 << 30  # that the library can count


class NativeCache(SpecCache):
    def __init__(self, pool: object, key: int, length: int = 0) -> None:
        super().__init__()
        self.pool, self.key, self.length = pool, key, length


class _CopyRecipe(NamedTuple):
    dtype: str
    vocab: int
    skip: array[int]
    sample: array[int]


class _CopyJob:
    """The library's work on one low-bit copy (`src/low_bit.h`)."""

    def __init__(self, model: int, recipe: _CopyRecipe, *, blank: bool = False) -> None:
        lists = recipe.skip.buffer_info(), recipe.sample.buffer_info()
        self._key = library().fd_start_copy(model, abi.CopyOptions(LOW_BIT[recipe.dtype], recipe.vocab, *lists, blank))
        # Not at exit, when a daemon thread may be between two steps.
        weakref.finalize(self, library().fd_free, self._key).atexit = False

    def advance(self) -> int:
        """Do one slice. Returns the new model once it is whole, and 0 until then."""
        return library().fd_continue_copy(self._key)


class NativeBackend(SpecBackend):
    """Row-invariant: a token's logits have the same bits however it is batched, drafted or threaded."""

    name = "native"
    prefill_chunk = 240  # whole tiles on every instruction set

    def __init__(self, spec: ModelSpec, model: int, isa: str, threads: int) -> None:
        """Takes over the library's `model`. Use `from_weights` or `from_model`."""
        super().__init__(spec)
        self.isa, self.threads = isa, threads
        self.dtype = "auto"  # or "bfloat16", "int8" or "int4", if most of its matrices are
        self.weight_bits = 16.0
        self._format = b""  # that most of its matrices are kept in
        self._library, self._model = library(), model
        self._free = weakref.finalize(self, self._library.fd_free, model)
        self._pool = object()  # stands for the library's pool of caches, which low-bit copies share
        self._fingerprint: object = None
        self._mtp: Callable[[int], MtpInputs] | None = None
        windows = [attention.window for attention in spec.attentions.values()]
        self.saves_checkpoints = len(windows) < len(spec.layers) or any(0 < w < spec.context_limit for w in windows)

    @classmethod
    def from_weights(
        cls, source: WeightSource, *, dtype: str = "auto", threads: int | None = None, progress: bool = False
    ) -> NativeBackend:
        """Pack a copy of the weights, rounding those that are wider than a `dtype` of int8 or int4."""
        spec, isa, threads = source.spec, chosen_isa(), default_threads() if threads is None else threads
        share_threads_with_torch()
        options = abi.ModelOptions(
            isa=available_isas().index(isa),
            threads=threads,
            vocab=spec.vocab_size,
            hidden=spec.hidden,
            layers=len(spec.layers),
            context=min(spec.context_limit, _LONGEST_CONTEXT),
        )
        backend = cls(spec, library().fd_create(options), isa, threads)
        builder = Builder(backend._model, source, dtype)
        backend.dtype = build(builder, spec, progress=progress)
        backend._format, backend.weight_bits = builder.usual_format(), builder.weight_bits()
        backend._mtp = source.mtp
        return backend

    @classmethod
    def from_model(cls, model: Any, *, threads: int | None = None, watch: Any = None) -> NativeBackend:
        """Pack a copy of a transformers model's weights. The backend keeps no reference to the model.

        `watch` is the model that `is_current` will be given, if `model` was derived from it.
        """
        source = cls.check_model(model)
        backend = cls.from_weights(source, threads=threads)
        backend._fingerprint = backend._fingerprint_of(source if watch is None else cls.check_model(watch))
        return backend

    @staticmethod
    def check_model(model: Any) -> ModelWeights:
        """A transformers model's weights. It raises what `from_model` would, without packing anything."""
        from foredraft.loading.in_memory import ModelWeights

        source = ModelWeights(model)
        if elsewhere := [weight.device for weight in model.parameters() if not weight.is_cpu]:
            raise UnsupportedModelError(f"it has weights on {elsewhere[0]}")
        library()
        return source

    def is_current(self, model: Any) -> bool:
        """Whether `model` still has the weights and settings that were packed. It reads each weight once.

        Raises if the model is now unsupported.
        """
        return self._fingerprint == self._fingerprint_of(self.check_model(model))

    def _fingerprint_of(self, source: ModelWeights) -> object:
        weights = [(weight.data, weight.format) for weight in source.stored()]
        digest = self._library.fd_checksum(abi.part_list(weights), len(weights), self.threads)
        return digest, [name for _, name in weights], source.spec

    def open(self, source: Any = None) -> Cache:
        if source is not None:
            raise InputError("the native backend takes token ids only, and no source")
        return NativeCache(self._pool, self._library.fd_open(self._model))

    def mtp_weights(self, vocab_size: int, checkpoint: Checkpoint | None = None) -> MtpInputs:
        if (open_layer := checkpoint.weights().mtp if checkpoint else self._mtp) is None:
            holder = checkpoint.name if checkpoint else "the model"
            raise UnsupportedModelError(f"{holder} holds no MTP layer that Foredraft reads; use another drafter")
        return open_layer(vocab_size)

    def draft_layers(self, weights: WeightSource, dtype: str) -> NativeBackend:
        return NativeBackend.from_weights(weights, dtype=dtype, threads=self.threads)

    def forward_vectors(self, feeds: Sequence[Feed], vectors: np.ndarray) -> Output:
        return self._forward(feeds, True, (), np.ascontiguousarray(vectors, np.float32))

    def _forward(
        self, feeds: Sequence[Feed], hidden: bool, layers: Sequence[int], inputs: np.ndarray | None = None
    ) -> Output:
        plan: list[int] = []
        rows = outputs = 0
        for feed in feeds:
            cache, size = self._own(feed.cache), len(feed.tokens) + len(feed.nodes)
            if len(feed.parents) != len(feed.nodes) or not 0 <= feed.outputs <= size:
                raise InputError("a feed needs a parent for each node, and no more outputs than rows")
            plan += (cache.key, cache.long_rope, len(feed.tokens), len(feed.nodes), feed.outputs)
            plan += (*feed.tokens, *feed.nodes, *feed.parents)
            rows, outputs = rows + size, outputs + feed.outputs
        check_layers(self, [layer for layer in layers if layer != AFTER_LAST_LAYER])
        listed, taps = words(plan), words(layers)
        logits = np.empty((outputs, self.vocab_size), np.float32)
        last = np.empty((outputs, self.spec.hidden), np.float32) if hidden else None
        states = np.empty((rows, len(taps) * self.spec.hidden), np.float32) if taps else None
        request = abi.PassRequest(
            listed.buffer_info(), floats(logits), floats(last), taps.buffer_info(), floats(states), floats(inputs)
        )
        share_threads_with_torch()
        try:
            self._library.fd_forward(self._model, request)
        except KeyboardInterrupt:  # Python raises it only after the call, so the caches have the new rows
            for feed in feeds:
                self.crop(feed.cache, self.fork_length(feed.cache, feed.cache.length))
            raise
        for feed in feeds:
            feed.cache.length += len(feed.tokens)
        return Output(logits, last, states)

    def _keep(self, cache: Cache, path: Sequence[int]) -> None:
        listed = words(path)
        self._library.fd_keep(self._model, self._own(cache).key, *listed.buffer_info())
        cache.length += len(path)

    def _crop(self, cache: Cache, length: int) -> None:
        self._library.fd_crop(self._model, self._own(cache).key, *words([length]))
        cache.length = length

    def _fork(self, cache: Cache, length: int) -> SpecCache:
        length = self.fork_length(cache, length)
        return NativeCache(self._pool, self._library.fd_fork(self._model, self._own(cache).key, length), length)

    def fork_length(self, cache: Cache, length: int) -> int:
        return self._library.fd_fork_length(self._model, self._own(cache).key, *words([length]))

    def checkpoint(self, cache: Cache) -> None:
        self._library.fd_checkpoint(self._model, self._own(cache).key)

    def close(self, cache: Cache) -> None:
        if self._free.alive:  # at exit, or in a reference cycle, the model can be freed before its caches are closed
            self._library.fd_close(self._model, self._own(cache).key)

    def cache_bytes(self, cache: Cache) -> tuple[int, int]:
        sizes = self._sizes_of(cache)
        return sizes.filled_bytes, sizes.reserved_bytes

    def most_cache_bytes(self, tokens: int) -> int:
        return self._library.fd_most_cache_bytes(self._model, tokens)

    def _sizes_of(self, cache: Cache) -> Any:
        sizes = abi.CacheSizes()
        if self._free.alive:  # as in `close`
            self._library.fd_cache_sizes(self._model, self._own(cache).key, sizes)
        return sizes

    def read_cache(self, cache: Cache) -> tuple[list[Tensor], list[Tensor]]:
        """Keys and values [kv_heads, length, head_dim] for each layer that has its own, as transformers stores them.

        Zeros stand for those that a sliding window has left behind.
        """
        keys, values, _ = self._read(cache)
        return keys, values

    def read_layer(self, cache: Cache, layer: int, start: int) -> np.ndarray:
        attention = self.spec.attentions[layer]
        rows = np.zeros((max(cache.length - start, 0), 2, attention.kv_heads, attention.head_dim), np.float32)
        self._library.fd_read_layer(
            self._model, self._own(cache).key, self.spec.cache_layer(layer), start, *floats(rows)
        )
        return rows

    def read_states(self, cache: Cache) -> dict[int, LayerState]:
        """The states of the recurrent layers, by layer."""
        return self._read(cache)[2].read()

    def _read(self, cache: Cache) -> tuple[list[Tensor], list[Tensor], RecurrentContents]:
        shapes, settled = self._cache_shapes(cache.length), self._sizes_of(cache).settled
        sizes = [math.prod(shape) for shape in shapes]
        keys, values = np.zeros((2, sum(sizes)), np.float32)
        recurrent = RecurrentContents(self.spec, unsettled=cache.length - settled)
        self._transfer(cache, cache.length, [keys, values, recurrent.state, recurrent.records], write=False)

        def by_layer(numbers: np.ndarray) -> list[Tensor]:
            return [part.view(shape) for part, shape in zip(to_torch(numbers).split(sizes), shapes, strict=True)]

        return by_layer(keys), by_layer(values), recurrent

    def write_cache(
        self,
        cache: Cache,
        keys: Sequence[Tensor],
        values: Sequence[Tensor],
        states: dict[int, LayerState] | None = None,
    ) -> None:
        """Fill an empty cache with what `read_cache` and `read_states` would give."""
        length = keys[0].shape[1] if len(keys) and keys[0].ndim == 3 else 0
        given = [[tuple(layer.shape) for layer in half] for half in (keys, values)]
        if not length or given != 2 * [self._cache_shapes(length)]:
            raise InputError(f"keys {given[0]} and values {given[1]} don't fit this model")
        recurrent = RecurrentContents(self.spec)
        recurrent.write(states or {})
        both = [np.concatenate([to_numpy(layer.float()).ravel() for layer in half]) for half in (keys, values)]
        self._transfer(cache, length, [*both, recurrent.state, recurrent.records], write=True)
        cache.length = length

    def _transfer(self, cache: Cache, length: int, arrays: list[np.ndarray], *, write: bool) -> None:
        contents = abi.CacheContents(length, *map(floats, arrays))
        self._library.fd_transfer(self._model, self._own(cache).key, contents, write)

    @property
    def pages_in_use(self) -> int:
        return self._library.fd_pages_in_use(self._model)

    @property
    def weight_bytes(self) -> int:
        """The bytes of weights that a pass reads."""
        return self._library.fd_weight_bytes(self._model)

    def low_bit_copy(
        self, dtype: str, *, vocab_size: int | None = None, skip: Sequence[int] = (), sample: Sequence[int] = ()
    ) -> NativeBackend:
        """`low_bit_steps`, all at once. Passes on other threads take turns with its steps."""
        return next(filter(None, self.low_bit_steps(dtype, vocab_size=vocab_size, skip=skip, sample=sample)))

    def low_bit_steps(
        self, dtype: str, *, vocab_size: int | None = None, skip: Sequence[int] = (), sample: Sequence[int] = ()
    ) -> Iterator[NativeBackend | None]:
        """Make a low-bit copy a step at a time. The last step yields the copy, and the others None.

        The arguments are checked at once, and no work is done before the first step. Dropping it cancels the work.
        The copy of a large model that came from files is kept on disk, and read from there the next time.
        """
        if dtype not in LOW_BIT:
            raise InputError(f"a low-bit copy is int8 or int4, not {dtype!r}")
        in_q4_0 = self.dtype == "int4" and self._format == LOW_BIT["int4"]
        if in_q4_0 or (dtype == "int8" and self.dtype in LOW_BIT):
            raise UnsupportedModelError(f"the model is {self.dtype} already")
        vocab = self.vocab_size if vocab_size is None else min(vocab_size, self.vocab_size)
        lenders = {attention.kv_from for attention in self.spec.attentions.values()}
        skip = [layer for layer in skip if layer not in lenders]  # later layers read the keys and values of those
        recipe = _CopyRecipe(dtype, vocab, words(skip), words(sample[: self.context_limit]))
        job = _CopyJob(self._model, recipe)
        # A model in memory may be in training, and then its weights never come again.
        stored = self._fingerprint is None and self.weight_bytes >= copy_cache.SMALLEST_MODEL
        return self._copy_steps(job, recipe, cached=stored and copy_cache.size_limit() > 0)

    def _copy_steps(self, job: _CopyJob, recipe: _CopyRecipe, *, cached: bool) -> Iterator[NativeBackend | None]:
        file = None
        if cached:
            file = copy_cache.CopyFile(self._model, (self.spec, self.isa, self.dtype, recipe), self.threads)
            if os.path.exists(file.path):
                copy = self._as_copy(_CopyJob(self._model, recipe, blank=True).advance(), recipe)
                if file.read_into(copy._model):
                    yield copy
                    return
                del copy
        while not (model := job.advance()):
            yield None
        copy = self._as_copy(model, recipe)
        if file:
            file.write(model)
        yield copy

    def _as_copy(self, model: int, recipe: _CopyRecipe) -> NativeBackend:
        copy = NativeBackend(self.spec, model, self.isa, self.threads)
        copy.dtype, copy.vocab_size, copy.rope_switch = recipe.dtype, recipe.vocab, 0
        copy._format, copy.weight_bits = LOW_BIT[recipe.dtype], LOW_BIT_SIZES[recipe.dtype]
        copy._pool = self._pool
        return copy

    def token_vectors(self, tokens: Sequence[int], *, output: bool = False) -> np.ndarray:
        listed, vectors = words(tokens), np.empty((len(tokens), self.spec.hidden), np.float32)
        self._library.fd_token_vectors(self._model, output, *listed.buffer_info(), *floats(vectors))
        return vectors

    def linear(self, weight: Array, *, gated: bool = False, dtype: str = "int8") -> NativeLinear:
        return NativeLinear(weight, gated, available_isas().index(self.isa), self.threads, dtype)

    def fused_cell(self, weights: CellWeights) -> CellStep:
        dtype = "int4" if self.dtype == "int4" else "int8"  # a call takes the time to read its weights
        return NativeCell(weights, partial(self.linear, dtype=dtype), self._model)

    def _cache_shapes(self, length: int) -> list[tuple[int, int, int]]:
        return [
            (each.kv_heads, length, each.head_dim) for each in self.spec.attentions.values() if each.kv_from is None
        ]

    def _own(self, cache: Cache) -> NativeCache:
        if not isinstance(cache, NativeCache) or cache.pool is not self._pool:
            raise InputError("the cache belongs to another backend")
        return cache
