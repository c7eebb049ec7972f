"""Drafts with the assistant that is published beside a Gemma 4 model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from foredraft.candidates.neural import FeatureDrafter, PendingTree
from foredraft.candidates.published.assistant_config import AssistantConfig
from foredraft.candidates.published.assistant_gguf import GgufAssistant
from foredraft.candidates.published.assistant_network import AssistantContext, AssistantNetwork
from foredraft.candidates.published.file import PublishedFile
from foredraft.candidates.published.parts import Parts, check_dtype
from foredraft.engine.capabilities import HasReadableCache, capability
from foredraft.engine.guesser import Cost
from foredraft.engine.request import Request
from foredraft.engine.step import Verified
from foredraft.engine.target import Target
from foredraft.engine.tree import ROOT
from foredraft.loading.gguf_file import GgufFile


class AssistantDrafter(FeatureDrafter):
    """It reads the target's KV cache, so it needs no prefill, and sees a prefix that came from the prefix cache too."""

    name = "head"
    cost = Cost("pass", max_tokens=8, min_confidence=0.1)
    logit_error = 1.0  # it is trained on the target's distributions
    wants_hidden = True
    backend: AssistantNetwork

    def __init__(self, source: Any, dtype: str = "int8") -> None:
        """`source` is the assistant's folder, its GGUF file, or the assistant as a transformers model."""
        super().__init__()
        check_dtype(dtype)
        layout = GgufAssistant if isinstance(source, GgufFile) else AssistantConfig
        self._file, self.dtype = PublishedFile(layout, source), dtype
        self._contexts: dict[Request, AssistantContext] = {}
        self._features: dict[Request, tuple[int, Tensor]] = {}  # the request's length, and its last token's feature

    def bind(self, target: Target) -> None:
        lender = capability(target.backend, HasReadableCache)
        self.wants_layers = self._file.layers_in(target.backend)
        with self._file.named():
            self.backend = AssistantNetwork(Parts(self._file, target.backend, self.dtype), lender)
        self.vocab_size = self.input_size = target.backend.vocab_size

    def observe(self, verified: Sequence[Verified]) -> None:
        super().observe(verified)
        for entry in verified:
            nodes, length = [ROOT, *entry.path], len(entry.request.tokens)
            committed = length - entry.length  # after a rewind, the last token may not be of this step
            if 0 < committed <= len(nodes):
                self._features[entry.request] = length, entry.hidden[1 + nodes[committed - 1]]

    def release(self, request: Request) -> None:
        self._contexts.pop(request, None)
        self._features.pop(request, None)

    def open_tree(self, request: Request) -> PendingTree | None:
        length, feature = self._features.get(request, (0, None))
        if feature is None or length != len(request.tokens) or request.cache is None:
            return None
        if request not in self._contexts:
            self._contexts[request] = self.backend.open(request.cache)
        self._contexts[request].features = {ROOT: feature}
        return PendingTree(self._contexts[request])
