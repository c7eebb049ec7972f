"""The network of Gemma 4's assistant: a few Gemma layers that make only queries, and attend to the target's KV cache.

    x = pre_projection(the target's embedding of the token, feature)          # the two side by side
    x = norm(layers(x))
    logits, next_feature = head @ x, post_projection(x)

The root's feature is the hidden state from which the target chose it, and a node's is its parent's `next_feature`.
Every guess takes the root's position, and attends to the tokens before the root and to no other guess.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.candidates.published.assistant_config import CENTROIDS, LAYER_NORMS, ORDERING, AssistantLayout
from foredraft.candidates.published.context import with_rows
from foredraft.candidates.published.layout import OUTPUT
from foredraft.candidates.published.parts import Part, Parts, attend
from foredraft.engine.arrays import to_torch
from foredraft.engine.backend import Cache, Drafting, Feed
from foredraft.engine.capabilities import HasReadableCache
from foredraft.engine.errors import InputError
from foredraft.engine.output import Output
from foredraft.engine.tree import ROOT
from foredraft.models.spec import Attention


class _LayerCopy:
    """A copy of the keys and values in one of the target's layers, for the tokens from `first` to `end`."""

    def __init__(self, layer: int, attention: Attention, parts: Parts) -> None:
        # transformers lets the assistant see one token more than the window's size.
        self._layer, self._span = layer, attention.window + 1 if attention.window else 0
        self._kv = parts.zeros(2, attention.kv_heads, 0, attention.head_dim)
        self._first = self._end = 0

    def visible(self, target: HasReadableCache, cache: Cache) -> Tensor:
        """Catch up with the target's cache, and give [2, kv_heads, tokens in the window, head_dim]."""
        oldest = max(cache.length - self._span, 0) if self._span else 0
        if oldest - self._first > self._span:  # a whole window is out of sight, so drop it and copy the visible one
            self._first = self._end = oldest
        if self._end < cache.length:
            rows = to_torch(target.read_layer(cache, self._layer, self._end))
            self._kv, self._end = with_rows(self._kv, self._end - self._first, rows), cache.length
        return self._kv[:, :, oldest - self._first : self._end - self._first]


class AssistantContext(Cache):
    """What the network knows of one request. It is good until tokens are taken back from the target's `cache`."""

    def __init__(self, cache: Cache, copies: dict[int, _LayerCopy]) -> None:
        self.cache, self.copies = cache, copies
        self.features: dict[int, Tensor] = {}
        """What the children of each pending node start from. The root is fed as a node, whose parent is ROOT."""


class _Layer:
    def __init__(self, parts: Parts, index: int, attention: Attention) -> None:
        assert attention.rope is not None
        prefix, self.attention, self._rotate = f"layers.{index}.", attention, parts.rotation(attention.rope)
        self._norms = {name: parts.norm(f"{prefix}{name}_layernorm") for name in LAYER_NORMS}
        self._query, self._mix = parts.matrix(f"{prefix}self_attn.q_proj"), parts.matrix(f"{prefix}self_attn.o_proj")
        self._query_norm = parts.norm(f"{prefix}self_attn.q_norm")
        self._gate_up = parts.matrix(f"{prefix}mlp.gate_proj", f"{prefix}mlp.up_proj")
        self._down, self._scale = parts.matrix(f"{prefix}mlp.down_proj"), parts.file[f"{prefix}layer_scalar"].item()

    def queries(self, x: Tensor, positions: Tensor) -> Tensor:
        heads = self._query(self._norms["input"](x)).unflatten(-1, (-1, self.attention.head_dim))
        return self._rotate(self._query_norm(heads), positions)

    def after_attention(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + self._norms["post_attention"](self._mix(mixed))
        gate, up = self._gate_up(self._norms["pre_feedforward"](x)).chunk(2, -1)
        return (x + self._norms["post_feedforward"](self._down(F.gelu(gate, approximate="tanh") * up))) * self._scale


class AssistantNetwork:
    """Runs on the target's device and kernels. A feed has nodes only, whose parents an earlier pass has run."""

    drafting: Drafting = "tree"

    def __init__(self, parts: Parts, target: HasReadableCache) -> None:
        config: AssistantLayout = parts.config
        self._parts, self._target, self._lenders = parts, target, config.lenders(target.spec)
        self._output_layer = _clustered_output_layer(parts) if config.clusters else parts.output_layer()
        self._layers = [_Layer(parts, index, attention) for index, attention in enumerate(config.attentions)]
        self._before, self._after = parts.matrix("pre_projection"), parts.matrix("post_projection")
        self._final_norm = parts.norm("norm")

    def open(self, cache: Cache) -> AssistantContext:
        pairs = zip(self._lenders, self._layers, strict=True)
        return AssistantContext(
            cache, {lender: _LayerCopy(lender, own.attention, self._parts) for lender, own in pairs}
        )

    def keep(self, cache: AssistantContext, path: Sequence[int]) -> None:
        """Nodes leave nothing behind: each step sets the features anew."""

    def forward(self, feeds: Sequence[Feed]) -> Output:
        contexts: list[Any] = [feed.cache for feed in feeds]
        pairs, sizes = list(zip(feeds, contexts, strict=True)), [len(feed.nodes) for feed in feeds]
        with self._parts.running():
            embedded = self._parts.embed([token for feed in feeds for token in feed.nodes])
            features = torch.stack([context.features[parent] for feed, context in pairs for parent in feed.parents])
            x = self._before(torch.cat([embedded * self._target.spec.embedding_scale, features], -1))
            positions = x.new_tensor([context.cache.length for feed, context in pairs for _ in feed.nodes])
            for lender, layer in zip(self._lenders, self._layers, strict=True):
                kvs = [context.copies[lender].visible(self._target, context.cache) for context in contexts]
                each = zip(layer.queries(x, positions).split(sizes), kvs, strict=True)
                x = layer.after_attention(x, torch.cat([attend(*pair, scale=layer.attention.scale) for pair in each]))
            x = self._final_norm(x)
            logits, next_features = self._output_layer(x), self._after(x)
        for context, rows in zip(contexts, next_features.split(sizes), strict=True):
            context.features |= dict(enumerate(rows, len(context.features.keys() - {ROOT})))
        return Output(logits)


def _clustered_output_layer(parts: Parts) -> Part:
    """Scores only the tokens in each row's best clusters, and gives -inf for the others."""
    config, file = parts.config, parts.file
    ordering = file[ORDERING].to(parts.device, torch.long)
    if ordering.min() < 0 or ordering.max() >= config.vocab_size:
        raise InputError(f"its {ORDERING} is not token ids below {config.vocab_size}")
    members, table = ordering.view(config.clusters, -1), file[OUTPUT].to(parts.device)
    centroids = file[CENTROIDS].to(parts.device, torch.float32)

    def logits(x: Tensor) -> Tensor:
        tokens = members[(x @ centroids.T).topk(config.best_clusters).indices].flatten(1)  # [rows, candidates]
        scores = (table[tokens].float() @ x[..., None])[..., 0]
        return x.new_full((len(x), config.vocab_size), -math.inf).scatter_(1, tokens, scores)

    return logits
