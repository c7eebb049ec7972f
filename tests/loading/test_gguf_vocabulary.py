"""A GGUF file's token ids, token types and end tokens. The expected types and ends are llama.cpp's."""

import io

import gguf
import pytest
import sentencepiece
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from foredraft.loading.gguf_file import GgufFile
from foredraft.loading.gguf_tokens import GgufTokens
from foredraft.loading.gguf_vocabulary import GgufVocabulary
from tests.gguf_files import add_metadata, finish, tiny_vocabulary, vocabulary
from tests.loading.texts import texts
from tests.support import REAL_MODEL

UNDEFINED, NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(7)


def metadata_file(folder, metadata, architecture="llama"):
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", architecture)
    add_metadata(writer, metadata)
    finish(writer)
    return GgufFile(folder / "vocabulary.gguf")


def vocabulary_of(file):
    return GgufVocabulary(file, GgufTokens(file))


def tokenizer_of(file):
    return vocabulary_of(file).tokenizer


def end_tokens(file):
    return sorted(GgufTokens(file).end_tokens)


def file_with(folder, extra, kind="gpt2", **ids):
    """The tiny vocabulary, with the `extra` tokens from id 259 on."""
    metadata = tiny_vocabulary() | {f"tokenizer.ggml.{role}_token_id": token for role, token in ids.items()}
    metadata["tokenizer.ggml.tokens"] += [*extra, "last"]
    metadata["tokenizer.ggml.token_type"] += [*extra.values(), NORMAL]
    scores = [0.0] * len(metadata["tokenizer.ggml.tokens"])
    return metadata_file(folder, metadata | {"tokenizer.ggml.model": kind, "tokenizer.ggml.scores": scores})


@pytest.mark.real
def test_smollm2_gets_the_ids_of_its_own_tokenizer(tmp_path):
    original = Tokenizer.from_file(hf_hub_download(REAL_MODEL, "tokenizer.json"))
    loaded = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    ours = tokenizer_of(metadata_file(tmp_path, vocabulary(loaded, "smollm")))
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
    metadata["tokenizer.ggml.tokens"] += ["[PAD400]"]
    metadata["tokenizer.ggml.token_type"] += [5]
    ours = tokenizer_of(metadata_file(tmp_path, metadata, "qwen2"))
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
        ("smaug-bpe", ["camelCase", "Ġ", "123", "45", "/Ċ"]),
        ("glm4", ["camelCase", "Ġ", "123", "45", "/Ċ"]),
        ("refact", ["camelCase", "Ġ", *"12345", "/", "Ċ"]),
        ("gpt-4o", ["camel", "Case", "Ġ", "123", "45", "/Ċ"]),
        ("lfm2", ["camelCase", "Ġ", "123", "45", "/Ċ"]),
        ("exaone4", ["camelCase", "Ġ12345", "/", "Ċ"]),
        ("deepseek-llm", ["camelCase", "Ġ", "12345", "/", "Ċ"]),
        ("deepseek-coder", ["camelCase", "Ġ", *"12345", "/", "Ċ"]),
        ("tekken", ["camel", "Case", "Ġ", *"12345", "/Ċ"]),
    ],
)
def test_text_is_split_as_the_file_says(pre, expected, tmp_path):
    metadata = tiny_vocabulary() | {"tokenizer.ggml.pre": pre}
    metadata["tokenizer.ggml.tokens"] += ["cat"]  # no merge makes it
    metadata["tokenizer.ggml.token_type"] += [1]
    ours = tokenizer_of(metadata_file(tmp_path, metadata))
    assert [word for word, _ in ours.backend_tokenizer.pre_tokenizer.pre_tokenize_str("camelCase 12345/\n")] == expected
    tokens = ours.convert_ids_to_tokens(ours("cat")["input_ids"])
    assert tokens == (["<s>", "cat"] if pre in ("llama-bpe", "lfm2", "tekken") else ["c", "a", "t"])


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
    ours, quick = tokenizer_of(file), vocabulary_of(file)
    for text in texts(["ж"]):
        assert ours(text)["input_ids"] == [1, *original.encode(text)]
        assert ours.decode(original.encode(text)) == text
        assert quick.encode(text, add_special_tokens=True) == [1, *original.encode(text)]
        assert quick.decode([1, *original.encode(text)], skip_special_tokens=True) == text
    after = original.encode("cat" if architecture == "phi3" else "\ncat")
    assert ours("<|end|>\ncat")["input_ids"] == [1, 3, *after]
    assert end_tokens(file) == [2, 3]


