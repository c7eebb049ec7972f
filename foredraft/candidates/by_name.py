"""`--draft NAME_OR_FOLDER`: works out from a checkpoint's files what kind of drafter it is."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any

from foredraft.candidates.head.file import CONFIG, FORMAT, read_config
from foredraft.candidates.head.finding import head_drafter
from foredraft.candidates.head.location import has_weights
from foredraft.candidates.model import ModelDrafter
from foredraft.candidates.plugins import check_arguments, is_plugin
from foredraft.candidates.published.kinds import is_published, is_published_gguf
from foredraft.candidates.spec import Part
from foredraft.engine.drafter import CandidateGenerator
from foredraft.files.paths import expanded
from foredraft.loading.errors import naming
from foredraft.loading.gguf_names import is_gguf_name
from foredraft.loading.hub import Folder
from foredraft.loading.model_name import locate


def names_a_checkpoint(name: str) -> bool:
    """Whether a part of a spec is a path or a name on the hub. A bare word is one only if it is on disk."""
    looks_like_one = "/" in name or os.sep in name or is_gguf_name(name) or os.path.exists(name)
    return looks_like_one and not is_plugin("drafter", name)


def drafter_by_name(name: str, /, **arguments: Any) -> CandidateGenerator:
    """What `head:NAME` or `model:NAME` gives, whichever the checkpoint is."""
    folder = expanded(name)
    place = Folder(folder) if has_weights(folder) else locate(name)[1]  # `locate` would prefer a GGUF file to a head
    factory: Any
    if _is_head(name, place):
        kind, factory = "head", partial(head_drafter, place if isinstance(place, Path) else name)
    else:
        kind, factory = "model", partial(ModelDrafter, name)
    check_arguments("drafter", Part(f"{kind}:{name}", {key: repr(value) for key, value in arguments.items()}), factory)
    return factory(**arguments)


def _is_head(name: str, place: Folder | Path) -> bool:
    if isinstance(place, Path):
        return is_published_gguf(place)
    with naming(name):
        path = place.optional_file(CONFIG)
    config = read_config(path.parent) if path else {}
    return config.get("format") == FORMAT or is_published(config)
