"""Notes the model's own log probabilities of the tokens that a request commits."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from torch import Tensor

from foredraft.engine.text import TextStream
from foredraft.server.vocabulary import Vocabulary

_IMPOSSIBLE = -9999.0  # the protocol's stand-in for minus infinity, which JSON lacks


@dataclass(frozen=True, slots=True)
class Logprob:
    spelling: bytes
    value: float

    @property
    def text(self) -> str:
        """Part of a character is written as escapes, so that different tokens stay different."""
        try:
            return self.spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.spelling)


@dataclass(frozen=True, slots=True)
class Position:
    offset: int
    """Where its token starts in the answer's text."""
    chosen: Logprob
    likeliest: list[Logprob]


class LogprobRecorder:
    def __init__(self, vocabulary: Vocabulary, alternatives: int, text: TextStream) -> None:
        self._vocabulary, self._alternatives, self._text = vocabulary, alternatives, text
        self._held: deque[Position] = deque()
        self._shown = 0  # characters

    def note(self, logits: Tensor, token: int) -> None:
        """Called before `token` is committed."""
        logprobs = logits.log_softmax(-1).nan_to_num_(_IMPOSSIBLE).clamp_(min=_IMPOSSIBLE)
        top = logprobs.topk(min(self._alternatives, len(logprobs)))
        pairs = zip([token, *top.indices.tolist()], [logprobs[token].item(), *top.values.tolist()], strict=True)
        chosen, *likeliest = (Logprob(self._vocabulary.bytes_of(each), value) for each, value in pairs)
        self._held.append(Position(len(self._text.text), chosen, likeliest))

    def take(self, piece: str, *, final: bool) -> list[Position]:
        """Those of the tokens that start in `piece`, the text just taken. A stop string's never come."""
        self._shown += len(piece)
        everything = final and not self._text.stopped
        taken = []
        while self._held and (everything or self._held[0].offset < self._shown):
            taken.append(self._held.popleft())
        return taken
