"""Checks that a transformers model in memory still computes just what its config says."""

from __future__ import annotations

import os
import sys
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from transformers.pytorch_utils import Conv1D

from foredraft.engine.errors import UnsupportedModelError
from foredraft.loading.layout import is_of_language_model, language_model_name
from foredraft.models.family import Family
from foredraft.models.features import Feature, features_of
from foredraft.models.spec import Attention, Experts, ModelSpec

FORMATS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_PLAIN_MODULES = (nn.Linear, nn.Embedding, nn.ModuleList, nn.Dropout, nn.LayerNorm, nn.Conv1d, Conv1D)
_SILU_MODULES = ("SiLU", "SiLUActivation")
_GELU_MODULES = ("NewGELUActivation", "GELUTanh")
_FUNCTIONS = (
    "apply_rotary_pos_emb",
    "rotate_half",
    "repeat_kv",
    "eager_attention_forward",
    "causal_conv1d_forward",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)
_EXACT_EXPERTS = ("auto", "eager", "grouped_mm", "batched_mm")
_EXACT_ATTENTION = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")


def unmodified_parts(model: Any, family: Family, spec: ModelSpec) -> tuple[Any, dict[str, nn.Module]]:
    """The model's stack of layers, and by name the modules that text passes through. Raises if any has been changed."""
    kind, model_type = type(model), model.config.model_type
    multimodal = model_type in family.multimodal
    home, outer_home = _home(family.model_type), _home(model_type if multimodal else family.model_type)
    if kind.__module__ != outer_home or kind.__name__ not in (*family.classes, *family.multimodal.values()):
        raise UnsupportedModelError(f"its class is {kind.__name__}")
    decoder = model.model.language_model if multimodal else model.base_model
    modules = {
        language_model_name(name): module
        for name, module in model.named_modules(remove_duplicate=False)
        if not multimodal or name in ("", "model") or is_of_language_model(f"{name}.")
        if name.partition(".")[0] != "draft_model"  # torch makes a module of `model.draft_model = ...`
    }
    _check_code(decoder, modules, outer_home, home, spec)
    _check_settings(decoder, modules, spec)
    return decoder, modules


def _home(model_type: str) -> str:
    """The module of transformers that defines a type of model."""
    name = model_type.removesuffix("_text")
    return f"transformers.models.{name}.modeling_{name}"


def _check_code(decoder: Any, modules: dict[str, nn.Module], outer_home: str, home: str, spec: ModelSpec) -> None:
    """`home` defines the family, and `outer_home` the model around it if that is multimodal."""
    config = decoder.config
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise UnsupportedModelError("a global forward hook is registered")
    if (attention := config._attn_implementation or "eager") not in _EXACT_ATTENTION:
        raise UnsupportedModelError(f"its attention is {attention!r}")
    if (experts := getattr(config, "_experts_implementation", None) or "eager") not in _EXACT_EXPERTS:
        raise UnsupportedModelError(f"its experts run on {experts!r}")
    noise = [rate for name, rate in vars(config).items() if name.endswith(("dropout", "pdrop", "jitter_noise"))]
    if decoder.training and any(noise):
        raise UnsupportedModelError("it is in training mode, with dropout")
    code = vars(sys.modules[home])
    if (function := code["ALL_ATTENTION_FUNCTIONS"].get(attention)) and not _is_original(function):
        raise UnsupportedModelError(f"transformers' {attention} attention has been replaced")
    for name in _FUNCTIONS:
        if name in code and not _is_original(code[name]):
            raise UnsupportedModelError(f"transformers' {name} has been replaced")
    activations = _GELU_MODULES if Feature.GELU in features_of(spec) else _SILU_MODULES
    for name, module in modules.items():
        kind = type(module)
        if not (kind in _PLAIN_MODULES or kind.__module__ in (home, outer_home) or kind.__name__ in activations):
            raise UnsupportedModelError(f"{name} is a {kind.__name__}")
        _check_module(name or "the model", module)


def _check_module(name: str, module: nn.Module) -> None:
    kind = type(module)
    if "forward" in vars(module) or not _is_original(kind.forward):
        raise UnsupportedModelError(f"the forward method of {name} has been replaced")
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # transformers leaves hooks of its own behind once hidden states have been asked for.
    if any(not getattr(hook, "__module__", "").startswith("transformers.utils.") for hook in hooks):
        raise UnsupportedModelError(f"{name} has a forward hook")
    for weight in module._parameters.values():
        if weight is not None and not (type(weight) is nn.Parameter and weight.dtype in FORMATS):
            raise UnsupportedModelError(f"{name} has a {type(weight).__name__} of {weight.dtype}")


def _is_original(function: Any) -> bool:
    """Whether its code, and any that it wraps, is in one of the libraries that define unmodified models.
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


def _check_settings(decoder: Any, modules: dict[str, nn.Module], spec: ModelSpec) -> None:
    """Modules copy some settings from the config when they are built, and either may have been edited since."""

    def expect(module: Any, where: str, **settings: object) -> None:
        for name, value in settings.items():
            if vars(module).get(name, value) != value:
                raise UnsupportedModelError(f"{where} has another {name} than the config")

    blocks = decoder.h if hasattr(decoder, "h") else decoder.layers
    if len(blocks) != len(spec.layers):
        raise UnsupportedModelError(f"it has {len(blocks)} layers, and its config {len(spec.layers)}")
    expect(decoder, "the model", embedding_multiplier=spec.embedding_scale)
    expect(decoder.get_input_embeddings(), "the embedding", scalar_embed_scale=spec.embedding_scale)
    for index, (block, layer) in enumerate(zip(blocks, spec.layers, strict=True)):
        expect(block, f"layer {index}", residual_multiplier=layer.residual_scale)
        if isinstance(mixer := layer.mixer, Attention):
            own = getattr(block, "self_attn", None) or getattr(block, "attn", None)
            if not own or (own.layer_idx, own.scaling, own.is_causal) != (index, mixer.scale, True):
                raise UnsupportedModelError(f"the attention of layer {index} has been moved, rescaled or unmasked")
            expect(own, f"layer {index}", use_rope=mixer.rope is not None)
            if mixer.soft_cap:
                expect(own, f"layer {index}", attn_logit_softcapping=mixer.soft_cap)
        if isinstance(experts := layer.feed_forward, Experts):
            router = experts.router
            for module in block.modules():
                settings = {"norm_topk_prob": router.normalise, "routed_scaling_factor": router.scale}
                expect(module, f"layer {index}", top_k=experts.active, **settings)
                expect(module, f"layer {index}", topk_group=vars(module).get("num_group"))  # no group is left out
    for name, module in modules.items():
        expect(module, name, variance_epsilon=spec.final_norm.eps, eps=spec.final_norm.eps)
