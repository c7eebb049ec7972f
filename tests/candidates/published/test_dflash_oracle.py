"""Heads that the `dflash` and `speculators` packages make and save give their own logits. Skipped without them."""

import pytest
import torch

from foredraft.kernels.native.backend import NativeBackend
from tests.candidates.published.dflash import CONFIG, LAYERS, WINDOW, Watched
from tests.candidates.published.eagle3 import target
from tests.candidates.published.oracles import layer_config, randomise, randomised, states_entering
from tests.candidates.published.test_eagle3 import PROMPTS, plain, run

pytestmark = pytest.mark.slow

SCALED = {"mask_token_id": 1, "input_embedding_scale": 3, "output_multiplier": 0.5, "final_logit_softcapping": 1}


def watched(folder):
    drafter = Watched(folder, [plain(prompt) for prompt in PROMPTS])
    run(NativeBackend.from_model(target()), drafter)
    return drafter


@pytest.mark.parametrize(
    "settings",
    [
        {},
        WINDOW,
        WINDOW | {"is_causal": False},
        {"is_causal": True},
        {"dflash_config": SCALED, "attention_bias": True},
    ],
)
def test_logits_are_those_of_its_authors(tmp_path, settings):
    dflash = pytest.importorskip("dflash.model")
    own = {key: CONFIG[key] for key in ("num_hidden_layers", "block_size", "num_target_layers", "dflash_config")}
    head = randomise(dflash.DFlashDraftModel(layer_config("qwen3", **own | settings)))
    head.save_pretrained(tmp_path)

    @torch.no_grad()
    def oracle(tokens):
        states = target()(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        block = target().model.embed_tokens(torch.tensor([[tokens[-1], 1, 1, 1, 1, 1]]))
        hidden = head(
            position_ids=torch.arange(len(tokens) + 5)[None],
            noise_embedding=block * head.config.dflash_config.get("input_embedding_scale", 1),
            target_hidden=dflash.extract_context_feature(states, head.target_layer_ids),
        )
        return head.compute_logits(hidden[0, 1:], target().lm_head)

    watched(tmp_path).check(oracle)


@pytest.mark.parametrize(
    ("layer", "settings"),
    [({}, {}), (WINDOW, {}), (WINDOW, {"sliding_window_non_causal": True, "sample_from_anchor": True})],
)
def test_logits_are_those_of_speculators(tmp_path, layer, settings):
    dflash = pytest.importorskip("speculators.models.dflash")
    config = dflash.DFlashSpeculatorConfig(
        transformer_layer_config=layer_config("qwen3", num_hidden_layers=2, **layer),
        draft_vocab_size=100,
        aux_hidden_state_layer_ids=list(LAYERS),
        block_size=6,
        mask_token_id=1,
        **settings,
    )
    head, named = randomised(dflash.DFlashDraftModel, config, tmp_path)

    @torch.no_grad()
    def oracle(tokens):
        """It trains on blocks inside a longer text, at places where the loss counts."""
        ids = torch.tensor([[*tokens, *[0] * 7]])
        states, counted = states_entering(LAYERS, ids[0].tolist()), torch.arange(ids.shape[1]) == len(tokens) - 1
        arguments = states, ids, counted[None], states[..., :48], torch.zeros_like(ids)
        return head._backbone_forward(*arguments, max_anchors=1)[1][0, 0 if config.sample_from_anchor else 1 :]

    watched(tmp_path).check(oracle, named)
