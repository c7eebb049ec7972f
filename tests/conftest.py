import pytest

from tests.support import saved, tiny_llama


@pytest.fixture(scope="session", autouse=True)
def _no_shelved_heads(tmp_path_factory):
    """The developer's own heads must not join `auto`, nor the tests' join the developer's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOREDRAFT_HEADS", str(tmp_path_factory.mktemp("shelf")))
        yield


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A tiny random Llama and its tokenizer, saved as a user's model would be."""
    return str(saved(tiny_llama(), tmp_path_factory.mktemp("tiny-llama")))