@pytest.mark.parametrize(("pre", "words"), [("qwen2", 2), ("qwen35", 1)])
def test_only_qwen3_5_keeps_a_mark_with_its_letter(pre, words, tmp_path):
    ours = tokenizer_of(metadata_file(tmp_path, tiny_vocabulary() | {"tokenizer.ggml.pre": pre}))
    assert len(ours.backend_tokenizer.pre_tokenizer.pre_tokenize_str("\u0915\u093f")) == words


def spelt(folder, text, words, **metadata):
    """The tokens of `text` in a SentencePiece vocabulary. `words` have the score -1, and plain spaces make a word
    user-defined, as Gemma's converter leaves them."""
    tokens = ["<unk>", "<s>", "</s>", "<0x0A>", *words]
    types = [UNKNOWN, CONTROL, CONTROL, BYTE, *(USER_DEFINED if " " in word else NORMAL for word in words)]
    metadata = {"model": "llama", "tokens": tokens, "token_type": types, "scores": [-1.0] * len(tokens)} | metadata
    ours = vocabulary_of(metadata_file(folder, {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}))
    ids = ours.encode(text, add_special_tokens=True)
    assert ours.tokenizer(text)["input_ids"] == ids
    assert "</s>" in text or ours.decode(ids, skip_special_tokens=True) == text
    return [tokens[token] for token in ids]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        (" a", ["▁▁", "a"]),  # a space is added even before a space
        ("a</s>a", ["▁", "a", "</s>", "▁", "a"]),  # and again after a special token
        (" " * 5, ["▁▁▁▁", "▁▁"]),
        (" " * 6 + "\n", ["▁▁▁▁", "▁▁▁", "<0x0A>"]),  # among equal scores, the leftmost pair is joined
    ],
)
def test_sentencepiece_treats_spaces_as_llama_cpp_does(text, expected, tmp_path):
    assert spelt(tmp_path, text, ["a", "▁", "▁▁", "▁▁▁▁", "▁▁▁"]) == ["<s>", *expected]


def test_a_sentencepiece_file_lists_its_pairs_only_for_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("foredraft.loading.gguf_merges.ScoredMerges.pairs", None)  # that takes Gemma seconds
    ours = vocabulary_of(file_with(tmp_path, {}, "llama"))
    assert ours.encode("qz", add_special_tokens=False)[-1] == ours.ids()["qz"]


def test_gemma_adds_no_space_and_has_runs_of_spaces_as_added_tokens(tmp_path):
    tokens = spelt(tmp_path, "a a   a", ["a", "▁", "▁a", "  ", "   "], add_space_prefix=False)
    assert tokens == ["<s>", "a", "▁a", "   ", "a"]


@pytest.mark.parametrize("kind", [{"model": "gemma4"}, {"model": "gpt2", "pre": "gemma4"}])
def test_gemma_4_follows_its_merges_and_always_starts_with_its_start_token(kind, tmp_path):
    settings = {"merges": ["a b", "▁ a"], "add_bos_token": False, "bos_token_id": 1, **kind}
    tokens = spelt(tmp_path, "a ab a\n", ["a", "b", "▁", "▁a", "ab"], **settings)
    assert tokens == ["<s>", "a", "▁", "ab", "▁a", "<0x0A>"]


def test_the_end_of_a_turn_is_an_end_token(tmp_path):
    assert end_tokens(metadata_file(tmp_path, tiny_vocabulary() | {"tokenizer.ggml.eot_token_id": 9})) == [2, 9]


