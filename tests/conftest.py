import pytest

from tests.support import byte_tokenizer, tiny_llama


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A tiny random Llama and its tokenizer, saved as a user's model would be."""
    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny_llama().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)
