"""Turns what a user passes as a prompt into token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from foredraft.engine.errors import InputError

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Sequence[int]
"""Text, a conversation of {"role", "content"} dicts, or token ids."""

_LONG_TOKEN = 32  # characters; text with more than this for each place in the context is likely too long


def is_batch(prompts: Any) -> bool:
    """Whether this is a list of prompts rather than one. An empty list is a list of none."""
    prompts = as_python(prompts)
    return isinstance(prompts, (list, tuple)) and (not prompts or isinstance(as_python(prompts[0]), (str, list, tuple)))


def as_python(prompt: Any) -> Any:
    """Tensors, arrays and their scalars as lists and numbers."""
    return prompt.tolist() if hasattr(prompt, "tolist") else prompt


def encode(prompt: Prompt, tokenizer: Any, *, raw: bool = False, limit: int | None = None) -> tuple[list[int], bool]:
    """A prompt's ids, and whether a chat template made them. Text gets one unless `raw`.

    Text far past `limit` tokens is refused without being read to its end.
    """
    prompt = as_python(prompt)
    if not isinstance(prompt, (str, list, tuple)):
        raise InputError(f"a prompt is text, a list of messages or a list of token ids, not {type(prompt).__name__}")
    if not prompt or (isinstance(prompt, str) and not raw and prompt.isspace()):
        raise InputError("the prompt is empty; give some text")
    if is_batch(prompt):
        raise InputError(f"one prompt is wanted here, not a list of {len(prompt)}")
    if isinstance(prompt, str):
        if raw or not tokenizer.chat_template:
            return _tokenize(prompt, tokenizer, limit, add_special_tokens=True), False
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt[0], Mapping):
        return [as_python(token) for token in prompt], False
    return _tokenize(_chat_text(prompt, tokenizer), tokenizer, limit, add_special_tokens=False), True


def encode_prediction(text: str, tokenizer: Any, limit: int | None = None) -> list[int]:
    return _tokenize(text, tokenizer, limit, "prediction", add_special_tokens=True)


def _tokenize(text: str, tokenizer: Any, limit: int | None, what: str = "prompt", **options: Any) -> list[int]:
    _check_unicode(text, what)
    if limit is not None and len(text) > (sample := (limit + 64) * _LONG_TOKEN):
        size = len(tokenizer(text[:sample], verbose=False, **options)["input_ids"])
        if size > limit + 64:
            raise InputError(f"the {what} has over {size} tokens, past the model's context of {limit}; shorten it")
    return tokenizer(text, verbose=False, **options)["input_ids"]


def _chat_text(messages: Sequence[Any], tokenizer: Any) -> str:
    for place, message in enumerate(messages, 1):
        if not (isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise InputError(f'message {place} must have a "role" and a "content", both text')
        _check_unicode(message["content"])  # here, so that the error counts characters as the user would
    if not tokenizer.chat_template:
        raise InputError("this model has no chat template, so it can't take messages; give plain text")
    try:
        return tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
    except Exception as error:  # templates raise what they like, for instance when roles don't alternate
        raise InputError(f"the model's chat template refused the messages: {error}") from error


def _check_unicode(text: str, what: str = "prompt") -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the {what} is not valid Unicode at character {error.start}; save it as UTF-8") from None
