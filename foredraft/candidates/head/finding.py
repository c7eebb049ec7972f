"""Finds heads: the one that `head:DIR` names, and those in FOREDRAFT_HEADS, which `auto` looks through."""

from __future__ import annotations

import errno
import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

from foredraft.candidates.head.drafter import HeadDrafter
from foredraft.candidates.head.file import WEIGHTS, Identity, read_config
from foredraft.candidates.head.location import locate_head
from foredraft.candidates.published.kinds import gguf_drafter, is_published, published_drafter
from foredraft.engine.drafter import CandidateGenerator
from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.engine.target import Target
from foredraft.files.paths import cache_folder, expanded

log = logging.getLogger("foredraft")


def head_drafter(name: str | Path, *, dtype: str = "int8") -> CandidateGenerator:
    """The drafter for a head, ours or a published one, in a folder, in a GGUF file or on the Hugging Face hub."""
    path = locate_head(str(name))
    if path.is_file():
        return gguf_drafter(path, dtype)
    if is_published(read_config(path)):
        return published_drafter(path, dtype)
    if dtype != "int8":
        raise InputError(f"only a published head takes a dtype, and {name} holds none; leave out dtype={dtype}")
    return HeadDrafter(path)


def heads_folder() -> Path:
    return expanded(os.environ.get("FOREDRAFT_HEADS") or cache_folder("heads"))


def register_head(folder: Path) -> None:
    """Leave a link to a head where `auto` will look."""
    folder = folder.resolve()
    link = heads_folder() / f"{folder.name[:100]}-{hashlib.sha256(bytes(folder)).hexdigest()[:8]}"
    if str(link).startswith("~"):
        raise FileNotFoundError(errno.ENOENT, "there is no home folder")
    if folder.parent != heads_folder().resolve() and not link.is_symlink():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(folder, target_is_directory=True)


def registered_head(target: Target) -> CandidateGenerator | None:
    """The newest registered head that was trained for this model, bound to it."""
    identity = None
    for folder in _registered():
        try:
            drafter = HeadDrafter(folder)
            trained_for = drafter.config.target
            if trained_for.vocab_size != target.backend.vocab_size:
                continue
            identity = identity or Identity.of(target)
            if trained_for.matches(identity):
                drafter.attach(target)
                log.info("auto drafts with the head in %s", folder.resolve())
                return drafter
        except UnsupportedModelError:
            break
        except (InputError, OSError) as error:
            log.warning("auto passes over a head: %s", error)
    return None


def _registered() -> list[Path]:
    """The registered folders whose weights can be reached, the newest first."""
    saved = {}
    with suppress(OSError):
        for folder in heads_folder().iterdir():
            with suppress(OSError):
                saved[folder] = (folder / WEIGHTS).stat().st_mtime
    return sorted(saved, key=saved.__getitem__, reverse=True)
