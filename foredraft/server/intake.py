"""Turns a parsed body into a job, or refuses it. Tokenising takes a while, so this runs in a thread."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic

from foredraft.api.engine import Engine, Options, TextRequest
from foredraft.api.prompts import Prompt, encode_prediction
from foredraft.engine.errors import InputError
from foredraft.engine.sampler import Processor, Sampler
from foredraft.engine.text import TextStream
from foredraft.server.errors import ApiError
from foredraft.server.grammar import Grammar
from foredraft.server.job import Choice, Job
from foredraft.server.logprobs import LogprobRecorder
from foredraft.server.processors import LogitBias, Penalties
from foredraft.server.protocol import ChatBody, CompletionBody, Generation, text_of
from foredraft.server.room import Room
from foredraft.server.settings import MAX_CHOICES, MAX_LOGPROBS, Settings
from foredraft.server.vocabulary import Vocabulary


class Intake:
    def __init__(self, engine: Engine, settings: Settings, room: Room) -> None:
        self.engine, self.settings, self.room = engine, settings, room
        self.name = settings.name or engine.target.name
        self.context = min(engine.backend.context_limit, room.longest)
        """The most tokens of a prompt and its answer."""
        self._vocabulary = Vocabulary(engine)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"there is no model {name!r:.200} here; this server has {self.name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def job(self, body: Generation) -> Job:
        arrived = monotonic()
        self.check_model(body.model)
        body.check()
        prompts, most = body.prompts, min(MAX_CHOICES, self.settings.capacity)
        if len(prompts) * body.n > most:
            raise ApiError(400, f"{len(prompts) * body.n} choices are asked for; the limit is {most}", param="n")
        options, prediction, grammar = _options(body), self._prediction(body), self._grammar(body)
        choices: list[Choice] = []
        for prompt in prompts:
            first = self._request(prompt, body, options)
            first.hints = [*first.hints, prediction] if prediction else first.hints
            for sample in range(body.n):
                sampler = Sampler(options, sample, self._processors(body, grammar))
                choices.append(self._choice(len(choices), first, sampler, body))
        if body.alternatives is not None:
            self._prepare_logprobs(choices, body.alternatives)
        echo = isinstance(body, CompletionBody) and body.echo
        echoes = [each if isinstance(each, str) else self.engine.decode(each) for each in prompts] if echo else []
        return Job(choices, body.stream, prediction, echoes, arrived)

    def _request(self, prompt: Prompt, body: Generation, options: Options) -> TextRequest:
        """The request that each sample of `prompt` is a copy of."""
        param = "messages" if isinstance(body, ChatBody) else "prompt"
        with _blaming(param):
            request = self.engine.request(prompt, options)
        size, wanted = request.prompt_size, body.token_limit
        free = min(self.engine.backend.context_limit, self.room.longest - len(request.source or ())) - size
        if free < (1 if wanted is None else wanted):
            message = (
                f"the prompt has {len(request.source or request.tokens)} tokens and the answer may have "
                f"{wanted or 1}, past the context of {self.context}; shorten the prompt or lower max_tokens"
            )
            raise ApiError(400, message, param=param, code="context_length_exceeded")
        request.max_new_tokens = free if wanted is None else wanted
        request.private, request.cache_salt = not self.settings.learn_across_requests, body.cache_salt
        return request

    def _choice(self, index: int, first: TextRequest, sampler: Sampler, body: Generation) -> Choice:
        continues_text = isinstance(body, CompletionBody) and first.source is None
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        text = TextStream(self.engine.decode, first.tokens if continues_text else (), stops)
        recorder = None if body.alternatives is None else LogprobRecorder(self._vocabulary, body.alternatives, text)
        return Choice(index, replace(first, sampler=sampler, text=text, stop_rules=()), recorder)

    def _prepare_logprobs(self, choices: list[Choice], alternatives: int) -> None:
        count = (1 + alternatives) * sum(choice.request.max_new_tokens for choice in choices)
        if count > MAX_LOGPROBS:
            message = f"the answer may have {count} logprobs, past the limit of {MAX_LOGPROBS}; lower max_tokens or n"
            raise ApiError(400, message, param="logprobs")
        self._vocabulary.bytes_of(0)  # build its table here, where no other request waits

    def _prediction(self, body: Generation) -> list[int]:
        text = text_of(body.prediction.content, "") if body.prediction else ""
        if not text:
            return []
        with _blaming("prediction"):
            tokens = encode_prediction(text, self.engine.tokenizer, self.context)
            if (size := len(tokens)) > self.context:
                raise InputError(f"the prediction has {size} tokens, past the context of {self.context}; shorten it")
        special = set(self.engine.tokenizer.all_special_ids)
        return [token for token in tokens if token not in special and token < self.engine.backend.vocab_size]

    def _grammar(self, body: Generation) -> Grammar | None:
        schema = body.response_format.definition if body.response_format else None
        if schema is None:
            return None
        with _blaming("response_format"):
            return Grammar.of_schema(schema, self._vocabulary.table())

    def _processors(self, body: Generation, grammar: Grammar | None) -> list[Processor]:
        processors: list[Processor] = []
        if body.presence_penalty or body.frequency_penalty:
            processors.append(Penalties(body.presence_penalty, body.frequency_penalty))
        if biases := {int(token): bias for token, bias in body.logit_bias.items()}:
            if max(biases) >= (size := self.engine.backend.vocab_size):
                message = f"logit_bias names token {max(biases)}, not an id from 0 to {size - 1}"
                raise ApiError(400, message, param="logit_bias")
            processors.append(LogitBias(biases))
        return [*processors, grammar.copy()] if grammar else processors


def _options(body: Generation) -> Options:
    return Options(
        temperature=body.temperature,
        top_k=max(body.top_k, 0),
        top_p=body.top_p,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        seed=body.seed,
        stop=body.stop,
        raw=True,  # a completion's text gets no template, and messages always do
    )


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        code = "context_length_exceeded" if "context of" in str(error) else None
        raise ApiError(400, str(error), param=param, code=code) from None
