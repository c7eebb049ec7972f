"""A head on disk: a folder with safetensors, and a versioned config that names its target."""

from __future__ import annotations

import json
import math
from array import array
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from foredraft.candidates.head.matches import KINDS
from foredraft.engine.backend import Backend, Feed
from foredraft.engine.capabilities import HasHiddenStates, HasLayerStates, capability
from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.engine.output import Output
from foredraft.engine.target import Target
from foredraft.files.writing import atomic_write
from foredraft.models.head_cell import FEATURES

FORMAT, VERSION = "foredraft-head", 2
CONFIG, WEIGHTS = "config.json", "head.safetensors"

TEMPERATURE = 0.5
"""A head's scores predict the target's distribution at this temperature."""

_PROBE = (1017, 282, 4391, 30, 198, 504, 2776, 314)  # any tokens would do, but stored heads hold the answer to these
_IDLE = -12.0  # a pointer with this bias changes no guess, but can still learn
_ALIKE = 0.1  # the most that two probes of the same model differ by, as a share of their length
_ALIKE_IN_LOW_BITS = 0.6  # for int8 too, which is also the dtype of a GGUF file of five or six bits


@dataclass(frozen=True)
class Sizes:
    hidden: int
    width: int
    """Of the gated layer."""
    vocabulary: int

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the stored arrays, by name."""
        outputs = self.hidden + 2
        return {
            "mix": (outputs, 3 * self.hidden),
            "gate_up": (2 * self.width, outputs),
            "down": (outputs, self.width),
            "kinds": (KINDS, outputs),
            "bias": (self.vocabulary + 1,),
            "log_gain": (),
            "vocabulary": (self.vocabulary,),
            **dict.fromkeys(["state_mean", "state_scale", "token_mean", "token_scale"], (self.hidden,)),
        } | self.shapes_since_version_2()

    def shapes_since_version_2(self) -> dict[str, tuple[int, ...]]:
        return {
            "middle": (self.hidden + 2, self.hidden),
            "middle_mean": (self.hidden,),
            "middle_gain": (self.hidden,),
            "pointer": (FEATURES + 1, self.width),
            "pointer_bias": (FEATURES + 1,),
        }


def middle_layer(backend: Backend) -> int | None:
    """The layer whose input a head reads, or None if the backend doesn't show it. Stored heads rely on this choice.

    A head that reads it beside the final state guesses better than one that reads the final state alone.
    """
    try:
        layer = 5 * capability(backend, HasLayerStates).state_shape()[0] // 8
        output = _probe(backend, (layer,))
    except UnsupportedModelError:
        return None
    assert output.states_array is not None and output.hidden_array is not None
    return layer if output.states_array.shape[1] == output.hidden_array.shape[1] else None


@dataclass(frozen=True)
class Identity:
    """Tells a model from others by what it computes, since names, files and dtypes change."""

    name: str
    vocab_size: int
    low_bit: bool
    probe: list[float]
    """Its hidden state after a few fixed tokens."""

    @classmethod
    def of(cls, target: Target) -> Identity:
        backend = target.backend
        capability(backend, HasHiddenStates).token_vectors([0], output=True)  # refuses a table that can't be read
        low_bit = str(getattr(backend, "dtype", "")).startswith("int")
        hidden = _probe(backend).hidden_array
        assert hidden is not None
        return cls(target.name, backend.vocab_size, low_bit, [float(f"{x:.4g}") for x in hidden[0].tolist()])

    @classmethod
    def from_json(cls, fields: Any) -> Identity:
        """Raises TypeError if they are not an identity's."""
        identity = cls(**fields)
        array("d", identity.probe)
        return identity

    def matches(self, other: Identity) -> bool:
        if (self.vocab_size, len(self.probe)) != (other.vocab_size, len(other.probe)):
            return False
        tolerance = _ALIKE_IN_LOW_BITS if self.low_bit or other.low_bit else _ALIKE
        return math.dist(self.probe, other.probe) <= tolerance * math.hypot(*self.probe)


