"""Loads a stored model onto the fastest backend that can run it, and says why it isn't a faster one.

Nothing here imports torch or transformers until the native backend has been passed over: they take seconds.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from foredraft.api.backend_names import BACKENDS, DTYPES, check_choice, passed_over
from foredraft.api.devices import find_device, is_cpu
from foredraft.engine.backend import Backend
from foredraft.engine.errors import InputError, UnsupportedModelError, require_count
from foredraft.engine.target import Target
from foredraft.kernels.native.backend import NativeBackend
from foredraft.loading.checkpoint import Checkpoint, FolderCheckpoint


@dataclass(frozen=True)
class LoadedModel:
    """What an engine needs of a stored model."""

    target: Target
    generation_config: dict[str, Any]
    encoder_decoder: bool
    backend_reason: str | None
    """Why `backend="auto"` passed over the native or the static backend."""


def load_model(
    model: str | Path,
    backend: str = "auto",
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    device: str = "cpu",
    dtype: str = "auto",
    threads: int | None = None,
    trust_remote_code: bool = False,
    progress: bool = False,
) -> LoadedModel:
    """Load a model from the Hugging Face hub, a folder or a GGUF file."""
    _check_options(backend, device, dtype, threads)  # before anything is downloaded
    checkpoint = Checkpoint.find(model, revision=revision, subfolder=subfolder, trust_remote_code=trust_remote_code)
    build_vocabulary, settings = checkpoint.vocabulary_builder(), checkpoint.generation_config()
    with ThreadPoolExecutor(1) as pool:  # the tokenizer is built while the weights are packed
        building = pool.submit(build_vocabulary)
        chosen, reason = load_backend(
            checkpoint, backend, device=device, dtype=dtype, threads=threads, progress=progress
        )
    target = as_target(
        chosen, building.result(), checkpoint.name, device=device, threads=threads, trust_remote_code=trust_remote_code
    )
    return LoadedModel(target, settings, _is_encoder_decoder(checkpoint, chosen), reason)


def as_target(
    backend: Backend,
    tokenizer: Any = None,
    name: str = "",
    *,
    device: str = "cpu",
    threads: int | None = None,
    trust_remote_code: bool = False,
) -> Target:
    """What a drafter is bound to. `tokenizer` may be a `Vocabulary`. The other settings are for draft models."""
    load = partial(load_model, device=device, threads=threads, trust_remote_code=trust_remote_code)
    if not is_cpu(device) and (dtype := getattr(backend, "dtype", None)):  # on a device they take the target's dtype
        load = partial(load, dtype=str(dtype).removeprefix("torch."))
    return Target(backend, tokenizer, name, lambda other: load(other).target)


def load_backend(
    checkpoint: Checkpoint,
    backend: str = "auto",
    *,
    device: str = "cpu",
    dtype: str = "auto",
    threads: int | None = None,
    progress: bool = False,
) -> tuple[Backend, str | None]:
    """The backend for a checkpoint, and why `auto` passed over the device's tuned one, if it did."""
    _check_options(backend, device, dtype, threads)
    if isinstance(checkpoint, FolderCheckpoint) and checkpoint.onnx_file:
        if backend not in ("auto", "onnx"):
            raise UnsupportedModelError(
                f"the {backend} backend can't run {checkpoint.name}: only the onnx one reads it"
            )
        backend = "onnx"
    low_bit, is_gguf, reason = dtype.startswith("int"), not isinstance(checkpoint, FolderCheckpoint), None
    needs_native = backend == "native" or (backend == "auto" and (low_bit or is_gguf))
    if needs_native or (backend == "auto" and is_cpu(device)):
        try:
            if not is_cpu(device):
                raise UnsupportedModelError(f"the device is {find_device(device)}")
            return NativeBackend.from_weights(
                checkpoint.weights(), dtype=dtype, threads=threads, progress=progress
            ), None
        except UnsupportedModelError as error:
            backend, reason = "transformers", passed_over("native", checkpoint.name, error, insist=needs_native)
    if not isinstance(checkpoint, FolderCheckpoint):
        raise UnsupportedModelError(
            f"the {backend} backend can't run {checkpoint.name}: only the native one reads GGUF"
        )
    if backend == "onnx":
        from foredraft.kernels.external.onnx_files import load_onnx

        config, file = checkpoint.transformers_config, checkpoint.folder.file
        return load_onnx(config, file, find_device(device), dtype, threads, checkpoint.onnx_file), None
    if low_bit:
        raise InputError(f"dtype {dtype} needs the native backend, not {backend}")
    chosen, later_reason = _torch_backend(checkpoint, backend, device, dtype, threads)
    return chosen, reason or later_reason


def _torch_backend(
    checkpoint: FolderCheckpoint, backend: str, device: str, dtype: str, threads: int | None
) -> tuple[Backend, str | None]:
    import torch

    from foredraft.api.model_backends import backend_for
    from foredraft.kernels.static.backend import StaticBackend
    from foredraft.kernels.transformers.backend import TransformersBackend
    from foredraft.loading.transformers_model import fitting_in_memory, load_transformers_model

    if threads is not None:
        torch.set_num_threads(threads)
    if dtype == "auto" and is_cpu(device):
        dtype = "float32"  # on a CPU, 16-bit arithmetic is seldom faster, and its text would depend on the drafter
    place = find_device(device)
    with fitting_in_memory(checkpoint.name, place):
        chosen, reason = backend_for(load_transformers_model(checkpoint, dtype, place), backend)
        if isinstance(chosen, StaticBackend):
            chosen.warm_up()
    if isinstance(chosen, TransformersBackend):
        chosen.checkpoint_files = checkpoint
    return chosen, reason


def _check_options(backend: str, device: str, dtype: str, threads: int | None) -> None:
    check_choice("backend", backend, BACKENDS)
    check_choice("dtype", dtype, DTYPES)
    if threads is not None:
        require_count("threads", threads, 1)
    if not is_cpu(device):
        find_device(device)


def _is_encoder_decoder(checkpoint: Checkpoint, backend: Backend) -> bool:
    if isinstance(backend, NativeBackend) or not isinstance(checkpoint, FolderCheckpoint):
        return False
    return checkpoint.transformers_config.is_encoder_decoder
