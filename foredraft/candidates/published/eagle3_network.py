"""The network of an EAGLE-3 head (arXiv 2503.01840): one Llama layer, whose rows are pairs.

The row at position p pairs a feature of token p with the embedding of token p + 1, and predicts token
p + 2. A committed token's feature is made from what entered three of the target's layers. The target
hasn't seen a node's parent yet, so there the head's own output stands in.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foredraft.candidates.head.layers import captured
from foredraft.candidates.published.context import Context
from foredraft.candidates.published.parts import Layer, Parts, attend
from foredraft.engine.backend import Drafting, Feed
from foredraft.engine.output import Output
from foredraft.engine.tree import ROOT


@dataclass(frozen=True, slots=True)
class _Node:
    position: int
    lineage: tuple[int, ...]
    """The pending nodes that it attends to: its ancestors and itself."""
    feature: Tensor  # [hidden], the layer's output


class TreeContext(Context):
    def __init__(self, kv: Tensor) -> None:
        super().__init__([kv])
        self.nodes: dict[int, _Node] = {}
        """ROOT, which is the last row, and the pending nodes."""

    @property
    def pending(self) -> int:
        return max(len(self.nodes) - 1, 0)


class _RowSteps:
    """The head's weights, and the steps of its pass that treat each row alone."""

    def __init__(self, parts: Parts) -> None:
        self._config, self._layer, self._fc = parts.config, Layer(parts), parts.matrix("fc")
        self._joint_norm = parts.norm("input_norm")
        self._state_norms = [parts.norm(f"fc_norm.{index}") for index in range(3)]
        self._feature_norm, self._final_norm = parts.norm("hidden_norm"), parts.norm("norm")
        self._output_layer = parts.output_layer()

    def fuse(self, states: Tensor) -> Tensor:
        """From the target's states [rows, 3 * target hidden] to features."""
        each = zip(self._state_norms, self._joint_norm(states).chunk(3, -1), strict=True)
        return self._fc(torch.cat([norm(state) for norm, state in each], -1))

    def entries(self, features: Tensor, embedded: Tensor, positions: Tensor) -> Tensor:
        return self._layer.entries(self._pairs(features, embedded), positions)

    def queries(self, features: Tensor, embedded: Tensor, positions: Tensor) -> Tensor:
        return self._layer.queries(self._pairs(features, embedded), positions)

    def next_features(self, features: Tensor, mixed: Tensor) -> Tensor:
        residual = self._feature_norm(features) if self._config.norm_before_residual else features
        x = self._layer.after_attention(residual, mixed)
        return self._final_norm(x) if self._config.norm_output else x

    def logits(self, features: Tensor) -> Tensor:
        return self._output_layer(features if self._config.norm_output else self._final_norm(features))

    def _pairs(self, features: Tensor, embedded: Tensor) -> Tensor:
        """[rows, 2 * hidden]"""
        return torch.cat([self._layer.input_norm(embedded), self._feature_norm(features)], -1)


