"""Rebuilds a model's tokenizer from the metadata of its GGUF file.

transformers has a converter too, but it splits text as GPT-2 does whenever it doesn't know a file's
pre-tokenizer, SmolLM2's among them, and so can give other ids with no warning.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from foredraft.engine.errors import UnsupportedModelError
from foredraft.engine.vocabulary import from_byte_level, from_byte_token
from foredraft.loading import word_patterns as patterns
from foredraft.loading.gguf_file import GgufFile
from foredraft.loading.gguf_merges import ListedMerges, Merges, Pairs, ScoredMerges
from foredraft.loading.gguf_tokens import KEY, GgufTokens, TokenType
from foredraft.loading.tokenizer_classes import SPACE, sentencepiece_decoder
from foredraft.loading.vocabulary import QuickVocabulary


class _PreTokenizer(NamedTuple):
    """What a file implies by the name of its pre-tokenizer."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    """A word that is in the vocabulary is taken whole, whatever the merges would make of it."""
    bos: bool = False
    nfc: bool = False


_PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2 exaone4 granite-docling mellum": _PreTokenizer((patterns.GPT2,)),
        "smollm refact starcoder minerva-7b": _PreTokenizer((patterns.DIGIT, patterns.GPT2)),
        "dbrx smaug-bpe glm4": _PreTokenizer((patterns.GPT4,)),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": _PreTokenizer((patterns.GPT4,), whole_words=True, bos=True),
        "qwen2 deepseek-r1-qwen": _PreTokenizer((patterns.QWEN2,), nfc=True),
        "qwen35": _PreTokenizer((patterns.QWEN3_5,)),
        "tekken pixtral": _PreTokenizer((patterns.TEKKEN,), whole_words=True, bos=True),
        "gpt-4o": _PreTokenizer((patterns.GPT4O,)),
        "deepseek-llm": _PreTokenizer(patterns.DEEPSEEK_LLM),
        "deepseek-coder": _PreTokenizer(patterns.DEEPSEEK_CODER),
    }.items()
    for name in names.split()
}
_TEMPLATE_KEY = "tokenizer.chat_template"
_LITERAL = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}  # found whole in text, and spelt as they read


class GgufVocabulary(QuickVocabulary):
    """Turns tokens into text by their types, as llama.cpp does. A `tokenizers` decoder sees only their spellings."""

    def __init__(self, file: GgufFile, tokens: GgufTokens) -> None:
        metadata, kind = file.metadata, file.require(KEY + "model")
        if kind == "gpt2" and metadata.get(KEY + "pre") == "gemma4":  # a fine-tune that has only a tokenizer.json
            kind = "gemma4"
        self._tokens, self._byte_level = tokens, kind == "gpt2"
        self._prefixed = kind == "llama" and metadata.get(KEY + "add_space_prefix", True)
        self._merges: Merges
        if kind == "gpt2":
            self._merges, pre_tokenizer = ListedMerges(file.require(KEY + "merges")), _pre_tokenizer(file)
            bos = metadata.get(KEY + "add_bos_token", pre_tokenizer.bos)
        elif kind == "llama":
            self._merges = ScoredMerges(tokens, file.require(KEY + "scores"))
            bos = metadata.get(KEY + "add_bos_token", True)
        elif kind == "gemma4":
            self._merges = ListedMerges(file.require(KEY + "merges"))
            bos = True  # the model needs it, though its first files said otherwise
        else:
            raise UnsupportedModelError(f"its tokenizer is {kind!r}, not 'gpt2', 'llama' or 'gemma4'")
        is_phi3 = kind == "llama" and file.require("general.architecture") == "phi3"
        named = tokens.named()
        before = named.get("bos_token") if bos else None
        after = named.get("eos_token") if metadata.get(KEY + "add_eos_token") else None
        templates = {
            key.removeprefix(_TEMPLATE_KEY).removeprefix(".") or "default": text
            for key, text in metadata.items()
            if key == _TEMPLATE_KEY or key.startswith(_TEMPLATE_KEY + ".")
        }

        def build(pairs: Pairs) -> Tokenizer:
            if self._byte_level:
                backend = _byte_level(tokens.ids, pairs, pre_tokenizer)
            else:
                backend = _sentencepiece(tokens.ids, pairs, self._prefixed)
            backend.add_tokens(_added_tokens(tokens, swallow_blanks=is_phi3))
            backend.post_processor = _post_processor(tokens.ids, before, after)
            return backend

        def for_transformers() -> Any:
            return _transformers_tokenizer(quick if self._byte_level else build(self._merges.pairs()), named, templates)

        # With no pairs, a SentencePiece tokenizer stops at single characters, which `encode` then joins.
        quick = build(self._merges.pairs() if self._byte_level else [])
        super().__init__(quick, named, templates, for_transformers)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if self._byte_level or self._handed_over:
            return super().encode(text, add_special_tokens=add_special_tokens)
        found = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        tokens, joined = self._tokens, list[int]()
        for is_text, run in groupby(found, lambda token: tokens.types[token] == TokenType.NORMAL):
            if is_text:
                run = map(tokens.ids.__getitem__, self._merges.apply([tokens.spellings[token] for token in run]))
            joined += run
        return joined

    def token_bytes(self, token: int) -> bytes:
        if token >= len(self._tokens.spellings):  # the user added it, or it only pads the logits
            return super().token_bytes(token)
        spelling, kind = self._tokens.spellings[token], self._tokens.types[token]
        if kind == TokenType.NORMAL:
            return from_byte_level(spelling) if self._byte_level else spelling.replace(SPACE, " ").encode()
        if kind == TokenType.BYTE:
            return from_byte_token(spelling)
        return spelling.encode() if kind in _LITERAL else b""

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool) -> str:
        shown = [token for token in tokens if not (skip_special_tokens and self._is_special(token))]
        text = b"".join(map(self.token_bytes, shown)).decode(errors="replace")
        return text.removeprefix(" ") if self._prefixed else text

    def _is_special(self, token: int) -> bool:
        if token >= len(self._tokens.types):
            return token in self.special_tokens
        return self._tokens.types[token] in (TokenType.UNKNOWN, TokenType.CONTROL)


def _pre_tokenizer(file: GgufFile) -> _PreTokenizer:
    name = file.metadata.get(KEY + "pre", "default")
    if name not in _PRE_TOKENIZERS:
        raise UnsupportedModelError(f"its pre-tokenizer is {name!r}, not one of {', '.join(sorted(_PRE_TOKENIZERS))}")
    return _PRE_TOKENIZERS[name]


def _byte_level(ids: dict[str, int], pairs: Pairs, pre_tokenizer: _PreTokenizer) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ids, pairs, ignore_merges=pre_tokenizer.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, as_bytes]), decoders.ByteLevel()
    if pre_tokenizer.nfc:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(ids: dict[str, int], pairs: Pairs, prefixed: bool) -> Tokenizer:
    """If `prefixed`, a space goes before the text, and again after each added token."""
    unknown = "<unk>" if "<unk>" in ids else None
    tokenizer = Tokenizer(models.BPE(ids, pairs, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    spaces = normalizers.Replace(" ", SPACE)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), spaces]) if prefixed else spaces
    tokenizer.decoder = sentencepiece_decoder(prefixed)
    return tokenizer


def _added_tokens(tokens: GgufTokens, *, swallow_blanks: bool) -> list[AddedToken]:
    """With `swallow_blanks`, the blanks after a chat marker belong to it."""
    return [
        AddedToken(
            spelling,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=swallow_blanks and spelling not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for spelling, kind in zip(tokens.spellings, tokens.types, strict=True)
        if kind in _LITERAL
    ]


def _post_processor(ids: dict[str, int], before: str | None, after: str | None) -> processors.PostProcessor:
    """Puts the tokens `before` and `after` around a text."""
    around = {name: spelling for name, spelling in (("bos", before), ("eos", after)) if spelling is not None}
    template = [name for name in ("bos", "$A", "eos") if name == "$A" or name in around]
    tokens = [{"id": name, "ids": [ids[spelling]], "tokens": [spelling]} for name, spelling in around.items()]
    return processors.TemplateProcessing(single=template, special_tokens=tokens)


def _transformers_tokenizer(backend: Tokenizer, named: Mapping[str, str], templates: Mapping[str, str]) -> Any:
    from transformers import PreTrainedTokenizerFast

    template = templates.get("default") if set(templates) <= {"default"} else dict(templates)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, clean_up_tokenization_spaces=False
    )
    for name, spelling in named.items():  # the constructor would make each a special token, even a padding token "!"
        setattr(tokenizer, name, spelling)
    return tokenizer