def _probe(backend: Backend, layers: tuple[int, ...] = ()) -> Output:
    with backend.lock:
        try:
            cache = backend.open()
        except InputError as error:  # an encoder-decoder model needs a source
            raise UnsupportedModelError("heads are for causal models, not encoder-decoder ones; use auto") from error
        try:
            tokens = [token % backend.vocab_size for token in _PROBE]
            tokens = [token for token in tokens if token not in backend.undraftable][: backend.context_limit]
            return backend.forward([Feed(cache, tokens)], hidden=True, layers=layers)
        finally:
            backend.close(cache)


@dataclass(frozen=True)
class HeadConfig:
    target: Identity
    sizes: Sizes

    def save(self, folder: Path) -> None:
        with atomic_write(folder / CONFIG) as temporary:
            temporary.write_text(json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}) + "\n")

    @classmethod
    def load(cls, folder: Path) -> HeadConfig:
        fields = read_config(folder)
        if fields.get("format") != FORMAT:
            raise UnsupportedModelError(
                f"{folder} holds no draft head that Foredraft reads; "
                "make one with `foredraft train`, or give a published one: EAGLE-3, DFlash or Gemma 4's assistant"
                " (EAGLE-1 and 2 don't load)"
            )
        if fields.get("version") not in (1, VERSION):
            raise InputError(f"{folder} has format version {fields.get('version')!r}; upgrade Foredraft to read it")
        try:
            config = cls(Identity.from_json(fields["target"]), Sizes(**fields["sizes"]))
            sound = all(type(size) is int and 0 < size < 1 << 24 for size in vars(config.sizes).values())
            if sound and len(config.target.probe) == config.sizes.hidden:
                return config
        except (KeyError, TypeError, ValueError):
            pass
        raise InputError(f"{folder / CONFIG} is damaged; restore it, or train a new head")


def require_target(trained_for: Identity, target: Identity, folder: Path) -> None:
    """Refuse any model but the one that the head in `folder` is for."""
    if not trained_for.matches(target):
        ours = repr(target.name) if target.name not in ("", trained_for.name) else "this one"
        raise InputError(
            f"the head in {folder} is for the model {trained_for.name!r}, and {ours} has other weights; "
            "train a head for it into another folder with `foredraft train`"
        )


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    if not path.is_file():
        raise InputError(
            f"there is no draft head in {folder}: it has no {CONFIG}; "
            "make one with `foredraft train`, or download it again"
        )
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InputError(
            f"{path} is truncated or not a JSON object; restore it, download it again, or train a new head"
        )
    return fields


def load_weights(folder: Path, config: HeadConfig) -> dict[str, np.ndarray]:
    path = folder / WEIGHTS
    if not path.is_file():
        raise InputError(f"{folder} has no {WEIGHTS} yet; run `foredraft train` on it again to finish the head")
    try:
        return checked_weights(_read_arrays(path), config)
    except (SafetensorError, ValueError):
        raise InputError(f"{path} is truncated or not this head's weights; restore it, or train a new head") from None


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        return load_file(path)
    except TypeError:  # it was converted to bfloat16, which NumPy lacks
        import safetensors.torch

        return {name: tensor.double().numpy() for name, tensor in safetensors.torch.load_file(path).items()}


def checked_weights(arrays: dict[str, np.ndarray], config: HeadConfig) -> dict[str, np.ndarray]:
    """In float32, but for the vocabulary. Raises ValueError unless they are a sound head of these sizes."""
    if arrays.keys().isdisjoint(config.sizes.shapes_since_version_2()):
        arrays = arrays | _idle_parts(config.sizes)
    if {name: each.shape for name, each in arrays.items()} != config.sizes.shapes():
        raise ValueError("the weights have other shapes")
    known = (arrays["vocabulary"] >= 0) & (arrays["vocabulary"] < config.target.vocab_size)
    if not known.all() or not all(np.isfinite(each).all() for each in arrays.values()):
        raise ValueError("the weights are out of range")
    return {name: each.astype(np.int64 if name == "vocabulary" else np.float32) for name, each in arrays.items()}


def _idle_parts(sizes: Sizes) -> dict[str, np.ndarray]:
    """What a head of version 1 lacks, with values that leave its guesses as they were."""
    parts = {name: np.zeros(shape, np.float32) for name, shape in sizes.shapes_since_version_2().items()}
    parts["pointer_bias"][[0, -1]] = _IDLE, 1.0
    return parts
