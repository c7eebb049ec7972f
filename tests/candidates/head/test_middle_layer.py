"""Where a backend says that it shows the middle layer, it does, since `train` asks for it on any model."""

import pytest

from foredraft.candidates.head.file import middle_layer
from foredraft.engine.backend import Feed
from foredraft.kernels.transformers.backend import TransformersBackend
from tests import zoo
from tests.dropin.shrink import shrunk


@pytest.mark.parametrize("name", zoo.DECODERS)
def test_a_model_run_by_transformers_shows_it_or_says_that_it_cannot(name):
    backend = TransformersBackend(zoo.build(name))
    layer = middle_layer(backend)
    assert layer is not None or name not in ("llama", "gpt2")
    if layer is not None:
        output = backend.forward([Feed(backend.open(), [5, 6, 7])], hidden=True, layers=(layer,))
        assert output.states.shape == (3, output.hidden.shape[1])


def test_a_model_whose_layers_take_several_streams_has_none():
    backend = TransformersBackend(shrunk("gemma3n_text").eval())
    assert middle_layer(backend) is None
    assert backend.forward([Feed(backend.open(), [5, 6, 7])], hidden=True).hidden.ndim == 2
