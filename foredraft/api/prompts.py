"""Turns what a user passes as a prompt into token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from foredraft.engine.errors import InputError

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Sequence[int]
"""Text, a conversation of {"role", "content"} dicts, or token ids."""


def is_batch(prompts: Any) -> bool:
    """Whether this is a list of prompts rather than one."""
    if hasattr(prompts, "ndim"):
        return prompts.ndim > 1
    return isinstance(prompts, (list, tuple)) and all(
        isinstance(item, (str, list, tuple)) or getattr(item, "ndim", 0) for item in prompts
    )


def encode(prompt: Prompt, tokenizer: Any, *, raw: bool = False) -> tuple[list[int], bool]:
    """A prompt's ids, and whether a chat template made them. Text gets one unless `raw`."""
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if not isinstance(prompt, (str, list, tuple)):
        raise InputError(f"a prompt is text, a list of messages or a list of token ids, not {type(prompt).__name__}")
    if not prompt or (isinstance(prompt, str) and not raw and prompt.isspace()):
        raise InputError("the prompt is empty; give some text")
    if isinstance(prompt, str):
        if raw or not tokenizer.chat_template:
            return tokenizer(_valid_text(prompt), verbose=False)["input_ids"], False
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt[0], Mapping):
        return [int(token) if isinstance(token, Integral) else token for token in prompt], False  # type: ignore[misc]
    return tokenizer(_chat_text(prompt, tokenizer), add_special_tokens=False, verbose=False)["input_ids"], True


def _chat_text(messages: Sequence[Any], tokenizer: Any) -> str:
    for place, message in enumerate(messages, 1):
        if not (isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise InputError(f'message {place} must have a "role" and a "content", both text')
    if not tokenizer.chat_template:
        raise InputError("this model has no chat template, so it can't take messages; give plain text")
    try:
        return _valid_text(tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False))
    except InputError:
        raise
    except Exception as error:  # templates raise what they like, for instance when roles don't alternate
        raise InputError(f"the model's chat template refused the messages: {error}") from error


def _valid_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt is not valid Unicode at character {error.start}; save it as UTF-8") from None
    return text
