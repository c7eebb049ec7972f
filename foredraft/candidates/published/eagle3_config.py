"""What the config.json of a published EAGLE-3 head says, in the spellings of its authors, SpecForge and Speculators."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from foredraft.candidates.published.layout import Shapes, section
from foredraft.candidates.published.llama_config import LlamaHeadConfig, are_different_layers
from foredraft.engine.errors import require

_ARCHITECTURES = (
    "LlamaForCausalLM",
    "LlamaForCausalLMEagle3",
    "Eagle3LlamaForCausalLM",
    "Eagle3Speculator",
    "Eagle3DraftModel",
)
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_PLAIN = {
    "num_hidden_layers": 1,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_drafting": False,
    "logit_scale": 1,
}


def is_eagle3(config: dict[str, Any]) -> bool:
    """Whether a config.json is that of an EAGLE-3 head, of a layout that loads or not."""
    # The authors' own are called LlamaForCausalLM, and differ from EAGLE-2's only by the draft vocabulary.
    names = f"{config.get('architectures')} {config.get('speculators_model_type')}"
    return "eagle3" in names.lower() or "draft_vocab_size" in config


class Eagle3Config(LlamaHeadConfig):
    kind, architectures, plain = "EAGLE-3", _ARCHITECTURES, _PLAIN

    def __init__(self, config: dict[str, Any]) -> None:
        eagle = section(config, "eagle_config")
        super().__init__(config, {key: value for key, value in eagle.items() if config.get(key) is None})
        for key, value in self.values.items():
            if key.endswith("layer_ids") and key != _LAYER_IDS and value is not None:
                raise self.refusal(key)
        self.named_layers = _named_layers(config.get(_LAYER_IDS), eagle.get(_LAYER_IDS))
        self.norm_before_residual = bool(self.get("norm_before_residual", bool(self.nested)))  # as vLLM reads it
        self.norm_before_fc = self.flag("norm_before_fc")
        """Whether one norm takes the target's three states, side by side."""
        self.fc_norm = self.flag("fc_norm")
        """Whether each of those states has a norm of its own. This and the next are EAGLE 3.1."""
        self.norm_output = self.flag("norm_output")
        """Whether a guess's feature is the layer's output after the final norm, rather than before it."""

    def layers(self, count: int) -> tuple[int, ...]:
        return self.named_layers or (2, count // 2, count - 3)

    def tensor_name(self, key: str) -> str:
        return key.removeprefix("midlayer.").removeprefix("layers.0.")

    def shapes(self, present: Collection[str]) -> Shapes:
        qk_norm = self.nested.get("model_type") == "qwen3" or "self_attn.q_norm.weight" in present
        shapes = self._end_shapes(3) | self._layer_shapes(2 * self.hidden, qk_norm=qk_norm)
        shapes["hidden_norm.weight"] = [self.hidden]
        if self.norm_before_fc:
            shapes["input_norm.weight"] = [3 * self.target_hidden]
        if self.fc_norm:
            shapes |= {f"fc_norm.{index}.weight": [self.target_hidden] for index in range(3)}
        return shapes


def _named_layers(outer: Any, nested: Any) -> tuple[int, ...] | None:
    """The layers whose inputs are read, from the ids at the top of a config or from those in its `eagle_config`.

    The first kind, vLLM's, name those layers. The second kind, SpecForge's, name the layers before them, and usually
    start at 1. If they start at 2, which is vLLM's usual first layer, they are taken to be of the first kind.
    """
    if not (ids := nested or outer):
        return None
    require(_LAYER_IDS, ids, list, lambda ids: len(ids) == 3 and are_different_layers(ids), "three different layers")
    shift = 1 if nested and min(ids) != 2 else 0
    return tuple(sorted(each + shift for each in ids))
