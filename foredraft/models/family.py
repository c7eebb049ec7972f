"""What a family is, and how a model's is found. Each file in `families/` defines one, as `FAMILY`."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

from foredraft.engine.errors import UnsupportedModelError, require
from foredraft.models import families
from foredraft.models.config import Config
from foredraft.models.metadata import Metadata
from foredraft.models.names import GGUF_NAMES, TRANSFORMERS_NAMES, Names
from foredraft.models.spec import ModelSpec

# Blocks that no family has, each with a part of a GGUF tensor's name that gives it away.
_MISSING_BLOCKS = {
    "latent attention": ".attn_kv_a_mqa.",
    "state-space layers": ".ssm_in.",
    "RWKV layers": ".time_mix_",
    "encoder": "enc.blk.",
    "alternating updates": "altup_",
    "sparse attention": ".indexer.",
}


@dataclass(frozen=True)
class Gguf:
    """A family as llama.cpp's converter writes it."""

    architecture: str
    from_metadata: Callable[[Metadata], ModelSpec]
    names: Names = field(default_factory=lambda: GGUF_NAMES)
    interleaved: bool = False
    """Whether the converter has moved the rows of Q and K, so that each pair that RoPE rotates is side by side."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For keys that a file may leave out."""
    mtp: bool = False
    """As in `Family`."""


@dataclass(frozen=True)
class Family:
    model_type: str
    classes: tuple[str, ...]
    """What its config may list under `architectures`."""
    from_config: Callable[[Config], ModelSpec]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes for keys that its config leaves out, where that differs from Llama."""
    names: Names = field(default_factory=lambda: TRANSFORMERS_NAMES)
    gguf: Gguf | None = None
    """None if the converter writes it under another family's architecture, or not at all."""
    claims: Callable[[Mapping[str, Any]], bool] | None = None
    """Whether a config that has another `model_type` is really this family's."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Maps a key of Llama's config to this family's name for the same setting."""
    extras: str | None = None
    """A regular expression for the tensors that its checkpoints may hold although the logits don't depend on them."""
    multimodal: Mapping[str, str] = field(default_factory=dict)
    """The model types that hold it beside a vision tower, under `text_config`, each with its class."""
    mtp: bool = False
    """Whether its files may hold a layer for multi-token prediction, in a way that `loading/mtp_names.py` lists."""

    def spec(self, config: Mapping[str, Any]) -> ModelSpec:
        listed, classes = config.get("architectures"), self.classes
        if self.is_multimodal(config):
            classes, config = (self.multimodal[config["model_type"]],), self._text_config(config)
        if listed and not (isinstance(listed, list) and any(name in listed for name in classes)):
            raise UnsupportedModelError(f"its architectures are {listed!r:.80}, not {classes[0]}")
        return self.from_config(Config(config, self.defaults, self.renamed))

    def is_multimodal(self, config: Mapping[str, Any]) -> bool:
        return any(config.get("model_type") == kind for kind in self.multimodal)

    def _text_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        text = config.get("text_config") or {}
        require("its config's text_config", text, dict, lambda _: True, "a JSON object")
        if (kind := text.get("model_type", self.model_type)) != self.model_type:
            raise UnsupportedModelError(f"its language model's type is {kind!r}, not {self.model_type}")
        outer = {key: config[key] for key in ("tie_word_embeddings", "quantization_config") if key in config}
        return {**text, **outer, "model_type": self.model_type}


@cache
def all_families() -> tuple[Family, ...]:
    files = pkgutil.iter_modules(families.__path__)
    return tuple(import_module(f"{families.__name__}.{file.name}").FAMILY for file in files)


def family_of(config: Mapping[str, Any]) -> Family:
    """The family of a config.json."""
    kind = config.get("model_type")
    found = [family for family in all_families() if family.claims and family.claims(config)]
    found += [family for family in all_families() if family.model_type == kind or family.is_multimodal(config)]
    if not found:
        raise UnsupportedModelError(f"its model type is {kind!r}, which is not a native family")
    return found[0]


def gguf_family_of(architecture: object, tensors: Collection[str]) -> Gguf:
    """The family of a GGUF file. The names of its `tensors` let a refusal say which blocks are missing."""
    known = {family.gguf.architecture: family.gguf for family in all_families() if family.gguf}
    if not isinstance(architecture, str) or architecture not in known:
        blocks = [block for block, sign in _MISSING_BLOCKS.items() if any(sign in name for name in tensors)]
        missing = f"no kernels for its {' or '.join(blocks)}" if blocks else f"families only for {', '.join(known)}"
        raise UnsupportedModelError(
            f"its architecture is {architecture!r}, and Foredraft has {missing}; load the model's safetensors instead"
        )
    return known[architecture]
