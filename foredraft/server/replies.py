"""The response bodies of the OpenAI protocol."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterable, Sequence
from typing import Any

from foredraft.server.job import Delta, Job
from foredraft.server.logprobs import Logprob, Position
from foredraft.server.protocol import Generation

Json = dict[str, Any]


class Reply:
    """Writes one job's answer, whole or as chunks."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Generation, job: Job, model: str) -> None:
        self._body, self.job = body, job
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._begun: set[int] = set()

    def whole(self, deltas: Iterable[Delta]) -> Json:
        choices = [self._choice(delta) for delta in sorted(deltas, key=lambda delta: delta.index)]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def chunks(self, deltas: Iterable[Delta]) -> list[Json]:
        worth_sending = (
            delta
            for delta in deltas
            if delta.text or delta.logprobs or delta.finish_reason or self._body.return_token_ids
        )
        return [self._chunk([self._choice(delta)], None) for delta in worth_sending]

    def last_chunks(self) -> list[Json]:
        return [self._chunk([], self._usage())] if self._with_usage else []

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        return chunk | {"usage": usage} if self._with_usage else chunk

    def _choice(self, delta: Delta) -> Json:
        first = delta.index not in self._begun
        self._begun.add(delta.index)
        choice = {
            "index": delta.index,
            **self._content(delta, first),
            "logprobs": None if delta.logprobs is None else self._logprobs(delta.logprobs, delta.index),
            "finish_reason": delta.finish_reason,
        }
        return choice | {"token_ids": delta.tokens} if self._body.return_token_ids else choice

    def _content(self, delta: Delta, first: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, positions: list[Position], index: int) -> Json:
        raise NotImplementedError

    def _usage(self) -> Json:
        choices, prediction = self.job.choices, self.job.prediction
        firsts = choices[:: self._body.n]  # a prompt counts once, however many samples it has
        prompt = sum(choice.prompt_tokens for choice in firsts)
        cached = sum(choice.cached_tokens for choice in firsts)
        answers = [choice.request.new_tokens for choice in choices]
        accepted = sum(common_length(answer, prediction) for answer in answers) if prediction else 0
        return {
            "prompt_tokens": prompt,
            "completion_tokens": sum(map(len, answers)),
            "total_tokens": prompt + sum(map(len, answers)),
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": len(prediction) * len(answers) - accepted,
            },
        }


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def chunks(self, deltas: Iterable[Delta]) -> list[Json]:
        """An empty chunk opens each choice, in order: OpenAI's client files choices by their first appearance."""
        unopened = () if self._begun else self.job.choices
        empty = (Delta(each.index, "", [], [] if each.recorder else None, None) for each in unopened)
        return [self._chunk([self._choice(delta)], None) for delta in empty] + super().chunks(deltas)

    def _content(self, delta: Delta, first: bool) -> Json:
        if not self.job.stream:
            return {"message": {"role": "assistant", "content": delta.text, "refusal": None}}
        return {"delta": {"role": "assistant", "content": delta.text} if first else {"content": delta.text}}

    def _logprobs(self, positions: list[Position], index: int) -> Json:
        def entry(logprob: Logprob) -> Json:
            return {"token": logprob.text, "logprob": logprob.value, "bytes": list(logprob.spelling)}

        content = [entry(each.chosen) | {"top_logprobs": list(map(entry, each.likeliest))} for each in positions]
        return {"content": content, "refusal": None}


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, delta: Delta, first: bool) -> Json:
        echo = self.job.echoes[delta.index // self._body.n] if first and self.job.echoes else ""
        return {"text": echo + delta.text}

    def _logprobs(self, positions: list[Position], index: int) -> Json:
        prompt = self._body.prompts[index // self._body.n]
        start = len(prompt) if isinstance(prompt, str) else 0
        return {
            "tokens": [each.chosen.text for each in positions],
            "token_logprobs": [each.chosen.value for each in positions],
            "top_logprobs": [{one.text: one.value for one in (*each.likeliest, each.chosen)} for each in positions],
            "text_offset": [start + each.offset for each in positions],
        }


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the longest common subsequence, with a row of the usual table in one integer's bits."""
    places: dict[int, int] = {}
    for place, token in enumerate(first):
        places[token] = places.get(token, 0) | 1 << place
    row = ones = (1 << len(first)) - 1  # a zero bit marks a place where the row's value goes up
    for token in second:
        matches = row & places.get(token, 0)
        row = ((row + matches) | (row - matches)) & ones
    return len(first) - row.bit_count()
