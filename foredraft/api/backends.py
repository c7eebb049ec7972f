"""Chooses the backend for a model, and says why it isn't a faster one."""

from __future__ import annotations

import logging
import threading
import weakref
from typing import Any

import torch

from foredraft.api.checkpoint import Checkpoint
from foredraft.engine.backend import Backend
from foredraft.engine.drafter import Target
from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.engine.sampler import require_count
from foredraft.kernels.native.backend import NativeBackend
from foredraft.kernels.transformers.backend import TransformersBackend

BACKENDS = ("auto", "native", "transformers")
DTYPES = ("auto", "float32", "bfloat16", "float16", "int8", "int4")

log = logging.getLogger("foredraft")

_kept: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
_kept_lock = threading.RLock()


def load_backend(
    checkpoint: Checkpoint,
    backend: str = "auto",
    *,
    device: str = "cpu",
    dtype: str = "auto",
    threads: int | None = None,
    progress: bool = False,
) -> tuple[Backend, str | None]:
    """The backend for a checkpoint, and why `auto` passed over the native one, if it did."""
    _choice("backend", backend, BACKENDS)
    _choice("dtype", dtype, DTYPES)
    if threads is not None:
        require_count("threads", threads, 1)
    reason = None
    if backend in ("auto", "native"):
        try:
            if device != "cpu":
                raise UnsupportedModelError(f"the device is {device}")
            native = NativeBackend.from_files(checkpoint.config, checkpoint.file, threads=threads, progress=progress)
            return (native.low_bit_copy(dtype) if dtype.startswith("int") else native), None
        except UnsupportedModelError as error:
            reason = _passed_over(checkpoint.name, error, insist=backend == "native" or dtype.startswith("int"))
    if dtype.startswith("int"):
        raise InputError(f"dtype {dtype} needs the native backend, not {backend}")
    if threads is not None:
        torch.set_num_threads(threads)
    # On a CPU, 16-bit arithmetic is seldom faster, and its text would depend on the drafter.
    torch_dtype = "float32" if dtype == "auto" and device == "cpu" else dtype
    return TransformersBackend(checkpoint.torch_model(torch_dtype, device)), reason


def backend_for(model: Any, backend: str = "auto") -> tuple[Backend, str | None]:
    """The same for a transformers model in memory. The native backend packs a copy of its weights."""
    _choice("backend", backend, BACKENDS)
    reason = None
    if backend in ("auto", "native"):
        try:
            return NativeBackend.from_model(model), None
        except UnsupportedModelError as error:
            reason = _passed_over(type(model).__name__, error, insist=backend == "native")
    return TransformersBackend(model), reason


def cached_backend(model: Any, backend: str = "auto") -> tuple[Backend, str | None]:
    """`backend_for`, kept between calls and freed with the model, which the caller must hold."""
    _choice("backend", backend, BACKENDS)
    with _kept_lock:
        kept, reason = _kept.setdefault(model, {}), None
        if backend in ("auto", "native"):
            try:
                if "native" in kept:
                    NativeBackend.check_model(model)
                    if not kept["native"].is_current(model):
                        del kept["native"]
                if "native" not in kept:
                    kept["native"] = NativeBackend.from_model(model)
                return kept["native"], None
            except UnsupportedModelError as error:
                reason = _passed_over(type(model).__name__, error, insist=backend == "native")
        if "transformers" not in kept:
            kept["transformers"] = TransformersBackend(weakref.proxy(model))
        return kept["transformers"], reason


def as_target(
    backend: Backend, tokenizer: Any = None, name: str = "", *, device: str = "cpu", threads: int | None = None
) -> Target:
    """What a drafter is bound to. Draft models load onto `device`."""

    def load(other: str) -> Target:
        checkpoint = Checkpoint.find(other)
        return Target(load_backend(checkpoint, device=device, threads=threads)[0], checkpoint.tokenizer(), other)

    return Target(backend, tokenizer, name, load)


def _passed_over(name: str, error: UnsupportedModelError, *, insist: bool) -> str:
    if insist:
        raise UnsupportedModelError(f"the native backend can't run {name}: {error}") from error
    log.info("%s doesn't run on the native backend: %s", name, error)
    return str(error)


def _choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"unknown {option} {value!r}; choose from {', '.join(choices)}")
