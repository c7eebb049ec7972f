"""A model in a GGUF file, which holds its config, its tokenizer and its weights."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foredraft.api.checkpoint import Checkpoint, reading
from foredraft.api.gguf_tokenizer import end_tokens, gguf_tokenizer
from foredraft.engine.errors import UnsupportedModelError
from foredraft.kernels.native.backend import NativeBackend
from foredraft.kernels.native.gguf_file import GgufFile
from foredraft.kernels.native.gguf_model import GgufModel


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    model: GgufModel = field(kw_only=True)

    native_only = True

    @classmethod
    def open(cls, name: str) -> GgufCheckpoint:
        with _reading(name):
            model = GgufModel(GgufFile(name))
        return cls(name, model.config, model=model)

    def tokenizer(self) -> Any:
        with _reading(self.name):
            return gguf_tokenizer(self.model.file)

    def generation_config(self) -> Any:
        from transformers import GenerationConfig

        with _reading(self.name):
            return GenerationConfig(eos_token_id=end_tokens(self.model.file))

    def file(self, name: str) -> Path | None:
        return None

    def native_backend(self, **options: Any) -> NativeBackend:
        if converted := self.model.file.converted_types:
            logging.getLogger("foredraft").info("%s: %s weights are rounded to int8", self.name, ", ".join(converted))
        return NativeBackend.from_tensors(self.model.shape, self.model, **options)

    def torch_model(self, dtype: Any = "auto", device: Any = "cpu") -> Any:
        raise UnsupportedModelError(f"{self.name} is a GGUF file, which only the native backend runs")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        with reading(name, "download or convert it again"):
            yield
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"cannot load model {name!r}: {error}") from None
