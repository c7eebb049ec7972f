"""A tiny model with ChatGLM's inputs, as a kernel, and a reference that shares no layout code with Foredraft."""

import torch

from foredraft.kernels.external.layouts import GLMLayout
from foredraft.kernels.external.protocol import KernelSpec

VOCAB, WIDTH, HEADS, LAYERS = 60, 32, 2, 2
MASK, GMASK, START = 50, 51, 54
LAYOUT = GLMLayout(mask_token=MASK, gmask_token=GMASK, start_token=START)


class TinyGLM:
    """Its cache is [length, batch, heads, size], as ChatGLM's, and it returns the same buffers again and again."""

    def __init__(self, cache=True, last_only=False, **settings):
        generator = torch.Generator().manual_seed(0)
        self.words, self.places, self.blocks, self.head = torch.randn(4, 128, WIDTH, generator=generator)
        self.layers = 0.15 * torch.randn(LAYERS, 4, WIDTH, WIDTH, generator=generator)
        shapes = [(0, 1, HEADS, WIDTH // HEADS)] * 2 * LAYERS
        settings = {"past_shapes": shapes, "sequence_axis": 0, "batch_axis": 1, "id_dtype": torch.int32} | settings
        self.spec = KernelSpec(vocab_size=VOCAB, context_limit=128, **settings)
        self.cache, self.last_only, self.returned, self.batches = cache, last_only, [], []

    def set_context_mode(self, on):
        self.context_mode = on

    def infer(self, inputs):
        ids, positions, mask, *past = inputs
        assert ids.dtype == positions.dtype == torch.int32
        assert self.context_mode == (mask.shape[-1] == ids.shape[1])
        assert self.spec.multi_token or self.context_mode or ids.shape[1] == 1
        assert len(ids) <= self.spec.max_batch and mask.shape[-1] <= self.spec.context_limit
        self.batches.append(len(ids))
        barred = mask if self.spec.mask is None else mask < 0 if self.spec.mask == "additive" else ~mask
        logits, *present = self.run(ids, positions, barred, past)
        for tensor in self.returned:
            tensor.fill_(torch.nan)
        self.returned = [logits[:, -1] if self.last_only else logits, *(present if self.cache else ())]
        return self.returned

    def run(self, ids, positions, barred, past=()):
        x, present = self.words[ids] + self.places[positions[:, 0]] + self.blocks[positions[:, 1]], []
        for index, layer in enumerate(self.layers):
            normed = torch.nn.functional.layer_norm(x, [WIDTH])
            q, k, v = ((normed @ weight).unflatten(-1, (HEADS, -1)).transpose(0, 1) for weight in layer[:3])
            if past:
                k, v = torch.cat([past[2 * index], k]), torch.cat([past[2 * index + 1], v])
            present += [k, v]
            scores = (torch.einsum("qbhd,kbhd->bhqk", q, k) / 2).masked_fill(barred, -torch.inf)
            x = x + torch.einsum("bhqk,kbhd->bqhd", scores.softmax(-1), v).flatten(2) @ layer[3]
        return [x @ self.head[:VOCAB].T, *present]

    def reference(self, prompt, count):
        """Greedy tokens with no cache, one sequence at a time."""
        tokens, start = list(prompt), prompt.index(START)
        blank = prompt.index(MASK if MASK in prompt else GMASK)
        for _ in range(count):
            size = len(tokens)
            first = list(range(start)) + [blank] * (size - start)
            if prompt[blank] == GMASK:
                first[start] = start
            second = [0] * start + list(range(1, size - start + 1))
            barred = torch.tensor([[key > row and key >= start for key in range(size)] for row in range(size)])
            tokens.append(
                int(self.run(torch.tensor([tokens]), torch.tensor([[first, second]]), barred)[0][0, -1].argmax())
            )
        return tokens[len(prompt) :]
