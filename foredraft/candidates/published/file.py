"""A published head's config and tensors, checked against each other and against the target."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from foredraft.candidates.head.file import read_config
from foredraft.candidates.published.layout import UNUSED, HeadLayout
from foredraft.candidates.published.tensors import tensors_in, tensors_in_gguf, tensors_of
from foredraft.engine.backend import Backend
from foredraft.engine.capabilities import HasLayerStates, capability
from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.loading.gguf_file import GgufFile

Kind = TypeVar("Kind", bound=HeadLayout)

# Tensors that only training reads, and the RoPE tables that older checkpoints hold.
_UNUSED = (UNUSED, "t2d", "verifier_norm.weight", "verifier_lm_head.weight", "rotary_emb.inv_freq")
_FLOATS, _INTEGERS = ("F64", "F32", "F16", "BF16"), ("I64", "I32")


def config_of(source: Any) -> dict[str, Any]:
    return read_config(source) if isinstance(source, Path) else source.config.to_dict()


class PublishedFile(Generic[Kind]):
    """Opening it checks all but the weights' values. Tensors go by the names in the config's `shapes`."""

    def __init__(self, kind: type[Kind], source: Any) -> None:
        """`source` is the head's folder, its GGUF file, or the head as a transformers model."""
        place = source.path if isinstance(source, GgufFile) else source if isinstance(source, Path) else None
        self._label = f"the {kind.kind} head in {place or 'assistant_model'}"
        with self.named():
            if isinstance(source, GgufFile):
                self.config, tensors = kind(source), tensors_in_gguf(source)
            else:
                self.config = kind(config_of(source))
                tensors = tensors_in(source) if isinstance(source, Path) else tensors_of(source.state_dict())
            self._tensors = {self.config.tensor_name(tensor.key): tensor for tensor in tensors}
            self._check_tensors()
            self.tokens = self._tokens()
            """For each row of its output layer, the target's token."""

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        return self.rows(name, slice(None))

    def rows(self, name: str, rows: slice) -> Tensor:
        return self._tensors[name].read(rows)

    def get(self, name: str) -> Tensor | None:
        return self[name] if name in self._tensors else None

    def layers_in(self, backend: Backend) -> tuple[int, ...]:
        """The layers of a target that it reads. Refuses a target that it doesn't fit."""
        config, (count, hidden) = self.config, capability(backend, HasLayerStates).state_shape()
        advice = "use a head that was trained for this model"
        advice += f", and not for {config.target_name}" if config.target_name else ""
        with self.named():
            if (config.target_hidden, config.vocab_size) != (hidden, backend.vocab_size):
                raise InputError(
                    f"it is for a model of hidden size {config.target_hidden} with {config.vocab_size} tokens, "
                    f"not {hidden} with {backend.vocab_size}; {advice}"
                )
            layers = config.layers(count)
            reads = f"it reads what enters layers {layers}, and the model has {count} layers"
            if list(layers) != sorted(set(layers)) or any(layer > count for layer in layers):
                raise InputError(f"{reads}; {advice}")
            if count in layers:  # it may well be for this model, and the drop-in can leave it to transformers
                raise UnsupportedModelError(
                    f"{reads}; reading the output of the last layer is not supported, so use another head"
                )
        return layers

    @contextmanager
    def named(self) -> Iterator[None]:
        """Makes an error say which head it is about."""
        try:
            yield
        except InputError as error:
            raise error.prefixed(f"cannot use {self._label}") from None

    def _check_tensors(self) -> None:
        config, found = self.config, self._tensors
        shapes = config.shapes(found)
        if foreign := sorted(name for name in found if name not in shapes and not name.endswith(_UNUSED)):
            raise config.refusal(f"the tensor {found[foreign[0]].key}")
        for name, wanted in shapes.items():
            label = config.tensor_label(name)
            if name not in found:
                if config.may_lack(name):
                    continue
                raise InputError(f"it lacks {label}, which its config calls for; download it again")
            _, dtype, shape, _ = found[name]
            if dtype not in (_INTEGERS if name.endswith(("d2t", "token_ordering")) else _FLOATS):
                raise UnsupportedModelError(f"its {label} is of type {dtype}; use a head that isn't quantised")
            if shape != wanted:
                raise InputError(f"its {label} has shape {shape}, where its config calls for {wanted}")

    def _tokens(self) -> Tensor:
        tokens = torch.arange(self.config.draft_vocab_size, device="cpu")
        if "d2t" in self:
            tokens += self["d2t"].cpu()  # offsets, not ids
        if tokens.min() < 0 or tokens.max() >= self.config.vocab_size or len(tokens.unique()) < len(tokens):
            raise InputError(f"its d2t is not offsets to different tokens below {self.config.vocab_size}")
        return tokens
