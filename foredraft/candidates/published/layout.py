"""What a published head of any kind must say about itself: its tensors, and the target that it fits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from foredraft.engine.errors import UnsupportedModelError, require
from foredraft.models.spec import RmsNorm

EMBEDDING, OUTPUT = "embed_tokens.weight", "lm_head.weight"
UNUSED = "unused"

Shapes = dict[str, list[int]]

_PLAIN = {"hidden_act": "silu", "partial_rotary_factor": 1, "quantization_config": None}


class HeadLayout(ABC):
    kind: ClassVar[str]
    """What errors call such a head."""
    architectures: ClassVar[Collection[str]]
    plain: ClassVar[Mapping[str, Any]]
    """Keys of config.json that would change the network, each with the one value that is supported."""

    vocab_size: int
    """The target's."""
    draft_vocab_size: int
    """How many of the target's tokens it scores."""
    hidden: int
    target_hidden: int
    norm: RmsNorm
    target_name: str | None = None
    """The model that it was trained for, if it says."""

    @abstractmethod
    def __init__(self, source: Any) -> None:
        """`source` is the head's config.json as a dict, or for a layout in GGUF, its `GgufFile`."""

    @abstractmethod
    def layers(self, count: int) -> tuple[int, ...]:
        """The layers whose inputs it reads, if any, in a target of `count` layers."""

    @abstractmethod
    def shapes(self, present: Collection[str]) -> Shapes:
        """Its tensors, given the names of those that its files have."""

    @abstractmethod
    def tensor_name(self, key: str) -> str:
        """What `shapes` calls the tensor that a file has under `key`, or UNUSED."""

    def tensor_label(self, name: str) -> str:
        """What an error calls a tensor of `shapes`."""
        return name

    def may_lack(self, name: str) -> bool:
        """Whether it works without this tensor of `shapes`."""
        return False

    def refusal(self, flaw: str) -> UnsupportedModelError:
        return UnsupportedModelError(f"a layout with {flaw} is not supported; use a plain {self.kind} head")

    def _check_plain(self, settings: dict[str, Any]) -> None:
        names = settings.get("architectures", [])
        require("architectures", names, list, lambda _: True, "a list")
        for name in names:
            if name not in self.architectures:
                raise self.refusal(f"the architecture {name}")
        for key, plain in {**_PLAIN, **self.plain}.items():
            if settings.get(key, plain) != plain:
                raise self.refusal(f"{key}={settings[key]!r:.40}")


def section(config: dict[str, Any], key: str) -> dict[str, Any]:
    part = config.get(key) or {}
    require(key, part, dict, lambda _: True, "a JSON object")
    return part


def merged(*parts: dict[str, Any]) -> dict[str, Any]:
    """Parts of a config.json in one table. Later ones win, and a null counts as absent."""
    return {key: value for part in parts for key, value in part.items() if value is not None}
