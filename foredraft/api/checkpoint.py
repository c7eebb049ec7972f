"""Finds a model by name or folder, and reads what it says of itself."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft.engine.errors import ForedraftError, InputError


@dataclass(frozen=True)
class Checkpoint:
    """A model on the Hugging Face hub or in a folder. Only safetensors weights are ever read."""

    name: str
    config: Any
    trust_remote_code: bool = False

    @classmethod
    def find(cls, name: str | Path, *, trust_remote_code: bool = False) -> Checkpoint:
        from transformers import AutoConfig

        name = _name_or_folder(name)
        with reading(name, "give a Hugging Face model's name, or a folder with a config.json"):
            return cls(name, AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code), trust_remote_code)

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with reading(self.name, "it needs a tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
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
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        with reading(self.name, f"{name} could not be downloaded"):
            try:
                return Path(hf_hub_download(self.name, name))
            except EntryNotFoundError:
                return None

    def torch_model(self, dtype: Any = "auto", device: Any = "cpu") -> Any:
        """The transformers model, causal or encoder-decoder."""
        from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

        auto = AutoModelForSeq2SeqLM if self.config.is_encoder_decoder else AutoModelForCausalLM
        with reading(self.name, "it must be a generative model with safetensors weights"):
            model, report = auto.from_pretrained(
                self.name,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
            )
            if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
                raise ValueError(f"its files lack {len(missing)} of the weights, such as {missing[0]}")
        return model.to(device).eval()


def _name_or_folder(model: Any) -> str:
    """What `from_pretrained` takes. Something that can only be a path never goes to the hub."""
    if not isinstance(model, (str, os.PathLike)):
        raise InputError(f"the model must be a name or a folder, not a {type(model).__name__}")
    name = os.path.expanduser(os.fsdecode(model))
    if not name.strip():
        raise InputError("the model's name is empty; give a Hugging Face model's name, or a folder")
    if os.path.isfile(name):
        raise InputError(f"the model {name!r} is a file; give the folder that holds config.json and the weights")
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            raise InputError(f"the folder {name!r} has no config.json; give one that `save_pretrained` wrote")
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
