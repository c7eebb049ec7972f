"""Any transformers model as a backend. By its route it verifies trees, chains or no drafts at all."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from foredraft.engine.backend import Backend, Cache, Feed
from foredraft.engine.capabilities import AFTER_LAST_LAYER, check_layers
from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.engine.output import Output
from foredraft.kernels.transformers.architectures import UNLIMITED, Architecture
from foredraft.kernels.transformers.compat import computes_in_16_bits
from foredraft.kernels.transformers.draft_layers import DraftLayers
from foredraft.kernels.transformers.modules import all_modules, runs_only_library_code, token_table
from foredraft.kernels.transformers.mtp import MtpModules, check_model_type
from foredraft.kernels.transformers.pooled import PooledRunner
from foredraft.kernels.transformers.routes import BATCHED_ROUTES, Prospect, Route, best_prospect
from foredraft.kernels.transformers.runner import ModelRunner
from foredraft.kernels.transformers.source import Source, encode
from foredraft.kernels.transformers.stepwise import (
    AlwaysRecordingRunner,
    RecordingRunner,
    ReplayingRunner,
    State,
    StepwiseRunner,
)
from foredraft.kernels.transformers.trial import Verdict, find_route

if TYPE_CHECKING:
    from foredraft.loading.checkpoint import FolderCheckpoint

__all__ = ["Source", "TransformersBackend"]

_RUNNERS: dict[Route, Any] = {
    "tree": partial(PooledRunner, trees=True),
    "chain": partial(PooledRunner, trees=False),
    "recorded": RecordingRunner,
    "replayed": ReplayingRunner,
    "none": StepwiseRunner,
}


class TransformersBackend(Backend):
    name = "transformers"
    checkpoint_files: FolderCheckpoint | None = None
    """Where the model was loaded from, if Foredraft loaded it. An MTP layer is read from there."""

    def __init__(self, model: Any, verdict: Verdict | None = None) -> None:
        """With no `verdict`, it finds the fastest route that is right for the model, which may take a few passes."""
        super().__init__()
        self.model, self._traits = model, _Traits.of(model)
        self.architecture, prospect = self._traits.architecture, self._traits.prospect
        # Inference mode saves about a tenth of torch's overhead. But code that keeps a tensor made in it, as a hook
        # or an unknown model may, could not use that tensor in training.
        self._inference_mode = prospect.proven and prospect.route in BATCHED_ROUTES and self._traits.library_code
        verdict = verdict or find_route(model, prospect, partial(TransformersBackend, model))
        self.route, self.route_reason = verdict.route, verdict.reason
        self.batches = self.route in BATCHED_ROUTES
        """Whether several sequences share a pass. If not, each runs apart, on the model's own cache."""
        self.drafting = "tree" if self.route == "tree" else "none" if self.route == "none" else "chain"
        self.vocab_size, self.context_limit = self.architecture.vocab_size, self.architecture.context_limit
        self.expert_share = self.architecture.expert_share
        self.undraftable, self.repeatable = self.architecture.placeholders, model.dtype.itemsize >= 4
        runner = _RUNNERS[self.route] if verdict.takes_blocks else AlwaysRecordingRunner
        self._runner: ModelRunner = runner(model, self.architecture)
        self.device = self._runner.device
        if self.route == "none" or not verdict.takes_blocks or self.architecture.expert_capacity < UNLIMITED:
            self.prefill_chunk = UNLIMITED  # a prompt in several passes would be slower, or give other results
        else:
            self.prefill_chunk = 1024 if self.device.type == "cpu" else 4096

    def is_current(self, model: Any) -> bool:
        """Whether all that chose the route is unchanged. The weights are shared, and may change."""
        return _Traits.of(model) == self._traits

    def token_vectors(self, tokens: Sequence[int], *, output: bool = False) -> Tensor:
        table = token_table(self.model, output)
        _check_tokens(tokens, len(table))
        return table[torch.tensor(tokens, dtype=torch.long, device=table.device)].to(self.device, torch.float32)

    def state_shape(self) -> tuple[int, int]:
        config = self.model.config
        if config.is_encoder_decoder or not isinstance(self._runner, PooledRunner):
            raise UnsupportedModelError(
                f"the layers of this {config.model_type} model can't be read: only those of a decoder-only model "
                "whose cache is plain keys and values; use another drafter"
            )
        return len(self._runner.layers), config.get_text_config(decoder=True).hidden_size

    def mtp_weights(self, vocab_size: int, checkpoint: FolderCheckpoint | None = None) -> MtpModules:
        self._check_mtp()
        if (checkpoint := checkpoint or self.checkpoint_files) is None:
            raise UnsupportedModelError("a model in memory holds no MTP layer; load it by name, or give use_mtp=True")
        return MtpModules(self.model, checkpoint, vocab_size, self.context_limit)

    def draft_layers(self, weights: MtpModules, dtype: str) -> DraftLayers:
        """There are no low-bit kernels here, so the layer takes the model's dtype."""
        return DraftLayers(weights.load())

    def _check_mtp(self) -> None:
        check_model_type(self.model)
        if not self.batches:
            raise UnsupportedModelError(f"an MTP layer can't draft for this model: {self.route_reason}")
        if self.architecture.rope_switch:
            raise UnsupportedModelError("an MTP layer can't follow LongRoPE on the transformers backend")

    @torch.no_grad()
    def open(self, source: Any = None) -> Cache:
        encodes = self.model.config.is_encoder_decoder
        return self._runner.open(encode(self.model, source, self.device) if encodes else None)

    @torch.no_grad()
    def forward(self, feeds: Sequence[Feed], *, hidden: bool = False, layers: Sequence[int] = ()) -> Output:
        for feed in feeds:
            self._check(feed, feed.cache)
        if AFTER_LAST_LAYER in layers:
            self._check_mtp()
        check_layers(self, [layer for layer in layers if layer != AFTER_LAST_LAYER])
        with torch.inference_mode() if self._uses_inference_mode() else nullcontext():
            logits, final, states = zip(*self._runner.forward(feeds, hidden, layers), strict=True)
        output = Output(_join(logits), _join(final) if hidden else None, _join(states) if layers else None)
        if output.logits.device.type not in ("cpu", "meta"):  # so that the budget times the pass, not its launch
            torch.accelerator.synchronize(output.logits.device)
        return output

    def _uses_inference_mode(self) -> bool:
        """Not under autocast, which doesn't keep the weights that it casts in that mode."""
        return self._inference_mode and not torch.is_autocast_enabled(self.device.type)

    def _check(self, feed: Feed, cache: Any) -> None:
        rows, pending = len(feed.tokens) + len(feed.nodes), len(cache.parents)
        if not rows or not 0 <= feed.outputs <= rows or len(feed.parents) != len(feed.nodes):
            raise InputError(f"a feed of {rows} rows has {len(feed.parents)} parents and asks for {feed.outputs} rows")
        if feed.tokens and pending:
            raise InputError("a cache with pending nodes can't take tokens; call keep first")
        for node, parent in enumerate(feed.parents, pending):
            if not -1 <= parent < node or (self.drafting != "tree" and parent != node - 1):
                raise InputError(f"node {node} can't have parent {parent} where drafting is {self.drafting!r}")
        _check_tokens((*feed.tokens, *feed.nodes), self.vocab_size)

    def keep(self, cache: Any, path: Sequence[int]) -> None:
        self._select(cache, cache.length, path)

    def crop(self, cache: Any, length: int) -> None:
        self._select(cache, min(length, cache.length), ())

    def _select(self, cache: Any, length: int, path: Sequence[int]) -> None:
        self._runner.select(cache, length, path)
        cache.cut(length, path)

    def fork(self, cache: Cache, length: int) -> Cache:
        return self._runner.fork(cache, min(length, cache.length))

    def fork_length(self, cache: Cache, length: int) -> int:
        return self._runner.fork_length(cache, min(length, cache.length))

    def close(self, cache: Any) -> None:
        self._runner.close(cache)
        cache.length, cache.tokens, cache.parents, cache.source = 0, [], [], None

    def cache_bytes(self, cache: Cache) -> tuple[int, int]:
        return self._runner.cache_bytes(cache)

    def headroom(self, length: int) -> int:
        # A node past longrope's threshold would change the rotation of every token in the pass.
        # Dynamic RoPE needs no such care, since its threshold is the context limit itself.
        switch = self.architecture.rope_switch
        depth = min(super().headroom(length), self.architecture.expert_capacity - 1)
        return min(depth, switch - length) if switch and length <= switch else depth

    def read_cache(self, cache: Any) -> tuple[list[Tensor], list[Tensor]]:
        """Keys and values, [kv_heads, length, head_dim] for each layer. They are valid until the next pass."""
        pool, slots = self._pooled().pool, cache.slots[: cache.length]
        return pool.read(slots, 0), pool.read(slots, 1)

    @torch.no_grad()
    def write_cache(
        self,
        cache: Any,
        keys: Sequence[Tensor],
        values: Sequence[Tensor],
        *,
        offset: int = 0,
        cross: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> None:
        """Fill an empty cache with keys and values, shaped as `read_cache` gives them.

        A later token's position is its index plus `offset`. `cross` has each layer's cross-attention keys and values.
        """
        self._pooled().write(cache, keys, values)
        cache.offset = offset
        if cross:
            cache.source.cross = list(cross)

    def adopt_state(self, cache: Any, tokens: Sequence[int], state: State, *, offset: int = 0) -> None:
        """Where sequences don't share a pass: give an empty cache the model's own cache of `tokens`, to go on with."""
        cache.tokens, cache.length, cache.offset = list(tokens), len(tokens), offset
        cache.state, cache.adopted = state, bool(state)

    def _pooled(self) -> PooledRunner:
        if not isinstance(self._runner, PooledRunner):
            raise UnsupportedModelError(f"the cache of {self.model.config.model_type} is not plain keys and values")
        return self._runner


class _Traits(NamedTuple):
    """What a backend has assumed of its model."""

    architecture: Architecture
    prospect: Prospect
    library_code: bool
    placement: tuple[torch.device, torch.dtype]
    trial_mode: tuple[bool, bool] | None
    """Whether the trial ran in training mode, and whether in 16 bits. Its verdict holds only for that mode, since
    dropout makes a trial fail, and 16 bits loosen its limit. None if there was no trial."""

    @classmethod
    def of(cls, model: Any) -> _Traits:
        architecture, modules = Architecture.of(model), all_modules(model)
        prospect, library_code = best_prospect(model, architecture, modules), runs_only_library_code(modules)
        trial_mode = None if prospect.proven else (model.training, computes_in_16_bits(model))
        return cls(architecture, prospect, library_code, (model.device, model.dtype), trial_mode)


def _check_tokens(tokens: Sequence[int], size: int) -> None:
    for token in tokens:  # on a GPU, an index out of range makes the device unusable until the process restarts
        if not 0 <= token < size:
            raise InputError(f"token {token} is not an id from 0 to {size - 1}")


def _join(blocks: Sequence[Tensor]) -> Tensor:
    """A tensor that was made in inference mode is copied, so that callers may change it or train on it."""
    alone = len(blocks) == 1 and not blocks[0].is_inference()
    return (blocks[0] if alone else torch.cat(list(blocks))).float()
