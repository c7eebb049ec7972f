"""Lets a model with another tokenizer draft, by way of text (string-level matching, arXiv 2502.05202)."""

from __future__ import annotations

from typing import Any

from foredraft.candidates.draft import Draft
from foredraft.engine.prefix_cache import shared_length
from foredraft.engine.request import Request
from foredraft.engine.tree import Tree

_NEIGHBOURS = 4  # tokens of context: how text is split, and whether it has a space, depends on them


def same_vocabulary(first: Any, second: Any) -> bool:
    """Whether ids mean the same to both tokenizers, but for a few added or special tokens.
    Without tokenizers to compare, they are taken to."""
    if first is None or second is None or first is second:
        return True
    ours, theirs = first.get_vocab().items(), second.get_vocab().items()
    return len(ours & theirs) >= 0.98 * min(len(ours), len(theirs))


class Retokeniser:
    """Keeps, for each request, a shadow that holds the same text in the draft model's tokens."""

    def __init__(self, target: Any, drafter: Any, vocab_size: int) -> None:
        self._target, self._drafter, self._vocab_size = target, drafter, vocab_size
        self._shadows: dict[Request, Request] = {}

    def shadow(self, request: Request) -> Request:
        shadow = self._shadows.get(request) or self._shadows.setdefault(request, Request([], 0))
        shadow.tokens = _encode(self._drafter, _decode(self._target, request.tokens)) or [0]
        shadow.max_new_tokens = len(shadow.tokens) + 2 * request.remaining
        return shadow

    def release(self, request: Request) -> Request | None:
        return self._shadows.pop(request, None)

    def tell(self, draft: Draft, chain: Tree, name: str) -> None:
        """Put a chain that was drafted for the shadow into `draft`, in the target's tokens."""
        context = self._shadows[draft.request].tokens[-_NEIGHBOURS:]
        text = _decode(self._drafter, [*context, *chain.tokens]).removeprefix(_decode(self._drafter, context))
        before = _decode(self._target, draft.request.tokens[-_NEIGHBOURS:])
        old, new = _encode(self._target, before), _encode(self._target, before + text)
        tokens = new[len(old) :] if shared_length(old, new) == len(old) else _encode(self._target, text)
        for depth, token in enumerate(tokens):
            if token >= self._vocab_size:
                break
            draft.tell(tuple(tokens[:depth]), name, {token: chain.probs[-1] ** (1 / len(tokens))})


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _decode(tokenizer: Any, tokens: list[int]) -> str:
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
