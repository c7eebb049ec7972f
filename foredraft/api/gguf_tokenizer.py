"""Rebuilds a model's tokenizer from the metadata of its GGUF file.

transformers has a converter too, but it splits text as GPT-2 does whenever it doesn't know a file's
pre-tokenizer, SmolLM2's among them, and so can give other ids with no warning.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from foredraft.engine.errors import UnsupportedModelError
from foredraft.kernels.native.gguf_file import GgufFile

_KEY = "tokenizer.ggml."
_SPACE = "\u2581"  # how SentencePiece spells one


class _Splitting(NamedTuple):
    """What a file leaves to the name of its pre-tokenizer."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    """A word that is in the vocabulary is taken whole, whatever the merges would make of it."""
    bos: bool = False
    nfc: bool = False


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT4 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _BLANKS
_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2,)),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    "dbrx": _Splitting((_GPT4,)),
    "tekken": _Splitting((_TEKKEN,), whole_words=True, bos=True),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Splitting((_GPT4,), whole_words=True, bos=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting((_GPT4.replace("{1,3}", ""),), nfc=True)),
}
# A file names one end token as a rule, where a model may have several. llama.cpp ends on these too.
_ENDS = {"<|end|>", "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>"}
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def gguf_tokenizer(file: GgufFile) -> Any:
    """A transformers tokenizer, with the file's chat template."""
    from transformers import PreTrainedTokenizerFast

    words, kind = _words(file), file.require(_KEY + "model")
    if kind not in ("gpt2", "llama"):
        raise UnsupportedModelError(f"its tokenizer is {kind!r}, not 'gpt2' or 'llama'")
    ids = {name: file.metadata.get(f"{_KEY}{key}_token_id", -1) for name, key in _NAMED.items()}
    named = {name: words[token][0] for name, token in ids.items() if 0 <= token < len(words)}
    vocabulary = {word: token for token, (word, _) in enumerate(words)}
    # Phi-3 puts a space before every run of text, and its markers swallow the blanks after them.
    phi3 = kind == "llama" and file.require("general.architecture") == "phi3"
    if kind == "gpt2":
        splitting = _splitting(file)
        tokenizer, bos = _byte_level(file, vocabulary, splitting), splitting.bos
    else:
        tokenizer, bos = _sentencepiece(file, vocabulary, phi3), True
    tokenizer.add_tokens(
        [
            AddedToken(
                word,
                special=role != TokenType.USER_DEFINED or word in _ENDS,
                normalized=False,
                rstrip=phi3 and word not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for word, role in words
            if role in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=file.metadata.get("tokenizer.chat_template"),
        add_bos_token=file.metadata.get(_KEY + "add_bos_token", bos),
        add_eos_token=file.metadata.get(_KEY + "add_eos_token", False),
        clean_up_tokenization_spaces=False,
        **named,
    )


def end_tokens(file: GgufFile) -> list[int]:
    words = _words(file)
    named = {file.metadata.get(f"{_KEY}{key}_token_id") for key in ("eos", "eot", "eom")}
    return [token for token, (word, _) in enumerate(words) if token in named or word in _ENDS]


def _words(file: GgufFile) -> list[tuple[str, int]]:
    """Each token with its `TokenType`, less those that only pad the vocabulary to the embedding's size."""
    tokens = file.require(_KEY + "tokens")
    words = list(zip(tokens, file.metadata.get(_KEY + "token_type", [TokenType.NORMAL] * len(tokens)), strict=True))
    while words and words[-1][1] == TokenType.UNUSED:
        words.pop()
    return words


def _splitting(file: GgufFile) -> _Splitting:
    name = file.metadata.get(_KEY + "pre", "default")
    if name not in _SPLITTINGS:
        raise UnsupportedModelError(f"its pre-tokenizer is {name!r}, not one of {', '.join(sorted(_SPLITTINGS))}")
    return _SPLITTINGS[name]


def _byte_level(file: GgufFile, vocabulary: dict[str, int], splitting: _Splitting) -> Tokenizer:
    merges = [tuple(merge.split(" ")) for merge in file.require(_KEY + "merges")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, as_bytes]), decoders.ByteLevel()
    if splitting.nfc:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(file: GgufFile, vocabulary: dict[str, int], phi3: bool) -> Tokenizer:
    # SentencePiece joins the neighbours that make the best-scored token, so any two parts of a token are a merge.
    scores = file.require(_KEY + "scores")
    ranked = sorted(vocabulary, key=lambda word: -scores[vocabulary[word]])
    cuts = ((word[:cut], word[cut:]) for word in ranked for cut in range(len(word) - 1, 0, -1))
    merges = [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
    unknown = "<unk>" if "<unk>" in vocabulary else None
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefixed = file.metadata.get(_KEY + "add_space_prefix", True)
    if phi3 and prefixed:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first" if prefixed else "never", split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefixed))])
    return tokenizer
