"""A tiny random block-causal model, and the adapter that lets `Predictor` reuse its contexts.

As in Profluent's E1, an input is proteins joined by commas. Each attends to itself and to those before it.
"""

import torch
from torch import nn

import foredraft

ALPHABET = "_<>?ACDEFGHIKLMNPQRSTVWY"  # padding, two boundaries, the mask, then the amino acids
PAD, START, END, MASK = range(4)


class BlockCausalModel(nn.Module):
    def __init__(self, width=32, layers=2, max_length=256):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(len(ALPHABET), width), nn.Embedding(max_length, width)
        self.layers = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(layers))
        self.head = nn.Linear(width, len(ALPHABET))

    def forward(self, input_ids, past=()):
        """Logits, embeddings, and each layer's keys and values. `past` has those of earlier blocks, for one row."""
        (rows, length), before = input_ids.shape, past[0][0].shape[1] if past else 0
        blocks = (input_ids == START).cumsum(1)
        sees = (blocks[:, :, None] >= blocks[:, None, :]) & (input_ids != PAD)[:, None, :]
        sees = torch.cat([sees.new_ones(rows, length, before), sees], -1)
        states, present = self.tokens(input_ids) + self.positions.weight[before : before + length], []
        for depth, layer in enumerate(self.layers):
            queries, *pair = layer(states).chunk(3, -1)
            if past:
                pair = [
                    torch.cat([old.expand(rows, -1, -1), new], 1) for old, new in zip(past[depth], pair, strict=True)
                ]
            present.append(pair)
            states = states + nn.functional.scaled_dot_product_attention(queries, *pair, sees).tanh()
        return self.head(states), states, present


class Adapter(foredraft.BlockCausalAdapter):
    boundary_tokens, mask_token, pad_token, max_length = (START, END), MASK, PAD, 256

    def tokenize(self, text):
        return [ALPHABET.index(letter) for protein in text.split(",") for letter in f"<{protein}>"]

    def encode_context(self, context):
        return self.model(self.prepare_batch([], [context])["input_ids"])[2]

    def forward(self, batch, state):
        return self.model(batch["input_ids"], state or ())[:2]


if __name__ == "__main__":
    predictor = foredraft.Predictor(Adapter(BlockCausalModel()), fields_to_save=["logits"])
    for prediction in predictor.predict(["MK?AY", "MKTA"], context_seqs={"family": "MKTAYIAK,MKSAYLAK"}):
        print(prediction["id"], prediction["context_id"], list(prediction["logits"].shape))
    print(f"{predictor.counters.prefix_hits} context tokens reused")
