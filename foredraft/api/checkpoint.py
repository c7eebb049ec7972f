"""Finds a model by name or folder, and reads what it says of itself."""

from __future__ import annotations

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

        name = str(Path(name).expanduser()) if str(name).startswith("~") else str(name)
        with reading(name, "give a Hugging Face model's name, or a folder with a config.json"):
            return cls(name, AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code), trust_remote_code)

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with reading(self.name, "it needs a tokenizer"):
            return AutoTokenizer.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)

    def generation_config(self) -> Any:
        from transformers import GenerationConfig

        try:
            return GenerationConfig.from_pretrained(self.name)
        except OSError:
            return GenerationConfig.from_model_config(self.config)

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
            model = auto.from_pretrained(
                self.name, dtype=dtype, use_safetensors=True, trust_remote_code=self.trust_remote_code
            )
        return model.to(device).eval()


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
