"""The network of a DFlash head (arXiv 2602.06036), which guesses a block of tokens in one pass.

    feature = hidden_norm(fc(what entered several of the target's layers))       # for each token before the root
    x = embedding[root, mask, mask, ...]
    for each layer: x = layer(x), attending to the keys and values of the features, and of x itself
    logits = head @ norm(x)

The features go through no layer: each layer only makes keys and values from them.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from foredraft.candidates.published.context import Context
from foredraft.candidates.published.dflash_config import DFlashConfig
from foredraft.candidates.published.parts import Layer, Parts, attend


class DFlashNetwork:
    """Runs on the target's device and kernels. A call that runs out of memory leaves the contexts as they were."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._config: DFlashConfig = parts.config
        self._fc, self._feature_norm = parts.matrix("fc"), parts.norm("hidden_norm")
        self._layers = [Layer(parts, f"layers.{index}.") for index in range(self._config.layer_count)]
        self._final_norm = parts.norm("norm")
        self._output_layer = parts.output_layer(self._config.logit_scale, self._config.logit_cap)

    def open(self) -> Context:
        return Context([self._parts.zeros(2, self._config.kv_heads, 0, self._config.head_dim) for _ in self._layers])

    def read(self, contexts: Sequence[Context]) -> None:
        """Give keys and values to all the unread rows."""
        counts = [len(context.states) for context in contexts]
        if not any(counts):
            return
        with self._parts.running():
            features = self._feature_norm(self._fc(torch.stack([row for each in contexts for row in each.states])))
            positions = self._floats([position for context in contexts for position in context.unread])
            for index, layer in enumerate(self._layers):
                for context, entries in zip(contexts, layer.entries(features, positions).split(counts), strict=True):
                    context.write(index, context.length, entries)
        for context, count in zip(contexts, counts, strict=True):
            context.mark_read(count)

    def blocks(self, contexts: Sequence[Context], roots: Sequence[int]) -> Tensor:
        """Logits [contexts, guesses, target's vocabulary] of the tokens after each root, which follows its context."""
        self.read(contexts)
        config, size = self._config, self._config.block_size
        with self._parts.running():
            tokens = [token for root in roots for token in (root, *[config.mask_token] * (size - 1))]
            x = self._parts.embed(tokens) * config.embedding_scale
            positions = self._floats([each.positions[-1] + 1 + row for each in contexts for row in range(size)])
            for index, layer in enumerate(self._layers):
                inputs = layer.input_norm(x)
                queries, entries = layer.queries(inputs, positions), layer.entries(inputs, positions)
                blocks = zip(contexts, queries.split(size), entries.split(size), strict=True)
                x = layer.after_attention(x, torch.cat([self._attend(index, *block) for block in blocks]))
            guesses = x.unflatten(0, (-1, size))[:, config.first_guess :].flatten(0, 1)
            return self._output_layer(self._final_norm(guesses)).unflatten(0, (len(contexts), -1))

    def _attend(self, layer: int, context: Context, queries: Tensor, entries: Tensor) -> Tensor:
        """One block's attention. Its keys and values go after the context's, where the next rows will replace them."""
        config, root = self._config, context.positions[-1] + 1
        window = config.windows[layer]
        first = context.rows_before(root - window) if window else 0
        kv, own = context.write(layer, context.length, entries), range(root, root + len(queries))
        has_own_windows = window and not config.window_ends_at_root
        masked = [*context.positions[first:], *own] if has_own_windows else own  # all rows see the keys before these
        ahead = self._floats(masked) - self._floats(own)[:, None]  # [rows, masked]: how far a key is after a row
        unseen = (ahead > 0) & config.causal[layer]
        return attend(queries, kv[:, :, first:], unseen | (ahead.abs() >= window) if has_own_windows else unseen)

    def _floats(self, positions: Sequence[int]) -> Tensor:
        return torch.tensor(positions, dtype=torch.float32, device=self._parts.device)
