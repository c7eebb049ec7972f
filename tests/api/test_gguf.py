"""A GGUF file's tokenizer and end tokens, and the files that are refused."""

import io
import json
import random

import gguf
import numpy as np
import pytest
import sentencepiece
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import foredraft
from foredraft import InputError, UnsupportedModelError
from foredraft.api.gguf_tokenizer import end_tokens, gguf_tokenizer
from foredraft.cli.main import main
from foredraft.kernels.native.gguf_file import GgufFile
from tests.gguf_files import add_metadata, finish, tiny_vocabulary, vocabulary, write_gguf
from tests.support import REAL_MODEL, byte_tokenizer, tiny_llama

PIECES = ["the", "The", "cat", "I'm", "'S", "12", "34567", "3.14", " ", " ", "  ", "\n", "\n\n", "\t", "é", "e\u0301"]
PIECES += ["日本", "🙂", "²", "!?", "/", "camelCase"]


def texts(extra=(), count=300):
    rng = random.Random(0)
    return ["".join(rng.choices([*PIECES, *extra], k=rng.randint(1, 12))) for _ in range(count)]


def metadata_file(folder, metadata, architecture="llama"):
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", architecture)
    add_metadata(writer, metadata)
    finish(writer)
    return GgufFile(folder / "vocabulary.gguf")


@pytest.fixture(scope="module")
def model():
    return tiny_llama()


@pytest.fixture
def path(model, tmp_path):
    write_gguf(tmp_path / "m.gguf", model)
    return tmp_path / "m.gguf"


