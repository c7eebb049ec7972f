"""A tiny random EAGLE-3 checkpoint, and its logits by a few lines of torch with no cache."""

import json
from functools import cache

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from tests.support import tiny_llama

# As the authors' own: no head_dim, no rope_theta, and the name of a whole model.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-2,
    "vocab_size": 259,
    "draft_vocab_size": 100,
}


@cache
def target():
    """Its layers 2, 4 and 5 are the ones read by default. Its RoPE is not the head's."""
    rope = {"rope_type": "default", "rope_theta": 500.0}
    return tiny_llama(num_hidden_layers=8, eos_token_id=None, initializer_range=0.1, rope_parameters=rope)


def random_weights(config, embedding=False):
    generator = torch.Generator().manual_seed(0)
    hidden, inner, named = config["hidden_size"], config["intermediate_size"], config["draft_vocab_size"]
    head_dim = config.get("head_dim", hidden // 6)
    matrices = {
        "fc": (hidden, 3 * config.get("target_hidden_size", hidden)),
        "midlayer.self_attn.q_proj": (6 * head_dim, 2 * hidden),
        "midlayer.self_attn.k_proj": (2 * head_dim, 2 * hidden),
        "midlayer.self_attn.v_proj": (2 * head_dim, 2 * hidden),
        "midlayer.self_attn.o_proj": (hidden, 6 * head_dim),
        "midlayer.mlp.gate_proj": (inner, hidden),
        "midlayer.mlp.up_proj": (inner, hidden),
        "midlayer.mlp.down_proj": (hidden, inner),
        "lm_head": (named, hidden),
    } | ({"embed_tokens": (259, hidden)} if embedding else {})
    weights = {name: torch.randn(shape, generator=generator) * shape[1] ** -0.5 for name, shape in matrices.items()}
    weights["lm_head"] *= 4  # sure enough of itself to grow deep trees
    for name in ("midlayer.input_layernorm", "midlayer.hidden_norm", "midlayer.post_attention_layernorm", "norm"):
        weights[name] = 1 + 0.3 * torch.randn(hidden, generator=generator)
    more = {"input_norm": 144} if config.get("norm_before_fc") else {}
    more |= {f"fc_norm.{index}": 48 for index in range(3) if config.get("fc_norm")}
    more |= {f"midlayer.self_attn.{part}_norm": head_dim for part in "qk" if config["model_type"] == "qwen3"}
    weights |= {name: 1 + 0.3 * torch.randn(size, generator=generator) for name, size in more.items()}
    tokens = torch.randperm(259, generator=generator)[:named].sort().values
    maps = {"d2t": tokens - torch.arange(named), "t2d": torch.isin(torch.arange(259), tokens)}
    return {f"{name}.weight": weight.half() for name, weight in weights.items()} | maps


def save(folder, config=CONFIG, weights=None):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(random_weights(CONFIG) if weights is None else weights, folder / "model.safetensors")
    return folder


class Oracle:
    def __init__(self, config=CONFIG, weights=None, layers=(2, 4, 5), norm_before_residual=False, window=999):
        weights = random_weights(config) if weights is None else weights
        borrowed = {"embed_tokens": target().model.embed_tokens.weight, "lm_head": target().lm_head.weight}
        own = {name.removesuffix(".weight").rpartition(".")[2]: weight.float() for name, weight in weights.items()}
        self.weights, self.layers, self.norm_before_residual = borrowed | own, layers, norm_before_residual
        self.window, self.norm_output = window, config.get("norm_output")
        size = len(self.weights["lm_head"])
        self.tokens = torch.arange(size) + weights.get("d2t", 0)
        self.config = LlamaConfig(**json.loads(json.dumps(config)) | {"hidden_size": 48})
        self.config.head_dim = config.get("head_dim", config["hidden_size"] // 6)
        self.rope, self._states = LlamaRotaryEmbedding(self.config), {}

    @torch.no_grad()
    def logits(self, tokens, path, unseen=()):
        """What follows `path` after the committed `tokens`, without the rows at the positions `unseen`."""
        if tokens not in self._states:
            states = target()(torch.tensor([tokens[:-1]]), output_hidden_states=True, use_cache=False).hidden_states
            self._states[tokens] = torch.cat([states[layer][0] for layer in self.layers], -1)
        states = self.norm(self._states[tokens], "input_norm") if "input_norm" in self.weights else self._states[tokens]
        if "0" in self.weights:  # fc_norm.0
            states = torch.cat([self.norm(state, str(index)) for index, state in enumerate(states.chunk(3, -1))], -1)
        features, shifted = self.times(states, "fc"), torch.tensor([*tokens[1:], *path])
        unseen = {*unseen, *range(len(features) - self.window)}
        for _ in range(len(path) + 1):
            seen = torch.tensor([place for place in range(len(features)) if place not in unseen])
            x = self.layer(features[seen], shifted[seen], seen)[-1:]
            features = torch.cat([features, self.norm(x, "norm") if self.norm_output else x])
        logits = torch.full([259], -torch.inf)
        logits[self.tokens] = self.times(self.norm(x[0], "norm"), "lm_head")
        return logits

    def layer(self, features, tokens, positions):
        normed = self.norm(features, "hidden_norm")
        pairs = torch.cat([self.norm(self.weights["embed_tokens"][tokens], "input_layernorm"), normed], -1)
        q, k, v = (
            self.times(pairs, f"{part}_proj").view(1, len(pairs), -1, self.config.head_dim).transpose(1, 2)
            for part in "qkv"
        )
        if "q_norm" in self.weights:
            q, k = self.norm(q, "q_norm"), self.norm(k, "k_norm")
        q, k = apply_rotary_pos_emb(q, k, *self.rope(v, positions[None]))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0].transpose(0, 1)
        x = (normed if self.norm_before_residual else features) + self.times(mixed.flatten(1), "o_proj")
        y = self.norm(x, "post_attention_layernorm")
        return x + self.times(F.silu(self.times(y, "gate_proj")) * self.times(y, "up_proj"), "down_proj")

    def times(self, x, name):
        return x @ self.weights[name].T

    def norm(self, x, name):
        return self.weights[name] * x / (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).sqrt()
