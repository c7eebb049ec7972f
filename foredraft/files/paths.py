"""Paths as users type them."""

import os
from pathlib import Path


def expanded(path: str | Path) -> Path:
    """With a leading ~ as the home folder. Where there is none, as in `~draft.txt`, `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))