@pytest.mark.parametrize(
    ("model", "spelling", "kind", "expected", "shown"),
    [
        ("gpt2", "ĠcafÃ©", NORMAL, " café".encode(), True),
        ("gpt2", "Ġcafé", USER_DEFINED, "Ġcafé".encode(), True),
        ("gpt2", "<é>", CONTROL, "<é>".encode(), False),
        ("gpt2", "<é>", UNKNOWN, "<é>".encode(), False),
        ("gpt2", "[PAD7]", UNUSED, b"", True),
        ("gpt2", "odd", UNDEFINED, b"", True),
        ("gpt2", "", NORMAL, b"[EMPTY_259]", True),
        ("gpt2", "<|fim_prefix|>", USER_DEFINED, b"<|fim_prefix|>", False),
        ("gpt2", "<|im_end|>", NORMAL, b"<|im_end|>", False),
        ("gpt2", "<|channel|>", CONTROL, b"<|channel|>", True),
        ("llama", "▁a▁b", NORMAL, b" a b", True),
        ("llama", "▁a▁b", USER_DEFINED, "▁a▁b".encode(), True),
        ("llama", "<a▁b>", CONTROL, "<a▁b>".encode(), False),
        ("llama", "<0x41>", BYTE, b"A", True),
        ("llama", "<0x41>", NORMAL, b"<0x41>", True),
        ("llama", "<unused0>", UNUSED, b"", True),
    ],
)
def test_a_token_becomes_bytes_by_its_type(tmp_path, model, spelling, kind, expected, shown):
    ours = vocabulary_of(file_with(tmp_path, {spelling: kind}, model))
    for _ in ("before transformers is asked for", "and after"):
        assert ours.token_bytes(259) == expected
        assert ours.decode([260, 259], skip_special_tokens=False) == "last" + expected.decode()
        assert ours.decode([260, 259], skip_special_tokens=True) == "last" + expected.decode() * shown
        assert (259 in ours.special_tokens) != shown
        assert len(ours.tokenizer) == 261


@pytest.mark.parametrize("role", ["padding", "unknown", "bos", "eos"])
def test_a_name_does_not_make_a_token_special(tmp_path, role):
    q = tiny_vocabulary()["tokenizer.ggml.tokens"].index("q")
    plain = vocabulary_of(file_with(tmp_path, {})).encode("a qz q", add_special_tokens=False)
    ours = vocabulary_of(file_with(tmp_path, {}, **{role: q}))
    assert ours.encode("a qz q", add_special_tokens=False) == plain == ours.tokenizer("a qz q")["input_ids"]
    assert ours.decode(plain, skip_special_tokens=True) == "a qz q"
    assert ours.tokenizer.decode(plain, skip_special_tokens=True) == "a qz q"


@pytest.mark.parametrize(
    ("extra", "ids", "expected"),
    [
        (
            ["<end_of_turn>", "<eos>", "<EOT>", "<|return|>"],
            {},
            ["</s>", "<end_of_turn>", "<eos>", "<EOT>", "<|return|>"],
        ),
        (["<|fim_prefix|>", "<|fim_pad|>", "<|file_sep|>"], {}, ["</s>", "<|fim_pad|>", "<|file_sep|>"]),
        (["<reponame>"], {}, ["</s>", "<reponame>"]),
        (["<reponame>", "<mine>"], {"fim_rep": 260}, ["</s>", "<mine>"]),
        (["<|end|>", "<|return|>", "<|call|>"], {}, ["</s>", "<|return|>", "<|call|>"]),
        (["<|tool_response>"], {"eos": 259}, ["<|tool_response>"]),
        ([], {"eot": 9999}, ["</s>"]),
    ],
)
def test_an_answer_ends_where_llama_cpp_ends_it(tmp_path, extra, ids, expected):
    file = file_with(tmp_path, dict.fromkeys(extra, CONTROL), **ids)
    assert [file.metadata["tokenizer.ggml.tokens"][token] for token in end_tokens(file)] == expected


def test_a_sentencepiece_file_without_ids_has_the_usual_ones(tmp_path):
    ours = vocabulary_of(file_with(tmp_path, {}, "llama", bos=None, eos=None))
    assert ours.end_token == 2 and ours.encode("", add_special_tokens=True) == [1]


def test_a_named_template_serves_tools(tmp_path):
    metadata = tiny_vocabulary() | {"tokenizer.chat_template.tool_use": "{{ bos_token }}{{ tools[0].name }}"}
    ours, chat = vocabulary_of(metadata_file(tmp_path, metadata)), [{"role": "user", "content": "Hi"}]
    assert ours.render_chat(chat, tools=[{"name": "f"}]) == "<s>f" and ours.render_chat(chat) == "<s>user\nHi</s>"
    assert ours.tokenizer.apply_chat_template(chat, tools=[{"name": "f"}], tokenize=False) == "<s>f"
