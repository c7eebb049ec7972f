"""Tells the kinds of published head apart, without importing torch."""

from __future__ import annotations

from typing import Any

from foredraft.candidates.published.assistant_config import is_assistant
from foredraft.candidates.published.dflash_config import is_dflash
from foredraft.candidates.published.eagle3_config import is_eagle3
from foredraft.engine.drafter import CandidateGenerator


def is_published(config: dict[str, Any]) -> bool:
    """Whether a config.json is that of a kind of head that others train."""
    return is_assistant(config) or is_dflash(config) or is_eagle3(config)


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
