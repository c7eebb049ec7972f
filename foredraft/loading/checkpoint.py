"""Finds a model by name, folder or file, and reads its config, tokenizer and weights."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.engine.vocabulary import Vocabulary
from foredraft.loading.errors import naming, reading
from foredraft.loading.gguf_file import GgufFile
from foredraft.loading.gguf_tokens import GgufTokens
from foredraft.loading.gguf_vocabulary import GgufVocabulary
from foredraft.loading.gguf_weights import GgufWeights
from foredraft.loading.hub import CONFIGS, Folder
from foredraft.loading.model_name import locate
from foredraft.loading.safetensors import SafetensorsWeights, stored_tensors
from foredraft.loading.stored import StoredTensor
from foredraft.loading.tokenizer_files import TokenizerFiles
from foredraft.loading.weights import WeightSource
from foredraft.models.config import check_sizes

MERGE_ADVICE = "merge it into its base model with PEFT's `merge_and_unload`, and give the folder where you save that"

_NEEDS_TOKENIZER = "it needs a tokenizer"
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id")
_GGUF_SAMPLING = {  # each setting's key in a GGUF file, and in generation_config.json
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class Checkpoint(ABC):
    """A stored model."""

    name: str

    @staticmethod
    def find(
        model: str | Path, *, revision: str | None = None, subfolder: str | None = None, trust_remote_code: bool = False
    ) -> Checkpoint:
        name, place = locate(model, revision, subfolder)
        if isinstance(place, Path):
            return GgufCheckpoint(name, place)
        has_safetensors = any(fnmatch(file, "model*.safetensors*") for file in place.names())
        if not has_safetensors and place.optional_file("genai_config.json"):
            return GenaiCheckpoint(name, place, trust_remote_code)
        if place.optional_file("config.json") is None:
            raise _no_model_in(name, place)
        return FolderCheckpoint(name, place, trust_remote_code)

    @staticmethod
    def from_options(model: str | Path, options: Mapping[str, Any]) -> Checkpoint:
        """The one that `foredraft.load(model, **options)` would load."""
        keys = ("revision", "subfolder", "trust_remote_code")
        return Checkpoint.find(model, **{key: options[key] for key in keys if key in options})

    @abstractmethod
    def weights(self) -> WeightSource:
        """For the native backend. Raises `UnsupportedModelError` if the model has no `ModelSpec`."""

    @abstractmethod
    def vocabulary_builder(self) -> Callable[[], Vocabulary]:
        """Find the tokenizer's files, and give the rest of the work, which may run on another thread."""

    @abstractmethod
    def generation_config(self) -> dict[str, Any]:
        """The model's settings for generating, such as `eos_token_id`, as generation_config.json has them."""

    def vocabulary(self) -> Vocabulary:
        return self.vocabulary_builder()()