class Eagle3Network:
    """Runs on the target's device and kernels. A feed has either tokens, one for each of the first unread rows
    and at most one output, or nodes whose parents an earlier pass has run."""

    drafting: Drafting = "tree"

    def __init__(self, parts: Parts) -> None:
        self._parts, self._device = parts, parts.device
        # All but attention has a fixed shape for each number of rows, so a GPU can replay it as graphs.
        steps, config, target, zeros = _RowSteps(parts), parts.config, parts.target, parts.zeros
        row, position = zeros(1, config.hidden), zeros(1)
        self._fuse = captured(target, steps.fuse, zeros(1, 3 * config.target_hidden))
        self._entries = captured(target, steps.entries, row, row, position)
        self._queries = captured(target, steps.queries, row, row, position)
        self._outputs = captured(target, steps.next_features, row, zeros(1, config.heads * config.head_dim))
        self._logits = captured(target, steps.logits, row)

    def open(self) -> TreeContext:
        config = self._parts.config
        return TreeContext(self._parts.zeros(2, config.kv_heads, 0, config.head_dim))

    def keep(self, cache: TreeContext, path: Sequence[int]) -> None:
        """Drop the nodes, accepted or not: an accepted token's row is made again, from the target's states."""
        cache.nodes = {}

    def forward(self, feeds: Sequence[Feed]) -> Output:
        """Logits over the target's vocabulary, with -inf for the tokens that the head can't name."""
        with self._parts.running():
            return Output(self._forward(feeds))

    def _forward(self, feeds: Sequence[Feed]) -> Tensor:
        contexts: list[Any] = [feed.cache for feed in feeds]
        sizes, counts = [len(feed.tokens or feed.nodes) for feed in feeds], [feed.outputs for feed in feeds]
        features, positions = self._inputs(feeds, contexts)
        embedded = self._parts.embed([token for feed in feeds for token in feed.tokens or feed.nodes])
        places = torch.tensor(positions, dtype=torch.float32, device=self._device)
        entries = self._entries(features, embedded, places)
        kvs = list(map(self._visible, feeds, contexts, entries.split(sizes)))

        # With one layer, a row that gets no logits is needed for its key and value alone.
        def wanted(rows: Tensor) -> Tensor:
            return torch.cat([part[len(part) - n :] for part, n in zip(rows.split(sizes), counts, strict=True)])

        features = wanted(features)
        queries = self._queries(features, wanted(embedded), wanted(places))
        lineages = [_lineages(feed, context) for feed, context in zip(feeds, contexts, strict=True)]
        mixed = torch.cat(list(map(_attend, queries.split(counts), kvs, lineages)))
        x = self._outputs(features, mixed)
        logits = self._logits(x)

        for feed, context, outputs, feed_lineages in zip(feeds, contexts, x.split(counts), lineages, strict=True):
            _record(feed, context, outputs, feed_lineages)
        return logits

    def _inputs(self, feeds: Sequence[Feed], contexts: Sequence[TreeContext]) -> tuple[Tensor, list[int]]:
        """Each row's feature and position."""
        pairs = list(zip(feeds, contexts, strict=True))
        states = [row for feed, context in pairs for row in context.states[: len(feed.tokens)]]
        fused = iter(self._fuse(torch.stack(states)) if states else ())
        features, positions = [], []
        for feed, context in pairs:
            parents = [context.nodes[parent] for parent in feed.parents]
            features += [*(next(fused) for _ in feed.tokens), *(parent.feature for parent in parents)]
            positions += [*context.unread[: len(feed.tokens)], *(parent.position + 1 for parent in parents)]
        return torch.stack(features), positions

    def _visible(self, feed: Feed, context: TreeContext, entries: Tensor) -> Tensor:
        """Store a feed's keys and values, and give those that its outputs may attend to.

        As in Speculators' training, a window ends at the root, and a node sees its whole lineage besides.
        """
        kv = context.write(0, context.length + context.pending, entries)
        root, (window,) = context.positions[context.length + len(feed.tokens) - 1], self._parts.config.windows
        return kv[:, :, context.rows_before(root + 1 - window) :] if window else kv


def _lineages(feed: Feed, context: TreeContext) -> list[tuple[int, ...]]:
    return [(*context.nodes[parent].lineage, node) for node, parent in enumerate(feed.parents, context.pending)]


def _attend(queries: Tensor, kv: Tensor, lineages: Sequence[tuple[int, ...]]) -> Tensor:
    """A node sees the context and its own lineage."""
    if not lineages:
        return attend(queries, kv)
    unseen = [[node not in lineage for node in range(lineages[-1][-1] + 1)] for lineage in lineages]
    return attend(queries, kv, torch.tensor(unseen, device=kv.device))


def _record(feed: Feed, context: TreeContext, outputs: Tensor, lineages: Sequence[tuple[int, ...]]) -> None:
    """Comes last, so that a pass that runs out of memory leaves the context as it was."""
    if feed.tokens:
        context.mark_read(len(feed.tokens))
        context.nodes = {ROOT: _Node(context.positions[context.length - 1], (), outputs[0])} if feed.outputs else {}
    else:
        for parent, lineage, output in zip(feed.parents, lineages, outputs, strict=True):
            context.nodes[lineage[-1]] = _Node(context.nodes[parent].position + 1, lineage, output)
