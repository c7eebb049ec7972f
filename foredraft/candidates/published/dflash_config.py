"""What the config.json of a DFlash head says, in the spellings of its authors, Speculators and transformers."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from foredraft.candidates.published.layout import Shapes, section
from foredraft.candidates.published.llama_config import LlamaHeadConfig, are_different_layers
from foredraft.engine.errors import InputError, require

_IN_TRANSFORMERS = "muse_glimmer_assistant"
_ARCHITECTURES = ("DFlashDraftModel", "DFlashSpeculator", "MuseGlimmerAssistantModel")
_PLAIN = {"speculators_model_type": "dflash", "projector_type": None, "shift_label": False, "attention_mode": "gqa"}
_RENAMED = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}
_LARGEST_BLOCK = 256


def is_dflash(config: dict[str, Any]) -> bool:
    """Whether a config.json is that of a DFlash head, or of one of its successors, which don't load."""
    names = f"{config.get('architectures')} {config.get('speculators_model_type')}"
    has_its_keys = "dflash_config" in config or "aux_hidden_state_layer_ids" in config
    return has_its_keys or "dflash" in names.lower() or config.get("model_type") == _IN_TRANSFORMERS


class DFlashConfig(LlamaHeadConfig):
    kind, architectures, plain = "DFlash", _ARCHITECTURES, _PLAIN

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config, section(config, "dflash_config"))
        self.block_size = self.count("block_size", 8 if self.nested else 16, least=2, most=_LARGEST_BLOCK)
        self.mask_token = self.count("mask_token_id", least=0, most=self.vocab_size - 1)
        self.first_guess = 0 if self.flag("sample_from_anchor") else 1
        """The row of a block that guesses the token after the root. The later rows guess the tokens after that."""
        self.embedding_scale = self.number("input_embedding_scale", 1)
        self.logit_scale = self.number("output_multiplier", 1)
        self.logit_cap = self.soft_cap("final_logit_softcapping")
        self._named_layers = self._layer_ids("aux_hidden_state_layer_ids", 0) or self._layer_ids("target_layer_ids", 1)
        self._target_layers = self.count("num_target_layers", 0, least=0)

        # The authors, Speculators and transformers each have their own rule for what a row of the block attends to.
        self.window_ends_at_root = bool(self.nested)
        """Whether all of a block's rows see the same window of the context. If not, each has its own, both ways."""
        self.causal = [window > 0 for window in self.windows]
        """For each layer, whether a row is kept from the block's later rows."""
        if self.nested:
            self.causal = [each and not self.flag("sliding_window_non_causal") for each in self.causal]
        elif self.get("model_type") == _IN_TRANSFORMERS:  # its window doesn't count the row itself
            self.causal, self.windows = [False] * self.layer_count, [each and each + 1 for each in self.windows]
        elif self.get("is_causal") is not None:
            self.causal = [self.flag("is_causal")] * self.layer_count

    def layers(self, count: int) -> tuple[int, ...]:
        """Unless it names them, it reads as many as it has itself, spread evenly."""
        if self._target_layers not in (0, count):
            raise InputError(
                f"it is for a model of {self._target_layers} layers, not {count}; "
                "use a head that was trained for this model"
            )
        if self._named_layers:
            return self._named_layers
        if self.layer_count == 1:
            return (count // 2 + 1,)
        return tuple(round(1 + index * (count - 4) / (self.layer_count - 1)) + 1 for index in range(self.layer_count))

    def tensor_name(self, key: str) -> str:
        return _RENAMED.get(key, key)

    def shapes(self, present: Collection[str]) -> Shapes:
        shapes = self._end_shapes(len(self._named_layers) or self.layer_count) | {"hidden_norm.weight": [self.hidden]}
        layer = self._layer_shapes(self.hidden, qk_norm=True)
        return shapes | {f"layers.{index}.{name}": layer[name] for index in range(self.layer_count) for name in layer}

    def _layer_ids(self, key: str, shift: int) -> tuple[int, ...]:
        """`shift` is 1 for ids that name the layers whose outputs are read, and 0 for those whose inputs are."""
        ids = self.get(key, [])
        require(
            self.label(key), ids, list, lambda ids: are_different_layers(ids) and ids == sorted(ids), "rising layers"
        )
        return tuple(each + shift for each in ids)
