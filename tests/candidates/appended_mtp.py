"""Tiny checkpoints whose MTP layer is numbered after the model's own, and transformers' MTP code as their oracle."""

import copy
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.gguf_files import write_gguf
from tests.loading.folders import edit_config
from tests.support import saved, tiny_llama
from tests.zoo import FAMILIES, ZOO, rope

LAYERS = 2
LAYER = f"model.layers.{LAYERS}."
_GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
_YARN = rope("yarn", factor=4.0, original_max_position_embeddings=32, mscale=1.0, mscale_all_dim=1.0)
SETTINGS = {
    "glm4_moe": FAMILIES["glm4_moe"],
    "glm4_moe/groups": FAMILIES["glm4_moe"] | _GROUPS,
    "deepseek_v3": ZOO["deepseek_v3"][1] | _GROUPS | _YARN,
}


@cache
def _parts(name):
    """A model whose last layer stands for the MTP layer, and that layer's other tensors.

    The copies of the embedding and of the output layer are random, so a reader that used them would be found out.
    """
    model = tiny_llama(name.split("/")[0], **copy.deepcopy(SETTINGS[name]) | {"num_hidden_layers": LAYERS + 1})
    (vocab, hidden), seeded = model.lm_head.weight.shape, torch.Generator().manual_seed(0)
    matrices = {"eh_proj": (hidden, 2 * hidden), "embed_tokens": (vocab, hidden), "shared_head.head": (vocab, hidden)}
    others = {module: 0.15 * torch.randn(shape, generator=seeded) for module, shape in matrices.items()}
    norms = ("enorm", "hnorm", "shared_head.norm")
    return model, others | {module: 1 + 0.3 * torch.randn(hidden, generator=seeded) for module in norms}


def edit_tensors(folder, change):
    file = folder / "model.safetensors"
    save_file(change(load_file(file)), file, {"format": "pt"})


def write_folder(name, folder):
    model, others = _parts(name)
    edit_config(saved(model, folder), num_hidden_layers=LAYERS, num_nextn_predict_layers=1)
    edit_tensors(folder, lambda tensors: tensors | {f"{LAYER}{module}.weight": data for module, data in others.items()})
    return folder


def write_file(name, path):
    model, others = _parts(name)
    tensors = {f"blk.{LAYERS}.nextn.{module.replace('.', '_')}.weight": data.numpy() for module, data in others.items()}
    write_gguf(path, model, metadata={"glm4moe.nextn_predict_layers": 1}, tensors=tensors)
    return path


def from_pretrained(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    # transformers looks for the layer by this pattern, in which its own has the published models' layer counts.
    model._keys_to_ignore_on_load_unexpected = [LAYER.replace(".", r"\.") + ".*"]
    return model


class TransformersMtp:
    """The module that `generate(use_mtp=True)` drafts with. It guesses one token, so deeper ones feed it its output."""

    def __init__(self, model):
        if not hasattr(getattr(transformers.modeling_layers, "MtpModel", None), "from_pretrained"):
            pytest.skip("this release of transformers has no MTP module")
        self._mtp, self._outputs = transformers.modeling_layers.MtpModel.from_pretrained(model).eval(), []
        self._mtp.layers[0].register_forward_hook(lambda _, __, output: self._outputs.append(output))

    @torch.no_grad()
    def logits(self, model, tokens, path):
        features = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states[-1]
        for depth in range(len(path) + 1):
            ids = torch.tensor([[*tokens[1:], *path[:depth]]])
            _, logits, _ = self._mtp(ids, features, None, 1 + torch.arange(ids.shape[1])[None], None)
            features = torch.cat([features, self._outputs.pop()[:, -1:]], 1)
        return logits[0, -1].numpy()
