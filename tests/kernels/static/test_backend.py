import gc
import random
import weakref

import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import foredraft
from foredraft.engine.backend import Feed
from foredraft.engine.errors import InputError, ModelError, UnsupportedModelError
from foredraft.kernels.static import backend as backend_module
from foredraft.kernels.static.backend import StaticBackend
from foredraft.kernels.transformers.compat import CACHE
from foredraft.lab.check_trials import same_logits, same_tokens, walk_caches
from foredraft.loading.in_memory import ModelWeights
from tests.support import family_model, random_tree, tiny_llama
from tests.zoo import FAMILIES

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "yarn": ("llama", {"rope_parameters": YARN}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 20}),
}


def truth(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, -1]


@pytest.mark.parametrize("name", MODELS)
def test_each_family_matches_transformers_and_frees_every_slot(name):
    family, settings = MODELS[name]
    model = tiny_llama(family, eos_token_id=None, **settings)
    backend = StaticBackend(model, cache_tokens=8)
    same_tokens(backend, model, (3, 70), 10)
    same_logits(backend, model, 4)
    assert backend.pool.in_use == 0 and backend.pool.capacity > 8


@pytest.mark.parametrize(
    "name", ["olmo2", "gpt2", "gemma2", "gemma4_text/small", "gemma4_text/experts", "granitemoe", "gpt_oss"]
)
def test_borrowed_weights_of_every_block_give_the_logits_of_transformers(name):
    model = family_model(name)
    backend = StaticBackend(model, "graph", cache_tokens=8)
    same_logits(backend, model, 2)
    cache = backend.open()
    backend.forward([Feed(cache, [3, 4])])
    torch.testing.assert_close(
        backend.forward([Feed(cache, [5])]).logits[0], truth(model, [3, 4, 5]), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("make", [StaticBackend, lambda model: StaticBackend.from_weights(ModelWeights(model))])
def test_gated_attention_and_a_shared_expert_run_where_no_layer_is_recurrent(make):
    model = tiny_llama("qwen3_5_moe_text", **FAMILIES["qwen3_5_moe_text"] | {"layer_types": ["full_attention"] * 3})
    same_logits(make(model), model, 2)


def test_a_glm_in_16_bits_is_refused_for_its_routers_in_32(tmp_path):
    (built := family_model("glm4_moe")).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match=r"torch\.bfloat16 and torch\.float32"):
        StaticBackend(type(built).from_pretrained(tmp_path, dtype=torch.bfloat16))


def test_recurrent_layers_are_refused():
    with pytest.raises(UnsupportedModelError, match="short convolutions"):
        StaticBackend(family_model("lfm2"))


def test_a_position_that_was_not_learned_is_refused_on_the_host():
    backend = StaticBackend(tiny_llama("gpt2", max_position_embeddings=8))
    with pytest.raises(InputError, match="only 8 positions"):
        backend.forward([Feed(backend.open(), [3] * 9)])
    assert backend.pool.in_use == 0


def test_a_tree_grows_over_several_passes_and_gives_hidden_states():
    model, prompt, tree = tiny_llama(), [5, 6, 7], random_tree(random.Random(0), 90, 259)
    backend = StaticBackend(model, "graph")
    cache = backend.open()
    assert backend.forward([Feed(cache, prompt, outputs=0)]).logits.shape == (0, 259)
    paths = [prompt]
    for token, parent in zip(tree.tokens, tree.parents, strict=True):
        paths.append([*paths[parent + 1], token])
    for start, end in ((0, 3), (3, 20), (20, 90)):
        output = backend.forward([Feed(cache, (), tree.tokens[start:end], tree.parents[start:end], 3)], hidden=True)
        wanted = torch.stack([truth(model, path) for path in paths[end - 2 : end + 1]])
        torch.testing.assert_close(output.logits, wanted, atol=1e-4, rtol=0)
        torch.testing.assert_close(model.lm_head(output.hidden), wanted, atol=1e-4, rtol=0)


