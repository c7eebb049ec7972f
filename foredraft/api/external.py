"""Makes an engine of a model that runs in another runtime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from foredraft.api.backends import as_target
from foredraft.api.engine import DEFAULT_PREFIX_CACHE, Engine
from foredraft.api.options import Options
from foredraft.candidates.registry import DraftChoice, make_drafter
from foredraft.engine.errors import InputError
from foredraft.kernels.external.backend import ExternalBackend
from foredraft.kernels.external.layouts import CausalLayout
from foredraft.kernels.external.protocol import Kernel


def wrap_kernel(
    kernel: Kernel,
    tokenizer: Any = None,
    *,
    layout: CausalLayout | None = None,
    end_tokens: Sequence[int] = (),
    draft: DraftChoice = "auto",
    budget: int | None = None,
    prefix_cache: int = DEFAULT_PREFIX_CACHE,
) -> Engine:
    """An engine like that of `load`. Without a tokenizer, prompts are token ids and results have no text."""
    Options(end_tokens=end_tokens)  # checks them
    backend = ExternalBackend(kernel, layout)
    target = as_target(backend, tokenizer, type(kernel).__name__, device=str(kernel.spec.device))
    settings = SimpleNamespace(eos_token_id=[int(token) for token in end_tokens] or None)
    if tokenizer is not None:
        return Engine(target, settings, draft=draft, budget=budget, prefix_cache=prefix_cache)
    stand_in = replace(target, tokenizer=_NoTokenizer())
    engine = Engine(stand_in, settings, draft="none", budget=budget, prefix_cache=prefix_cache)
    engine.target, engine.drafter = target, make_drafter(draft, target)  # drafters must see that there is none
    return engine


class _NoTokenizer:
    eos_token_id = chat_template = None

    def decode(self, tokens: Sequence[int], **_: Any) -> str:
        return ""

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise InputError("this kernel was wrapped without a tokenizer; give token ids, or pass one to wrap_kernel")

    @property
    def added_tokens_decoder(self) -> Any:
        """Asked for when there are stop strings, which need text."""
        return self()
