"""Which tokenizer class `AutoTokenizer` picks for a model, and what that class makes of tokenizer.json.

The generic class obeys the file. The others keep only its vocabulary, merges and post-processor, and put their own
steps around them. The tests compare every entry here with transformers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from foredraft.loading.word_patterns import QWEN2, QWEN3_5

GENERIC = "TokenizersBackend"
SPACE = "\u2581"  # how SentencePiece spells a space

Settings = Mapping[str, Any]
"""The contents of tokenizer_config.json."""

# transformers' own class for each model type; None where it has none.
MODEL_TYPES: dict[str, str | None] = {
    **dict.fromkeys(("llama", "smollm3", "exaone4", "gpt_oss", "lfm2", "lfm2_moe", "lfm2_vl")),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")),
    **dict.fromkeys(("granite", "granitemoe", "ministral", "mistral", "mixtral", "olmo2", "olmo3", "phi3"), GENERIC),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    "glm4_moe": GENERIC,
    "gpt2": "GPT2Tokenizer",
}
# transformers ignores the class that the files of these types declare.
_DECLARED_WRONGLY = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")


def class_name(model_type: str, declared: str | None, *, byte_level: bool) -> str | None:
    """`declared` is the class that tokenizer_config.json names. None means that only transformers can tell."""
    if model_type not in MODEL_TYPES:
        return None
    own = MODEL_TYPES[model_type]
    if declared is None or own == GENERIC or model_type in _DECLARED_WRONGLY:
        return own or GENERIC
    declared = declared.removesuffix("Fast")
    if declared == "PreTrainedTokenizer" or (declared == "LlamaTokenizer" and byte_level):
        return GENERIC
    return declared if declared in CLASSES else None


def _gpt2(tokenizer: Tokenizer, settings: Settings) -> None:
    _set_bpe(tokenizer, byte_fallback=False)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()


def _qwen(pattern: str, tokenizer: Tokenizer, settings: Settings) -> None:
    _set_bpe(tokenizer, byte_fallback=False)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()


def _llama(tokenizer: Tokenizer, settings: Settings) -> None:
    _set_bpe(tokenizer, byte_fallback=True)
    prefixed = settings.get("add_prefix_space") in (None, True)
    scheme = "never" if not prefixed else "always" if settings.get("legacy") else "first"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    tokenizer.decoder = sentencepiece_decoder(prefixed)


def _gemma(tokenizer: Tokenizer, settings: Settings) -> None:
    unknown = settings["unk_token"]
    _set_bpe(tokenizer, byte_fallback=True, unknown=unknown["content"] if isinstance(unknown, dict) else unknown)
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = sentencepiece_decoder(prefixed=False)


def sentencepiece_decoder(prefixed: bool) -> decoders.Decoder:
    """`prefixed` says that encoding puts a space before the text, which decoding takes off again."""
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefixed else steps)


def _set_bpe(tokenizer: Tokenizer, *, byte_fallback: bool, unknown: str | None = None) -> None:
    bpe = tokenizer.model
    bpe.dropout, bpe.unk_token, bpe.ignore_merges = None, unknown, False
    bpe.fuse_unk = bpe.byte_fallback = byte_fallback


class TokenizerClass(NamedTuple):
    defaults: Settings
    """The named tokens that it has unless tokenizer_config.json says otherwise."""
    set_steps: Callable[[Tokenizer, Settings], None] | None = None
    """Gives a tokenizer that has only a BPE model its other steps. None if the class obeys the file."""


_END = "<|endoftext|>"
_QWEN_TOKENS = {"unk_token": _END, "eos_token": _END, "pad_token": _END}
CLASSES = {
    GENERIC: TokenizerClass({}),
    "GPT2Tokenizer": TokenizerClass(
        {"unk_token": _END, "bos_token": _END, "eos_token": _END, "pad_token": None}, _gpt2
    ),
    "Qwen2Tokenizer": TokenizerClass(_QWEN_TOKENS, partial(_qwen, QWEN2)),
    "Qwen3_5Tokenizer": TokenizerClass(_QWEN_TOKENS, partial(_qwen, QWEN3_5)),
    "LlamaTokenizer": TokenizerClass({"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}, _llama),
    "GemmaTokenizer": TokenizerClass(
        {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")}, _gemma
    ),
}
