"""Heads that the `speculators` package makes and saves give its own logits. Skipped without it."""

import pytest
import torch

from foredraft.kernels.native.backend import NativeBackend
from tests.candidates.published.eagle3 import target
from tests.candidates.published.oracles import layer_config, randomised, states_entering
from tests.candidates.published.test_eagle3 import PROMPTS, Watched, plain, run

pytestmark = pytest.mark.slow

LAYERS = [1, 3, 7]
WINDOW = {"layer_types": ["sliding_attention"], "sliding_window": 5, "use_sliding_window": True}


@pytest.mark.parametrize(
    ("model_type", "layer", "settings"),
    [
        ("llama", {}, {}),
        ("llama", WINDOW, {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True}),
        ("qwen3", WINDOW, {"fc_norm": True, "norm_output": True}),
    ],
)
def test_logits_are_those_of_speculators(tmp_path, model_type, layer, settings):
    eagle3 = pytest.importorskip("speculators.models.eagle3")
    config = eagle3.Eagle3SpeculatorConfig(
        transformer_layer_config=layer_config(model_type, num_hidden_layers=1, **layer),
        draft_vocab_size=100,
        eagle_aux_hidden_state_layer_ids=LAYERS,
        **settings,
    )
    head, named = randomised(eagle3.Eagle3DraftModel, config, tmp_path)
    drafter = Watched(tmp_path, [plain(prompt) for prompt in PROMPTS], "auto")
    run(NativeBackend.from_model(target()), drafter)
    assert max(len(path) for (_, path), _ in drafter.rows) == 3

    steps = []
    head.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits[0]))
    for (tokens, path), logits in drafter.rows:
        # Its step d at the root's row reads the token d places on, so the path follows the text.
        ids = torch.tensor([[*tokens[1:], *path]])
        states = states_entering(LAYERS, [*tokens, *path][:-1])
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            head(states, ids, torch.zeros_like(ids), ttt_steps=len(path) + 1)
        torch.testing.assert_close(logits[named], steps[-1][len(tokens) - 2], atol=1e-4, rtol=0)