class FolderCheckpoint(Checkpoint):
    """A model as transformers saves it, on the hub or in a folder. Only safetensors weights are ever read."""

    onnx_file: str | None = None
    """The model's ONNX export, if that is all it has."""

    def __init__(self, name: str, folder: Folder, trust_remote_code: bool = False) -> None:
        self.name, self.folder, self.trust_remote_code = name, folder, trust_remote_code
        self.config = self._read_json("config.json", "mend its config.json") or {}
        """The contents of config.json."""
        with naming(name):
            check_sizes(self.config)

    @cached_property
    def transformers_config(self) -> Any:
        from transformers import AutoConfig

        with reading(self.name, "give a Hugging Face model's name, or a folder with a config.json"):
            return AutoConfig.from_pretrained(self.name, **self.transformers_options())

    def transformers_options(self) -> dict[str, Any]:
        """The arguments with which `from_pretrained` reads this commit, and keeps off the network if it can."""
        is_whole = self.folder.is_local and not self.trust_remote_code  # a model's own code may not be cached yet
        is_whole = is_whole and self.folder.optional_file("adapter_config.json") is None  # nor an adapter's weights
        return {
            "revision": self.folder.commit,
            "subfolder": self.folder.subfolder,
            "trust_remote_code": self.trust_remote_code,
            "local_files_only": is_whole,
        }

    def weights(self) -> WeightSource:
        if self._runs_own_code("AutoConfig", "AutoModelForCausalLM"):
            raise UnsupportedModelError("it comes with code of its own")
        with naming(self.name, unless=(UnsupportedModelError,)):  # that one is a reason to try another backend
            return SafetensorsWeights(self.config, self._weights_file)

    def tensors(self) -> dict[str, StoredTensor]:
        """Where each tensor lies in its files, whatever the model's family."""
        return stored_tensors(self._weights_file)

    def vocabulary_builder(self) -> Callable[[], Vocabulary]:
        with reading(self.name, _NEEDS_TOKENIZER):
            files = (
                None if self._runs_own_code("AutoConfig") else TokenizerFiles.read(self.name, self.config, self.folder)
            )
            if files is None:  # done here and now, since two threads can't safely import transformers together
                vocabulary = Vocabulary(self._auto_tokenizer())
                return lambda: vocabulary
        return reading(self.name, _NEEDS_TOKENIZER)(files.vocabulary)

    def generation_config(self) -> dict[str, Any]:
        stored = self._read_json("generation_config.json", "mend or remove its generation_config.json")
        if stored is not None:
            return stored
        config = self.config
        if isinstance(text := config.get("text_config"), dict):  # beside a vision tower, the ids may be only there
            config = text | {key: value for key, value in config.items() if value is not None}
        if "eos_token_id" in config and not config.get("is_encoder_decoder"):
            return {key: config[key] for key in _TOKEN_IDS if key in config}
        from transformers import GenerationConfig  # it knows each model type's defaults

        return GenerationConfig.from_model_config(self.transformers_config).to_diff_dict()

    def _auto_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        options = self.transformers_options()
        options["local_files_only"] &= self.folder.optional_file("tokenizer.json") is not None
        tokenizer = AutoTokenizer.from_pretrained(self.name, **options)
        # Without tokenizer files, some families get an empty tokenizer instead of an error.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise ValueError("it has no tokenizer files")
        return tokenizer

    def _weights_file(self, name: str) -> Path | None:
        return self.folder.optional_file(name) if name == "adapter_config.json" else self.folder.file(name)

    def _runs_own_code(self, *classes: str) -> bool:
        return self.trust_remote_code and any(name in self.config.get("auto_map", ()) for name in classes)

    def _read_json(self, name: str, advice: str) -> dict[str, Any] | None:
        if (path := self.folder.optional_file(name)) is None:
            return None
        with reading(self.name, advice):
            contents = json.loads(path.read_bytes())
            if not isinstance(contents, dict):
                raise ValueError(f"its {name} holds no JSON object")
        return contents


class GenaiCheckpoint(FolderCheckpoint):
    """An export for onnxruntime-genai. Its genai_config.json takes the place of config.json."""

    def __init__(self, name: str, folder: Folder, trust_remote_code: bool = False) -> None:
        super().__init__(name, folder, trust_remote_code)
        advice = "its genai_config.json must describe one decoder file"
        with reading(name, advice):
            self._model = model = (self._read_json("genai_config.json", advice) or {})["model"]
            decoder = model["decoder"]
            self.onnx_file = decoder["filename"]
            self._sizes = {
                "vocab_size": model["vocab_size"],
                "max_position_embeddings": model["context_length"],
                "num_key_value_heads": decoder["num_key_value_heads"],
                "head_dim": decoder["head_size"],
            }

    @cached_property
    def transformers_config(self) -> Any:
        from transformers import PreTrainedConfig

        return PreTrainedConfig(is_encoder_decoder="encoder" in self._model, **self._sizes)

    def generation_config(self) -> dict[str, Any]:
        return {key: self._model[key] for key in _TOKEN_IDS if key in self._model}


class GgufCheckpoint(Checkpoint):
    """A GGUF file, which holds a model's settings, tokenizer and weights. Only the native backend runs one."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        with self._reading():
            self._file = GgufFile(path)
            self._weights = GgufWeights(self._file)

    def weights(self) -> WeightSource:
        return self._weights

    def vocabulary_builder(self) -> Callable[[], Vocabulary]:
        return self._reading()(lambda: GgufVocabulary(self._file, self._tokens))

    def generation_config(self) -> dict[str, Any]:
        with self._reading():
            stored = {name: self._file.metadata.get(f"general.sampling.{key}") for key, name in _GGUF_SAMPLING.items()}
            sampling = {name: value for name, value in stored.items() if value is not None}
            return {"eos_token_id": sorted(self._tokens.end_tokens), **sampling}

    @cached_property
    def _tokens(self) -> GgufTokens:
        return GgufTokens(self._file)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with naming(self.name), reading(self.name, "download or convert it again"):
            yield


def _no_model_in(name: str, folder: Folder) -> InputError:
    if folder.optional_file("adapter_config.json"):
        return InputError(f"cannot load model {name!r}: it is only an adapter; {MERGE_ADVICE}")
    inside = sorted({place for place, _, file in (each.rpartition("/") for each in folder.names()) if file in CONFIGS})
    advice = "give one that `save_pretrained` wrote, or a GGUF file"
    if inside:
        advice = f"give one of {', '.join(inside)} as the subfolder (--subfolder)"
    return InputError(f"the folder {'/'.join(filter(None, [name, folder.subfolder]))!r} has no config.json; {advice}")