def test_replay_equals_eager_though_the_pool_moves():
    model = tiny_llama()
    graphed = StaticBackend(model, "graph", cache_tokens=4)
    assert torch.equal(walk_caches(graphed, 12)[0], walk_caches(StaticBackend(model), 12)[0])
    assert 0 < len(graphed.graphs) < 12


def test_a_cache_goes_to_and_from_transformers():
    model, tokens = tiny_llama(), [4, 9, 16, 25]
    layers = model(torch.tensor([tokens]))[CACHE].layers
    keys, values = torch.cat([layer.keys for layer in layers]), torch.cat([layer.values for layer in layers])
    backend = StaticBackend(model)
    backend.write_cache(cache := backend.open(), keys, values)
    torch.testing.assert_close(backend.forward([Feed(cache, [36])]).logits[0], truth(model, [*tokens, 36]))
    backend.crop(cache, 4)
    assert all(map(torch.equal, map(torch.stack, backend.read_cache(cache)), (keys, values)))


def test_one_sequence_of_nans_spoils_no_other():
    model = tiny_llama()
    model.model.embed_tokens.weight.data[9] = torch.nan
    backend = StaticBackend(model)
    backend.forward([Feed(stale := backend.open(), [9] * 20)])
    backend.close(stale)
    output = backend.forward([Feed(backend.open(), [9, 9, 9]), Feed(backend.open(), [3, 4])])
    assert output.best == [-1, int(truth(model, [3, 4]).argmax())]


def test_it_borrows_the_weights_without_holding_the_model():
    model = tiny_llama()
    backend = StaticBackend(model, "graph")
    backend.warm_up()
    model.model.layers[0].mlp.up_proj.weight.data *= 2
    assert backend.is_current(model)
    torch.testing.assert_close(backend.forward([Feed(backend.open(), [3])]).logits[0], truth(model, [3]))
    model.lm_head.weight.data = model.lm_head.weight.data.clone()
    assert not backend.is_current(model)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_the_callers_modes_change_nothing():
    model = tiny_llama()
    with torch.inference_mode(), torch.autocast("cpu"):
        backend = StaticBackend(model, "graph", cache_tokens=2)
        backend.forward([Feed(cache := backend.open(), [3, 4, 5])])
    torch.testing.assert_close(backend.forward([Feed(cache, [6])]).logits[0], truth(model, [3, 4, 5, 6]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: model.model.norm.register_forward_hook(lambda *_: None), "hook"),
        (lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.GELU()), "GELU"),
        (lambda model: setattr(model.model.layers[1], "forward", print), "forward"),
        (lambda model: model.lm_head.half(), "float16"),
        (lambda model: model.lm_head.to("meta"), "meta"),
        (lambda model: model.model.layers.pop(1), "layers"),
    ],
)
def test_an_altered_model_is_refused(spoil, message):
    model = tiny_llama()
    model(torch.tensor([[3]]), output_hidden_states=True)
    StaticBackend(model)
    spoil(model)
    with pytest.raises(UnsupportedModelError, match=message):
        StaticBackend(model)


