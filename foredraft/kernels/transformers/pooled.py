"""Runs many sequences in one pass, on a KV cache from which rejected nodes can be dropped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache

from foredraft.engine.backend import Feed
from foredraft.engine.capabilities import AFTER_LAST_LAYER
from foredraft.engine.errors import UnsupportedModelError
from foredraft.kernels.transformers.architectures import UNLIMITED, Architecture
from foredraft.kernels.transformers.batch import BatchRow, PaddedBatch, group_rows
from foredraft.kernels.transformers.compat import CACHE
from foredraft.kernels.transformers.hooks import forced_positions, recorded_input
from foredraft.kernels.transformers.modules import decoder_layers
from foredraft.kernels.transformers.pool import NO_SLOTS, SlotIndex, SlotPool
from foredraft.kernels.transformers.routes import HOOKED_POSITIONS
from foredraft.kernels.transformers.runner import FeedOutput, ModelCache, ModelRunner
from foredraft.kernels.transformers.source import EncodedSource, SourceBatch


class PooledCache(ModelCache):
    slots = NO_SLOTS
    long_rope = False
    """Whether its keys were rotated with longrope's long-context factors."""


class PooledRunner(ModelRunner):
    def __init__(self, model: Any, architecture: Architecture, *, trees: bool) -> None:
        super().__init__(model, architecture)
        # Models that measure distance in columns have masks or biases only as wide as their context, padding included.
        self._max_columns = UNLIMITED if trees else architecture.context_limit
        self.pool, self.dtype = SlotPool(), model.dtype
        self._hooks_positions = model.config.is_encoder_decoder and model.config.model_type in HOOKED_POSITIONS
        self._sources: SourceBatch | None = None

    def open(self, source: EncodedSource | None) -> PooledCache:
        return PooledCache(source)

    def forward(self, feeds: Sequence[Feed], hidden: bool, layers: Sequence[int]) -> list[FeedOutput]:
        caches: list[Any] = [feed.cache for feed in feeds]
        rows: list[BatchRow] = []
        states: dict[int, FeedOutput] = {}
        try:
            for feed, cache in zip(feeds, caches, strict=True):
                rows.append(self._row(feed, cache))
            for group in self._groups(rows, caches):
                with self._record_layer_inputs(layers) as inputs:
                    sources = [caches[index].source for index in group]
                    results = self._run([rows[index] for index in group], sources, hidden)
                states.update(zip(group, results, strict=True))
                if not all(each and each[-1].ndim == 3 for each in inputs):  # Gemma 3n's take several streams
                    raise UnsupportedModelError("this model's layers don't take one state a token; use another drafter")
                if layers:
                    joined = torch.cat([each[-1].to(self.device, torch.float32) for each in inputs], -1)
                    for index, padded in zip(group, joined, strict=True):
                        end, fed = len(rows[index].tokens), len(feeds[index].tokens) + len(feeds[index].nodes)
                        states[index] = states[index]._replace(states=padded[end - fed : end])
        except BaseException:
            for row in rows:
                self.pool.release(row.slots)
            self._sources = None
            raise
        for feed, cache, row in zip(feeds, caches, rows, strict=True):
            self.pool.release(cache.slots[len(row.past) :])
            cache.slots, cache.long_rope = np.concatenate([row.past, row.slots]), self._uses_long_rope(row.committed)
            cache.extend(feed)
        return [states[index] for index in range(len(feeds))]

    @contextmanager
    def _record_layer_inputs(self, layers: Sequence[int]) -> Iterator[list[list[Tensor]]]:
        """Yields a list for each of `layers`, which collects that layer's inputs."""
        with ExitStack() as stack:
            yield [stack.enter_context(recorded_input(self._module_at(layer))) for layer in layers]

    def _module_at(self, layer: int) -> nn.Module:
        return self.model.get_decoder().norm if layer == AFTER_LAST_LAYER else self.layers[layer]

    @cached_property
    def layers(self) -> Sequence[nn.Module]:
        return decoder_layers(self.model)

    def _row(self, feed: Feed, cache: PooledCache) -> BatchRow:
        past, tokens = cache.slots, [*feed.tokens, *feed.nodes]
        if cache.long_rope != self._uses_long_rope(cache.length + len(feed.tokens)):
            past, tokens = NO_SLOTS, cache.tokens + tokens  # the rotation has changed, so compute all keys again
        return BatchRow(
            past, tokens, self.pool.allocate(len(tokens)), [*cache.parents, *feed.parents], feed.outputs, cache.offset
        )

    def _uses_long_rope(self, length: int) -> bool:
        return length > (self.architecture.rope_switch or UNLIMITED)

    def _groups(self, rows: Sequence[BatchRow], caches: Sequence[PooledCache]) -> list[list[int]]:
        if len(rows) == 1:
            return [[0]]
        # A model picks its RoPE factors, and whether to compute cross-attention states, once for a whole batch.
        # So rows that differ in either must run apart.
        kinds: dict[tuple[bool, bool], list[int]] = {}
        for index, (row, cache) in enumerate(zip(rows, caches, strict=True)):
            kind = self._uses_long_rope(row.committed), bool(cache.source and cache.source.cross)
            kinds.setdefault(kind, []).append(index)
        return [
            [places[member] for member in group]
            for places in kinds.values()
            for group in group_rows([rows[index] for index in places], self._max_columns)
        ]

    def _run(self, rows: Sequence[BatchRow], sources: list[Any], hidden: bool) -> list[FeedOutput]:
        batch, windows = PaddedBatch(rows, self.device), self.architecture.windows
        inputs = {
            f"{self.prefix}input_ids": batch.tokens,
            f"{self.prefix}attention_mask": batch.mask(windows, self.dtype),
            CACHE: batch.cache(self.pool, windows),
            "use_cache": True,
        }
        if f"{self.prefix}position_ids" in self.arguments:
            inputs[f"{self.prefix}position_ids"] = batch.positions
        if "logits_to_keep" in self.arguments:
            columns = batch.output_columns()
            at_the_end = columns[0] == batch.width - len(columns)
            inputs["logits_to_keep"] = len(columns) if at_the_end else torch.tensor(columns)
        if self.prefix:
            if self._sources is None or self._sources.sources != sources:
                self._sources = SourceBatch(sources)
            inputs["encoder_outputs"], inputs["attention_mask"] = self._sources.outputs, self._sources.mask
            inputs[CACHE] = EncoderDecoderCache(inputs[CACHE], self._sources.cross)
        with forced_positions(self.model, batch.positions) if self._hooks_positions else nullcontext():
            output, states = self.call(inputs, hidden)
        if self._sources and not sources[0].cross:
            self._sources.store_cross_attention()
        hiddens = [None] * len(rows) if states is None else batch.outputs(states)
        return [FeedOutput(*pair) for pair in zip(batch.outputs(output.logits), hiddens, strict=True)]

    def select(self, cache: PooledCache, length: int, path: Sequence[int]) -> None:
        kept = cache.slots[[length + node for node in path]]
        self.pool.share(kept)
        self.pool.release(cache.slots[length:])
        cache.slots = np.concatenate([cache.slots[:length], kept])

    def fork(self, cache: PooledCache, length: int) -> PooledCache:
        fork = PooledCache(cache.source)
        fork.length, fork.tokens, fork.slots = length, cache.tokens[:length], cache.slots[:length]
        fork.offset, fork.long_rope = cache.offset, cache.long_rope
        self.pool.share(fork.slots)
        return fork

    def close(self, cache: PooledCache) -> None:
        self.select(cache, 0, ())
        self.pool.trim()
        self._sources = None

    def cache_bytes(self, cache: PooledCache) -> tuple[int, int]:
        cross = sum(keys.nbytes + values.nbytes for keys, values in cache.source.cross) if cache.source else 0
        return cache.length * self.pool.slot_bytes + cross, len(cache.slots) * self.pool.slot_bytes + cross

    def write(self, cache: PooledCache, keys: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        cache.length = keys[0].shape[1]
        cache.slots, cache.tokens = self.pool.allocate(cache.length), [0] * cache.length
        cache.long_rope, index = self._uses_long_rope(cache.length), SlotIndex(cache.slots)
        for layer, pair in enumerate(zip(keys, values, strict=True)):
            for half, states in enumerate(pair):
                index.write(self.pool.store(layer, half, states.transpose(0, 1)), states.transpose(0, 1))
