"""A tiny random DFlash checkpoint, and its logits by a few lines of torch with no cache."""

import torch
import torch.nn.functional as F
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding, rotate_half

from foredraft.candidates.published.dflash import DFlashDrafter
from tests.candidates.published.eagle3 import target
from tests.candidates.published.oracles import states_entering
from tests.candidates.published.watching import OffersTheTruth

SIZES = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-2,
    "vocab_size": 259,
}
CONFIG = SIZES | {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "block_size": 6,
    "num_target_layers": 8,
    "dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 2, 6]},
}
LAYERS = (1, 3, 7)
WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4, "use_sliding_window": True}


def random_weights(layers_read=3, bias=False):
    matrices = {"q": (48, 48), "k": (16, 48), "v": (16, 48), "o": (48, 48)}
    layer = {f"self_attn.{part}_proj.weight": shape for part, shape in matrices.items()}
    layer |= {f"self_attn.{part}_proj.bias": shape[:1] for part, shape in matrices.items() if bias}
    layer |= {"mlp.gate_proj.weight": (64, 48), "mlp.up_proj.weight": (64, 48), "mlp.down_proj.weight": (48, 64)}
    layer |= {f"self_attn.{part}_norm.weight": (8,) for part in "qk"}
    layer |= {f"{name}_layernorm.weight": (48,) for name in ("input", "post_attention")}
    shapes = {f"layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    shapes |= {"fc.weight": (48, 48 * layers_read), "hidden_norm.weight": (48,), "norm.weight": (48,)}
    generator = torch.Generator().manual_seed(0)
    noise = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    weights = {name: 1 + 0.3 * x if x.ndim == 1 else x * x.shape[1] ** -0.5 for name, x in noise.items()}
    weights["norm.weight"] *= 6  # sure enough of itself to grow deep trees
    return weights


@torch.no_grad()
def block_logits(tokens, weights=None, layers=LAYERS, unseen=(), sees=None, embedding_scale=1):
    """[6, vocabulary], for the root and five masks. `sees(query, key, root)` is the first layer's mask, by position."""
    weights, root = weights or random_weights(), len(tokens) - 1

    def norm(x, name):
        return weights[f"{name}.weight"] * x / (x.square().mean(-1, keepdim=True) + 1e-2).sqrt()

    def times(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    features = norm(times(states_entering(layers, tokens[:-1])[0], "fc"), "hidden_norm")
    x = target().model.embed_tokens(torch.tensor([tokens[-1], 1, 1, 1, 1, 1])) * embedding_scale
    places = torch.arange(root + 6)
    cos, sin = Qwen3RotaryEmbedding(Qwen3Config(**SIZES))(x, places[None])
    for index in range(2):
        at = f"layers.{index}."
        rows = torch.cat([features, norm(x, at + "input_layernorm")])
        q, k, v = (times(rows, f"{at}self_attn.{part}_proj").view(len(rows), -1, 8).transpose(0, 1) for part in "qkv")
        q, k = (
            h * cos + rotate_half(h) * sin for h in (norm(q, at + "self_attn.q_norm"), norm(k, at + "self_attn.k_norm"))
        )
        mask = torch.tensor([[place not in unseen for place in range(root + 6)]] * 6)
        if sees and index == 0:
            mask &= sees(places[root:, None], places, root)
        mixed = F.scaled_dot_product_attention(q[:, root:], k, v, mask, enable_gqa=True)
        x = x + times(mixed.transpose(0, 1).flatten(1), at + "self_attn.o_proj")
        y = norm(x, at + "post_attention_layernorm")
        x = x + times(F.silu(times(y, at + "mlp.gate_proj")) * times(y, at + "mlp.up_proj"), at + "mlp.down_proj")
    return target().lm_head(norm(x, "norm"))


class Watched(OffersTheTruth, DFlashDrafter):
    """Notes the logits of every block, then offers trees with two right nodes, and wrong ones, instead of its own."""

    def __init__(self, folder, texts, dtype="auto"):
        super().__init__(texts, folder, dtype)
        self.blocks = []

    def finish(self):
        self.blocks += [(tuple(request.tokens), logits) for request, logits in self._blocks.items()]
        super().finish()

    def check(self, oracle, named=slice(None), error=1e-4):
        """`oracle` takes the committed tokens."""
        assert len(self.blocks) > 1
        for tokens, logits in self.blocks:
            torch.testing.assert_close(logits[:, named], oracle(tokens), atol=error, rtol=0)
