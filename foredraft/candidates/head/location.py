"""From a head's name, as a user gives it, to its folder or its GGUF file."""

from __future__ import annotations

import re
from pathlib import Path

from foredraft.engine.errors import InputError
from foredraft.files.paths import expanded
from foredraft.loading.gguf_names import is_gguf_name
from foredraft.loading.model_name import locate

_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"


def locate_head(name: str) -> Path:
    """A head on the Hugging Face hub is downloaded. GGUF files are named and chosen as those of models are."""
    folder = expanded(name)
    if not folder.is_dir():
        if folder.is_file() or is_gguf_name(name) or _names_a_quantisation(name):
            return _gguf(name) or folder
        if not re.fullmatch(_REPOSITORY, name) or folder.parent.is_dir():  # a mistyped path never goes to the hub
            return folder
        folder = _download(name)
    return folder if has_weights(folder) else _gguf(name) or folder


def has_weights(folder: Path) -> bool:
    """Whether a folder has weights other than GGUF, which a head prefers."""
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def _gguf(name: str) -> Path | None:
    place = locate(name)[1]
    return place if isinstance(place, Path) else None


def _names_a_quantisation(name: str) -> bool:
    """As in owner/repository:Q8_0, or folder:Q8_0."""
    where, colon, _ = name.rpartition(":")
    return bool(colon and where) and (bool(re.fullmatch(_REPOSITORY, where)) or expanded(where).is_dir())


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="training/*"))
        if not any(folder.glob("*.safetensors")):
            folder = Path(snapshot_download(name, allow_patterns=["*.json", "pytorch_model*.bin"]))
        return folder
    except Exception as error:  # the hub's are of many kinds
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"there is no head folder {name!r}, and the Hugging Face hub gave none: {cause}") from error