def test_a_file_answers_as_its_folder_does(path, tiny_folder, capsys):
    expected = foredraft.load(tiny_folder).generate("Hello there", max_new_tokens=12)
    assert main(["generate", "Hello there", "--model", str(path), "--max-new-tokens", "12", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == expected.tokens
    engine = foredraft.load(path.rename(path.with_name("sha256-0123")))
    assert engine.end_tokens == {2} and engine.tokenizer.chat_template == byte_tokenizer().chat_template


def test_a_file_scores_as_its_folder_does(path, tiny_folder, tmp_path, capsys):
    (tmp_path / "lines.txt").write_text("The cat sat.\n")
    outputs = []
    for model in (tiny_folder, str(path)):
        assert main(["score", str(tmp_path / "lines.txt"), "--model", model]) == 0
        outputs.append(json.loads(capsys.readouterr().out))
    assert outputs[0] == outputs[1]


def test_the_metadata_is_what_the_stock_reader_gives(path):
    assert GgufFile(path).metadata == {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


@pytest.mark.real
def test_smollm2_gets_the_ids_of_its_own_tokenizer(tmp_path):
    original = Tokenizer.from_file(hf_hub_download(REAL_MODEL, "tokenizer.json"))
    loaded = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    ours = gguf_tokenizer(metadata_file(tmp_path, vocabulary(loaded, "smollm")))
    for text in texts(["<|im_start|>", "<|im_end|>", "<repo_name>"]):
        ids = original.encode(text).ids
        assert ours(text)["input_ids"] == ids
        assert ours.decode(ids, skip_special_tokens=True) == original.decode(ids)
    chat = [{"role": "user", "content": "What is 12 + 345?"}]
    assert ours.apply_chat_template(chat) == loaded.apply_chat_template(chat)


def test_qwen2_gets_the_ids_of_its_own_tokenizer(tmp_path):
    original = transformers.Qwen2Tokenizer().train_new_from_iterator(texts(), 400, show_progress=False)
    original.add_tokens(["<think>"])
    metadata = vocabulary(original, "qwen2")
    metadata["tokenizer.ggml.tokens"] += ["[PAD]"]
    metadata["tokenizer.ggml.token_type"] += [5]
    ours = gguf_tokenizer(metadata_file(tmp_path, metadata, "qwen2"))
    assert len(ours) == len(original)
    for text in texts(["<think>", "<|endoftext|>"]):
        ids = original(text)["input_ids"]
        assert ours(text)["input_ids"] == ids
        assert ours.decode(ids, skip_special_tokens=True) == original.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", ["camelCase", "Ġ12345", "/", "Ċ"]),
        ("dbrx", ["camelCase", "Ġ", "123", "45", "/Ċ"]),
        ("llama-bpe", ["camelCase", "Ġ", "123", "45", "/Ċ"]),
        ("tekken", ["camel", "Case", "Ġ", *"12345", "/Ċ"]),
    ],
)
def test_text_is_split_as_the_file_says(pre, expected, tmp_path):
    metadata = tiny_vocabulary() | {"tokenizer.ggml.pre": pre}
    metadata["tokenizer.ggml.tokens"] += ["cat"]  # no merge makes it
    metadata["tokenizer.ggml.token_type"] += [1]
    ours = gguf_tokenizer(metadata_file(tmp_path, metadata))
    assert [word for word, _ in ours.backend_tokenizer.pre_tokenizer.pre_tokenize_str("camelCase 12345/\n")] == expected
    tokens = ours.convert_ids_to_tokens(ours("cat")["input_ids"])
    assert tokens == (["<s>", "cat"] if pre in ("llama-bpe", "tekken") else ["c", "a", "t"])


@pytest.mark.parametrize("architecture", ["llama", "phi3"])
def test_sentencepiece_files_get_the_ids_of_sentencepiece(architecture, tmp_path):
    trained = io.BytesIO()
    settings = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    settings |= {"model_type": "bpe", "vocab_size": 340, "control_symbols": ["<|end|>"], "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts()), model_writer=trained, **settings)
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    kinds = {2: original.is_unknown, 3: original.is_control, 6: original.is_byte, 1: lambda _: True}
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [original.id_to_piece(token) for token in range(340)],
        "tokenizer.ggml.scores": [original.get_score(token) for token in range(340)],
        "tokenizer.ggml.token_type": [next(kind for kind, has in kinds.items() if has(token)) for token in range(340)],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }
    file = metadata_file(tmp_path, metadata, architecture)
    ours = gguf_tokenizer(file)
    for text in texts(["ж"]):
        text = text if architecture == "phi3" else text.lstrip(" ")  # transformers adds no space before a space
        assert ours(text)["input_ids"] == [1, *original.encode(text)]
        assert ours.decode(original.encode(text)) == text
    after = original.encode("cat") if architecture == "phi3" else original.encode("é\ncat")[len(original.encode("é")) :]
    assert ours("<|end|>\ncat")["input_ids"] == [1, 3, *after]
    assert end_tokens(file) == [2, 3]


def test_the_end_of_a_turn_is_an_end_token(tmp_path):
    assert end_tokens(metadata_file(tmp_path, tiny_vocabulary() | {"tokenizer.ggml.eot_token_id": 9})) == [2, 9]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"general.architecture": "gemma2"}}, "architecture is 'gemma2'"),
        ({"metadata": {"general.type": "adapter"}}, "'adapter', not a whole model"),
        ({"metadata": {"llama.expert_count": 8}}, "expert_count is 8"),
        ({"metadata": {"llama.attention.causal": False}}, "causal is False"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "longrope"),
        ({"metadata": {"llama.rope.dimension_count": 6}}, "rotates 6"),
        ({"metadata": {"llama.feed_forward_length": [80, 90]}}, "differs from layer to layer"),
        ({"metadata": {"llama.feed_forward_length": 81}}, "doesn't match the config"),
        ({"metadata": {"llama.attention.head_count_kv": 4}}, "attn_k.weight of shape"),
        ({"metadata": {"llama.attention.head_count": 0}}, "cannot load model"),
        ({"metadata": {"llama.block_count": None}}, "lacks the metadata llama.block_count"),
        ({"metadata": {"llama.block_count": 1}}, "tensor blk.1"),
        ({"metadata": {"tokenizer.ggml.model": "bert"}}, "tokenizer is 'bert'"),
        ({"metadata": {"tokenizer.ggml.pre": "falcon"}}, "pre-tokenizer is 'falcon'"),
        ({"metadata": {"tokenizer.ggml.merges": ["no such"]}}, "cannot load model"),
        ({"tensors": {"output.bias": np.zeros(259, np.float32)}}, "tensor output.bias"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "lacks the tensor blk.1.ffn_up.weight"),
        ({"tensors": {"token_embd.weight": None}}, "has no weights"),
        ({"tensors": {"output.weight": np.zeros((259, 48), np.int8)}}, "output.weight is of type I8"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
        ({"split_max_tensors": 12}, "one of 2 parts; join them"),
    ],
)
def test_a_file_that_is_not_wholly_understood_gets_one_line(changes, message, model, tmp_path):
    write_gguf(tmp_path / "m.gguf", model, **changes)
    for path in sorted(tmp_path.iterdir()):
        with pytest.raises(InputError, match=message) as caught:
            foredraft.load(path)
        assert "\n" not in str(caught.value)


def test_a_truncated_foreign_or_missing_file_gets_one_line(path):
    whole = path.read_bytes()
    for size in (4, 10, 30, 500, 1500, 4000, 5000, len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"^[^\n]*m\.gguf is truncated[^\n]*$"):
            foredraft.load(path)
    for content in (b"", b"<html>Not found</html>"):
        path.write_bytes(content)
        with pytest.raises(InputError, match="is not a GGUF file"):
            foredraft.load(path)
    with pytest.raises(InputError, match=r"no GGUF file 'owner/m\.gguf'"):
        foredraft.load("owner/m.gguf")


@pytest.mark.parametrize("backend", ["transformers", "static", "onnx"])
def test_only_the_native_backend_reads_gguf(path, backend):
    with pytest.raises(UnsupportedModelError, match="only the native one reads GGUF"):
        foredraft.load(path, backend=backend)
