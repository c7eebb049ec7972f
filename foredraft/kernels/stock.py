"""Whether a transformers model in memory computes just what its config and weights say."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from foredraft.engine.errors import UnsupportedModelError
from foredraft.kernels.llama import LlamaShape

_PLAIN = (nn.Linear, nn.Embedding, nn.ModuleList, nn.Dropout, nn.SiLU)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_EXACT_ATTENTION = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")


def stock_shape(model: Any) -> LlamaShape:
    """The shape of an unmodified model. Anything that only its own forward pass would run is refused."""
    from foredraft.kernels.transformers.compat import attention_kernel  # loading from files needs no modelling code

    if not hasattr(model, "config"):
        raise UnsupportedModelError("it is not a transformers model")
    shape = LlamaShape.from_config(model.config)
    home = f"transformers.models.{shape.family}.modeling_{shape.family}"
    if type(model).__module__ != home or not type(model).__name__.endswith("ForCausalLM"):
        raise UnsupportedModelError(f"its class is {type(model).__name__}")
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise UnsupportedModelError("a global forward hook is registered")
    if (attention := attention_kernel(model.config)) not in _EXACT_ATTENTION:
        raise UnsupportedModelError(f"its attention is {attention!r}")
    if model.training and any(getattr(model.config, name, 0) for name in ("attention_dropout", "resid_pdrop")):
        raise UnsupportedModelError("it is in training mode, with dropout")
    if (function := sys.modules[home].ALL_ATTENTION_FUNCTIONS.get(attention)) and not _is_original(function):
        raise UnsupportedModelError(f"transformers' {attention} attention has been replaced")
    for name in ("apply_rotary_pos_emb", "rotate_half", "repeat_kv", "eager_attention_forward"):
        if not _is_original(getattr(sys.modules[home], name, None)):
            raise UnsupportedModelError(f"transformers' {name} has been replaced")
    for name, module in model.named_modules():
        _check_module(name or "the model", module, home)
    _check_parts(model, shape)
    return _with_own_rope(shape, model.model.rotary_emb)


def tensors_of(model: Any) -> dict[str, Tensor]:
    return {name: parameter.detach() for name, parameter in model.named_parameters(remove_duplicate=False)}


def _with_own_rope(shape: LlamaShape, rotary: Any) -> LlamaShape:
    """The rotary module is what the model obeys, and it or the config may have been edited since it was built."""
    held, exact = rotary.inv_freq.detach(), shape.inv_freq
    if held.shape != exact.shape:
        raise UnsupportedModelError(f"it has {held.numel()} rotary frequencies, and its config {len(exact)}")
    # Where they differ only by a cast of the model to 16 bits, the exact ones are better.
    edited = not held.is_meta and not torch.equal(held.cpu(), exact.to(held.dtype))
    inv_freq = held.to("cpu", torch.float32, copy=True) if edited else exact
    return replace(shape, inv_freq=inv_freq, rope_scale=float(rotary.attention_scaling))


def _is_original(function: Any) -> bool:
    """Whether its code, and any that it wraps, is in one of the libraries that define stock models.
    A patch made with `functools.wraps` has the original's names, but not its file."""
    if isinstance(function, nn.Module):  # the `kernels` package makes modules of functions
        function = type(function).forward
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    inner = getattr(function, "__wrapped__", None)
    return file.startswith(_library_folders()) and (inner is None or _is_original(inner))


@cache
def _library_folders() -> tuple[str, ...]:
    found = (getattr(sys.modules.get(name), "__path__", ()) for name in ("torch", "transformers", "kernels"))
    return tuple(folder + os.sep for folders in found for folder in folders)


def _check_module(name: str, module: nn.Module, home: str) -> None:
    kind = type(module)
    if kind not in _PLAIN and kind.__module__ != home and kind.__name__ != "SiLUActivation":
        raise UnsupportedModelError(f"{name} is a {kind.__name__}")
    if "forward" in vars(module) or not _is_original(kind.forward):
        raise UnsupportedModelError(f"the forward method of {name} has been replaced")
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # transformers leaves hooks of its own behind once hidden states have been asked for.
    if any(not getattr(hook, "__module__", "").startswith("transformers.utils.") for hook in hooks):
        raise UnsupportedModelError(f"{name} has a forward hook")
    for weight in module._parameters.values():
        if weight is not None and not (type(weight) is nn.Parameter and weight.dtype in _FLOATS):
            raise UnsupportedModelError(f"{name} has a {type(weight).__name__} of {weight.dtype}")


def _check_parts(model: Any, shape: LlamaShape) -> None:
    """Stock modules can still be missing, resized or rearranged."""
    if len(model.model.layers) != shape.layers:
        raise UnsupportedModelError(f"it has {len(model.model.layers)} layers, and its config {shape.layers}")
    tensors = tensors_of(model)
    expected = {"model.embed_tokens.weight": shape.vocab_size, "lm_head.weight": shape.vocab_size}
    expected["model.norm.weight"] = shape.hidden
    rows = {"qkv": (shape.heads + 2 * shape.kv_heads) * shape.head_dim, "gate_up": 2 * shape.intermediate}
    for index, layer in enumerate(model.model.layers):
        attention = layer.self_attn
        if (attention.layer_idx, attention.scaling, attention.is_causal) != (index, shape.head_dim**-0.5, True):
            raise UnsupportedModelError(f"the attention of layer {index} has been moved, rescaled or unmasked")
        for role, modules in shape.projections(index).items():
            sizes = [len(tensors.get(f"{module}.weight", ())) for module in modules]
            if sum(sizes) != rows.get(role, shape.hidden):
                raise UnsupportedModelError(f"{modules[0]} doesn't have the size that the config gives")
            for kind in ("weight", "bias") if shape.has_bias(role) else ("weight",):
                expected |= {f"{module}.{kind}": size for module, size in zip(modules, sizes, strict=True)}
        norms = {"input_layernorm": shape.hidden, "post_attention_layernorm": shape.hidden}
        if shape.qk_norm:
            norms |= {"self_attn.q_norm": shape.head_dim, "self_attn.k_norm": shape.head_dim}
        expected |= {f"model.layers.{index}.{norm}.weight": size for norm, size in norms.items()}
    if odd := expected.items() ^ {(name, tensor.size(0)) for name, tensor in tensors.items()}:
        raise UnsupportedModelError(f"{min(odd)[0]} isn't what the config describes")
    if any(getattr(module, "variance_epsilon", shape.norm_eps) != shape.norm_eps for module in model.modules()):
        raise UnsupportedModelError("one of its norms has another epsilon than the config")
