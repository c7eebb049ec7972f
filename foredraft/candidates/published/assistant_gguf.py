"""Gemma 4's assistant as llama.cpp's converter writes it: in a GGUF file of its own."""

from __future__ import annotations

from foredraft.candidates.published.assistant_config import AssistantLayout
from foredraft.candidates.published.layout import OUTPUT, UNUSED
from foredraft.engine.errors import InputError
from foredraft.loading.gguf_file import GgufFile
from foredraft.models.families import gemma4_text
from foredraft.models.metadata import Metadata

ARCHITECTURE = "gemma4-assistant"

_EMBEDDING = "token_embd.weight"
# GGUF's names, and those of transformers' checkpoint.
_NAMES = {
    _EMBEDDING: OUTPUT,
    "output_norm.weight": "norm.weight",
    "nextn.pre_projection.weight": "pre_projection.weight",
    "nextn.post_projection.weight": "post_projection.weight",
    "rope_freqs.weight": UNUSED,  # it is read with the metadata
    # The converter leaves the clusters out. If a file has them, it doesn't say how many to score.
    "masked_embd_centroids.weight": UNUSED,
    "masked_embd_ordering": UNUSED,
}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm.weight",
    "attn_q": "self_attn.q_proj.weight",
    "attn_q_norm": "self_attn.q_norm.weight",
    "attn_output": "self_attn.o_proj.weight",
    "post_attention_norm": "post_attention_layernorm.weight",
    "ffn_norm": "pre_feedforward_layernorm.weight",
    "ffn_gate": "mlp.gate_proj.weight",
    "ffn_up": "mlp.up_proj.weight",
    "ffn_down": "mlp.down_proj.weight",
    "post_ffw_norm": "post_feedforward_layernorm.weight",
    "layer_output_scale": "layer_scalar",
}


class GgufAssistant(AssistantLayout):
    def __init__(self, file: GgufFile) -> None:
        shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
        for needed in (_EMBEDDING, "rope_freqs.weight"):
            if needed not in shapes:
                raise InputError(f"it lacks {needed}; download or convert it again")
        # These two count all its layers, which would leave none for a description of them as a Gemma 4 model.
        as_a_model = {f"{ARCHITECTURE}.{key}": 0 for key in ("nextn_predict_layers", "attention.shared_kv_layers")}
        metadata = Metadata(file.metadata | as_a_model, {}, shapes, lambda name: file.tensors[name].read().floats())
        super().__init__(gemma4_text.from_metadata(metadata), metadata.count("embedding_length_out"))
        self._names = _NAMES | {
            f"blk.{index}.{key}.weight": f"layers.{index}.{name}"
            for index in range(metadata.layer_count)
            for key, name in _LAYER_NAMES.items()
        }

    def tensor_name(self, key: str) -> str:
        return self._names.get(key, key)

    def tensor_label(self, name: str) -> str:
        return next(key for key, each in self._names.items() if each == name)
