"""Qwen3.5's MTP layer gives the logits that the `speculators` package gets from the same files. Skipped without it."""

import pytest
import torch

from foredraft.kernels.native.backend import NativeBackend
from tests.candidates.test_mtp import Mtp, check_draft_logits, in_safetensors
from tests.loading.folders import folder_weights
from tests.support import family_model

pytestmark = pytest.mark.slow


class SpeculatorsMtp:
    """Its own deeper steps are for training, and don't attend to the steps before. So each depth is a first step here,
    on the target's features and the layer's own outputs so far."""

    def __init__(self, head):
        self._head, self._outputs = head.eval(), []
        head.mtp_layers[0].register_forward_hook(lambda _, __, output: self._outputs.append(output))

    @torch.no_grad()
    def logits(self, model, tokens, path):
        features = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for depth in range(len(path) + 1):
            with torch.compiler.set_stance("force_eager"):  # the last token is only a label
                [logits], _, _ = self._head(torch.tensor([[*tokens, *path[:depth], 0]]), features)
            features = torch.cat([features, self._outputs.pop()[:, -1:]], 1)
        return logits[0, -1].numpy()


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_logits_are_those_of_speculators(tmp_path, name):
    speculators = pytest.importorskip("speculators.models.mtp")
    converter = pytest.importorskip("speculators.convert.mtp.converter").MTPConverter()
    model, ours, theirs = family_model(name), tmp_path / "model", tmp_path / "converted"
    in_safetensors(model, Mtp(model).state_dict(), ours)
    converter.convert(ours, theirs, str(ours), num_speculative_steps=1, validate=False)
    oracle = SpeculatorsMtp(speculators.MTPDraftModel.from_pretrained(theirs))
    check_draft_logits(model, oracle, NativeBackend.from_weights(folder_weights(ours)))
