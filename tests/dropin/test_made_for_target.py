"""`use_mtp`, and assistants that read the target's hidden states, reach Foredraft's drafters."""

import pytest
import torch
import transformers

import foredraft
from foredraft import InputError
from foredraft.dropin.model_state import state_of
from tests.candidates.appended_mtp import from_pretrained, write_folder
from tests.candidates.published.dflash import SIZES
from tests.candidates.published.oracles import randomise
from tests.candidates.test_mtp import Mtp, in_safetensors
from tests.dropin.oracle import inputs, plain
from tests.support import family_model, tiny_llama

pytestmark = pytest.mark.skipif(
    not hasattr(transformers, "MuseGlimmerAssistantModel"), reason="this release of transformers lacks these options"
)


def drafter_of(model):
    return [*state_of(model).setups.values()][-1].assembly.drafter


def dflash_head(**changes):
    own = {"block_size": 6, "mask_token_id": 1, "target_layer_ids": [0, 1]}
    config = transformers.MuseGlimmerAssistantConfig(**SIZES | own | changes)
    return randomise(transformers.MuseGlimmerAssistantModel(config))


@pytest.fixture
def model():
    return tiny_llama(num_hidden_layers=3, eos_token_id=None)


def test_a_dflash_assistant_drafts_for_batches_and_is_packed_once(model):
    prompts, drafters = inputs(model, (6, 4)) | {"max_new_tokens": 6}, []
    options = {"assistant_model": dflash_head(), "budget": 4}
    for more in ({"speculation_type": "dflash"}, {}):
        assert torch.equal(foredraft.generate(model, **prompts, **options, **more), plain(model, **prompts))
        assert foredraft.counters(model).drafted > 10
        drafters.append(drafter_of(model))
    assert type(drafters[0]).__name__ == "DFlashDrafter" and drafters[0] is drafters[1]


def test_a_head_for_another_target_is_refused(model):
    with pytest.raises(InputError, match=r"head in assistant_model: it is for a model of hidden size 24"):
        foredraft.generate(model, **inputs(model, (6,)), assistant_model=dflash_head(hidden_size=24), max_new_tokens=4)


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({"hidden_act": "relu"}, {}, "hidden_act='relu'"),
        ({"target_layer_ids": [0, 2]}, {}, "the output of the last layer"),
        ({}, {"output_hidden_states": True}, "hidden states"),
    ],
)
def test_what_foredraft_cannot_draft_is_drafted_by_transformers(model, changes, options, reason):
    head, calls = dflash_head(**changes), []
    head.register_forward_hook(lambda *_: calls.append(1))
    prompt = inputs(model, (6,)) | {"max_new_tokens": 9} | options
    result = foredraft.generate(model, **prompt, assistant_model=head, speculation_type="dflash")
    assert torch.equal(result, plain(model, **prompt)) and calls and reason in foredraft.counters(model).reason


@pytest.mark.parametrize("where", ["call", "model", "custom_generate"])
def test_use_mtp_reads_the_layer_that_transformers_drops(tmp_path, where):
    built = family_model("qwen3_5_text")
    in_safetensors(built, Mtp(built).state_dict(), tmp_path)
    model = type(built).from_pretrained(tmp_path)
    prompts = inputs(model, (6, 4)) | {"max_new_tokens": 8}
    expected, options = plain(model, **prompts), {"use_mtp": True}
    if where == "model":
        options = model.generation_config.update(**options)
    if where == "custom_generate":
        result = model.generate(**prompts, **options, budget=4, custom_generate=foredraft.speculate)
    else:
        result = foredraft.generate(model, **prompts, **options, budget=4)
    assert torch.equal(result, expected) and drafter_of(model).name == "mtp" and foredraft.counters(model).drafted > 10


@pytest.mark.parametrize(
    ("name", "backend"), [("glm4_moe", "native"), ("glm4_moe", "transformers"), ("deepseek_v3", "auto")]
)
def test_use_mtp_drafts_for_a_batch_with_a_layer_that_is_numbered_after_the_models_own(tmp_path, name, backend):
    model = from_pretrained(write_folder(name, tmp_path))
    prompts = inputs(model, (6, 4)) | {"max_new_tokens": 8}
    for mode in (torch.inference_mode, torch.no_grad):  # the second call uses the layer that the first loaded
        with mode():
            result = foredraft.generate(model, **prompts, use_mtp=True, budget=4, backend=backend)
        assert torch.equal(result, plain(model, **prompts))
        assert drafter_of(model).name == "mtp" and foredraft.counters(model).drafted > 10


def test_use_mtp_drafts_for_a_model_in_16_bits(tmp_path):
    model = from_pretrained(write_folder("deepseek_v3", tmp_path), dtype=torch.bfloat16)
    foredraft.generate(model, **inputs(model, (6,)), use_mtp=True, budget=4, max_new_tokens=8)
    assert drafter_of(model).name == "mtp" and foredraft.counters(model).drafted > 5


def test_use_mtp_without_a_layer_says_why_and_leaves_the_call_to_transformers(model, tmp_path, caplog):
    (unsaved := family_model("qwen3_5_text")).save_pretrained(tmp_path)
    for each, reason in (
        (model, "use_mtp is transformers' own"),
        (unsaved, "the files that would hold its MTP layer"),
        (type(unsaved).from_pretrained(tmp_path), "holds no MTP layer"),
    ):
        with pytest.raises(ValueError, match="num_mtp_layers"):
            foredraft.generate(each, **inputs(each, (6,)), use_mtp=True, max_new_tokens=4)
        assert reason in caplog.text