def test_a_replaced_attention_function_is_refused(monkeypatch):
    model = tiny_llama()
    monkeypatch.setattr(ALL_ATTENTION_FUNCTIONS, "_local_mapping", {"sdpa": lambda *args, **kwargs: None})
    with pytest.raises(UnsupportedModelError, match="sdpa attention has been replaced"):
        StaticBackend(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_rotary_module_counts_where_it_and_the_config_disagree(dtype):
    model = tiny_llama()
    exact, rotary = model.model.rotary_emb.inv_freq.clone(), model.to(dtype).model.rotary_emb
    assert ModelWeights(model).spec.layers[0].mixer.rope.frequencies == tuple(exact.tolist())
    assert torch.equal(StaticBackend(model).weights.ropes[0].frequencies[0], rotary.inv_freq.float())
    rotary.inv_freq /= 4
    model.config.rope_parameters = YARN
    rope = ModelWeights(model).spec.layers[0].mixer.rope
    assert rope.frequencies == tuple(rotary.inv_freq.tolist()) and rope.scale == 1
    rotary.inv_freq = rotary.inv_freq[:3]
    with pytest.raises(UnsupportedModelError, match="3 rotary frequencies"):
        ModelWeights(model)


def test_bad_input_is_refused_on_the_host(monkeypatch):
    backend = StaticBackend(tiny_llama())
    with pytest.raises(InputError, match="token 259"):
        backend.forward([Feed(backend.open(), [259])])
    monkeypatch.setenv("FOREDRAFT_STATIC", "graf")
    with pytest.raises(InputError, match="'graf'"):
        StaticBackend(tiny_llama())


def small_device(monkeypatch, engine, slots):
    """A pool of 16 slots, on a device that refuses any pool of over `slots`."""
    backend = engine.backend
    backend.pool = backend_module.Pool(backend.weights, 16, backend.graphs.clear)
    new_empty = torch.Tensor.new_empty

    def limited(tensor, *size):
        if tensor is backend.pool.layers[-1] and size[0] > slots:  # so that it fails midway
            raise torch.OutOfMemoryError("out of memory")
        return new_empty(tensor, *size)

    monkeypatch.setattr(torch.Tensor, "new_empty", limited)


def test_out_of_memory_frees_the_prefix_cache_then_fails_clearly_and_recovers(tiny_folder, monkeypatch):
    engine, options = (
        foredraft.load(tiny_folder, backend="static", draft="none"),
        {"max_new_tokens": 4, "end_tokens": []},
    )
    first, second = list(range(10, 70)), list(range(100, 160))
    wanted = engine.generate(second, **options).tokens
    engine.prefixes.clear()
    small_device(monkeypatch, engine, 100)

    engine.generate(first, **options)
    assert engine.generate(second, **options).tokens == wanted
    assert engine.generate(first, **options).counters.prefix_hits == 0

    with pytest.raises(ModelError, match="out of memory"):
        engine.generate(list(range(3, 200)), **options)
    assert (engine.backend.pool.in_use, engine.backend.pool.capacity) == (0, 16)
    assert engine.generate(second, **options).tokens == wanted


def test_a_pool_that_cannot_grow_ahead_of_an_answer_tries_only_once(tiny_folder, monkeypatch):
    engine = foredraft.load(tiny_folder, backend="static", draft="none")
    small_device(monkeypatch, engine, 100)
    pool, moves = engine.backend.pool, []
    pool.reserve(40)
    assert pool.capacity == 40
    pool.reserve(200)
    assert {len(layer) for layer in pool.layers} == {2 + 40}
    monkeypatch.setattr(pool, "_on_move", lambda: moves.append(1))
    pool.reserve(200)
    assert moves == []


def test_on_a_nearly_full_device_the_pool_starts_small(monkeypatch):
    new_empty = torch.Tensor.new_empty

    def limited(tensor, *size):
        if size[0] > 1000:
            raise torch.OutOfMemoryError("out of memory")
        return new_empty(tensor, *size)

    monkeypatch.setattr(torch.Tensor, "new_empty", limited)
    backend = StaticBackend(model := tiny_llama())
    assert backend.pool.capacity == 256
    torch.testing.assert_close(backend.forward([Feed(backend.open(), [3, 4])]).logits[0], truth(model, [3, 4]))


def test_out_of_memory_inside_a_step_leaves_the_caches_as_they_were(monkeypatch):
    def starve(*_):
        raise torch.OutOfMemoryError("out of memory")

    model = tiny_llama()
    backend = StaticBackend(model)
    backend.forward([Feed(cache := backend.open(), [3, 4])])
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(backend.kernels, "attend", starve)
        backend.forward([Feed(cache, [5], [6], [-1])])
    assert (cache.length, backend.pool.in_use) == (2, 2)
    torch.testing.assert_close(backend.forward([Feed(cache, [7])]).logits[0], truth(model, [3, 4, 7]))
