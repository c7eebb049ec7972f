"""Finds a model by name, folder or file, and reads what it says of itself."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from foredraft.engine.errors import ForedraftError, InputError, UnsupportedModelError
from foredraft.kernels.native.backend import NativeBackend


@dataclass(frozen=True)
class Checkpoint:
    """A model on the Hugging Face hub or in a folder. Only safetensors weights are ever read."""

    name: str
    config: Any
    trust_remote_code: bool = False
    commit: str | None = None
    """On the hub, the config's commit. Asking for files by it spares a round trip for each cached one."""

    native_only: ClassVar[bool] = False

    @classmethod
    def find(cls, name: str | Path, *, trust_remote_code: bool = False) -> Checkpoint:
        from transformers import AutoConfig

        name = _name_or_path(name)
        if os.path.isfile(name):
            from foredraft.api.gguf_checkpoint import GgufCheckpoint

            return GgufCheckpoint.open(name)
        with reading(name, "give a Hugging Face model's name, or a folder with a config.json"):
            config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
            return cls(name, config, trust_remote_code, _cached_commit(name))

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with reading(self.name, "it needs a tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(
                self.name, revision=self.commit, trust_remote_code=self.trust_remote_code
            )
            # Without tokenizer files, some families get an empty tokenizer instead of an error.
            if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
                raise ValueError("it has no tokenizer files")
        return tokenizer

    def generation_config(self) -> Any:
        from transformers import GenerationConfig

        path = self.file("generation_config.json")
        with reading(self.name, "mend or remove its generation_config.json"):
            if path is None:
                return GenerationConfig.from_model_config(self.config)
            return GenerationConfig.from_pretrained(path.parent)

    def file(self, name: str) -> Path | None:
        """One of its files, downloaded if need be."""
        if Path(self.name).is_dir():
            path = Path(self.name, name)
            return path if path.is_file() else None
        from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError

        with reading(self.name, f"{name} could not be downloaded"):
            if self.commit and try_to_load_from_cache(self.name, name, revision=self.commit) is _CACHED_NO_EXIST:
                return None
            try:
                return Path(hf_hub_download(self.name, name, revision=self.commit))
            except EntryNotFoundError:
                return None

    def native_backend(self, **options: Any) -> NativeBackend:
        """`options` are those of `NativeBackend.from_tensors`."""
        own_code = {"AutoConfig", "AutoModelForCausalLM"} & set(getattr(self.config, "auto_map", ()))
        if own_code and self.trust_remote_code:
            raise UnsupportedModelError("it comes with code of its own")
        return NativeBackend.from_files(self.config, self.file, **options)

    def torch_model(self, dtype: Any = "auto", device: Any = "cpu") -> Any:
        """The transformers model, causal or encoder-decoder."""
        from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

        auto = AutoModelForSeq2SeqLM if self.config.is_encoder_decoder else AutoModelForCausalLM
        with reading(self.name, "it must be a generative model with safetensors weights"):
            model, report = auto.from_pretrained(
                self.name,
                revision=self.commit,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
            )
            if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
                raise ValueError(f"its files lack {len(missing)} of the weights, such as {missing[0]}")
        return model.to(device).eval()


def _cached_commit(name: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    config = None if os.path.isdir(name) else try_to_load_from_cache(name, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None  # the cache has a folder for each commit


def _is_gguf(path: str) -> bool:
    if path.lower().endswith(".gguf"):
        return True
    with reading(path, "check its permissions"), open(path, "rb") as file:  # stores of models name files by hash
        return file.read(4) == b"GGUF"


def _name_or_path(model: Any) -> str:
    """A GGUF file, or what `from_pretrained` takes. Something that can only be a path never goes to the hub."""
    if not isinstance(model, (str, os.PathLike)):
        raise InputError(f"the model must be a name, a folder or a GGUF file, not a {type(model).__name__}")
    name = os.path.expanduser(os.fsdecode(model))
    if not name.strip():
        raise InputError("the model's name is empty; give a Hugging Face model's name, or a folder")
    if os.path.isfile(name):
        if not _is_gguf(name):
            raise InputError(f"the model {name!r} is a file; give the folder that holds config.json, or a GGUF file")
    elif os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            raise InputError(
                f"the folder {name!r} has no config.json; give one that `save_pretrained` wrote, or a GGUF file"
            )
    elif name.lower().endswith(".gguf"):
        raise InputError(f"there is no GGUF file {name!r}; check the path, or download it first")
    elif not isinstance(model, str) or os.path.isabs(name) or name.startswith(".") or name.count("/") > 1:
        raise InputError(f"there is no model folder {name!r}; check the path")
    return name


@contextmanager
def reading(name: str, advice: str) -> Iterator[None]:
    """Turn the many errors of the hub and of transformers' loaders into one line."""
    try:
        yield
    except (ForedraftError, MemoryError):
        raise
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
        raise InputError(f"cannot load model {name!r}: {cause}; {advice}") from error
