"""Tells the kinds of published head apart, without importing torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from foredraft.candidates.published.assistant_config import is_assistant
from foredraft.candidates.published.assistant_gguf import ARCHITECTURE
from foredraft.candidates.published.dflash_config import is_dflash
from foredraft.candidates.published.eagle3_config import is_eagle3
from foredraft.engine.drafter import CandidateGenerator
from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.loading.errors import naming, reading
from foredraft.loading.gguf_file import GgufFile

# By their GGUF architectures. The converter changes more than their tensors' names.
_NOT_READ_FROM_GGUF = {"eagle3": "an EAGLE-3", "dflash": "a DFlash"}


def is_published(config: dict[str, Any]) -> bool:
    """Whether a config.json is that of a kind of head that others train."""
    return is_assistant(config) or is_dflash(config) or is_eagle3(config)


def is_published_gguf(path: Path) -> bool:
    """Whether a GGUF file holds a head, of a kind that loads or not."""
    return _open(path)[1] in (ARCHITECTURE, *_NOT_READ_FROM_GGUF)


def published_drafter(source: Any, dtype: str = "int8") -> CandidateGenerator:
    """`source` is the head's folder, or the head as a transformers model."""
    from foredraft.candidates.published.assistant import AssistantDrafter  # these import torch
    from foredraft.candidates.published.dflash import DFlashDrafter
    from foredraft.candidates.published.eagle3 import Eagle3Drafter
    from foredraft.candidates.published.file import config_of

    if is_assistant(config := config_of(source)):
        return AssistantDrafter(source, dtype)
    # DFlash comes first, since Speculators gives both kinds a draft vocabulary.
    return DFlashDrafter(source, dtype) if is_dflash(config) else Eagle3Drafter(source, dtype)


def gguf_drafter(path: Path, dtype: str) -> CandidateGenerator:
    file, architecture = _open(path)
    if architecture in _NOT_READ_FROM_GGUF:
        raise UnsupportedModelError(
            f"{path} holds {_NOT_READ_FROM_GGUF[architecture]} head, and Foredraft doesn't read that kind from GGUF; "
            "give the checkpoint that it was converted from"
        )
    if architecture != ARCHITECTURE:
        raise InputError(
            f"{path} holds no head: its architecture is {architecture!r}, not {ARCHITECTURE!r}; "
            "to draft with a whole model, use model:NAME"
        )
    from foredraft.candidates.published.assistant import AssistantDrafter  # imports torch

    return AssistantDrafter(file, dtype)


def _open(path: Path) -> tuple[GgufFile, str]:
    """The file, and its architecture."""
    with naming(str(path)), reading(str(path), "download or convert it again"):
        file = GgufFile(path)
        return file, str(file.require("general.architecture"))
