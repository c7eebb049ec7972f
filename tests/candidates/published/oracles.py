"""Tiny random heads, made and saved by the packages that train published ones."""

import torch
from transformers import AutoConfig

from tests.candidates.published.eagle3 import target


def layer_config(model_type, **settings):
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = AutoConfig.for_model(model_type, vocab_size=259, head_dim=8, rms_norm_eps=1e-2, **sizes | settings)
    config._attn_implementation = "eager"
    return config


def randomise(module):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        scale = parameter.shape[-1] ** -0.5 * (4 if "lm_head" in name else 1)
        parameter.data = 1 + 0.3 * noise if parameter.ndim == 1 else noise * scale
    return module.eval()


def randomised(model_class, config, folder):
    """A head of Speculators' with 100 tokens, saved in `folder`, and the target's ids of those tokens."""
    from speculators.config import SpeculatorsConfig, VerifierConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    config.speculators_config = SpeculatorsConfig(
        algorithm=config.speculators_model_type,
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=["LlamaForCausalLM"]),
    )
    head = randomise(model_class(config))
    head.embed_tokens.weight.data = target().model.embed_tokens.weight.data.clone()
    named = torch.randperm(259, generator=torch.Generator().manual_seed(0))[:100].sort().values
    head.load_vocab_mappings(torch.isin(torch.arange(259), named), named - torch.arange(100))
    head.save_pretrained(folder)
    return head, named


@torch.no_grad()
def states_entering(layers, tokens):
    """[1, tokens, layers * hidden]"""
    states = target()(torch.tensor([tokens]), output_hidden_states=True, use_cache=False).hidden_states
    return torch.cat([states[layer] for layer in layers], -1)
