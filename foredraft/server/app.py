"""The routes, and the service behind them."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.responses import Response

from foredraft import __version__
from foredraft.api.engine import Engine
from foredraft.engine.errors import ForedraftError
from foredraft.server.answer import Answer
from foredraft.server.errors import ApiError, json_response
from foredraft.server.guard import Guard
from foredraft.server.intake import Intake
from foredraft.server.metrics import Metrics
from foredraft.server.protocol import ChatBody, CompletionBody, Generation, refusal
from foredraft.server.replies import ChatReply, CompletionReply, Reply
from foredraft.server.room import Room
from foredraft.server.settings import Settings
from foredraft.server.worker import Worker


class Service:
    """An engine at work. `app` is its ASGI application."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.settings, self.metrics = settings, Metrics()
        room = Room.measure(engine, settings.max_cache)
        self.intake = Intake(engine, settings, room)
        self.worker = Worker(engine, settings, room, self.metrics)
        self.app = _routes(self)
        self._created = int(time.time())
        self._in_intake = 0

    async def answer(self, body: Generation, reply: type[Reply]) -> Response:
        self.worker.require_room(self._in_intake + 1)  # refuse before the work of tokenising
        self._in_intake += 1
        try:
            job = await asyncio.to_thread(self.intake.job, body)
        except Exception as error:  # left to Starlette, an unforeseen one would cost the client its connection
            raise ApiError.of(error) from None
        finally:
            self._in_intake -= 1
        return Answer(self.worker, reply(body, job, self.intake.name), self.settings.client_timeout)

    def card(self) -> dict[str, Any]:
        card = {"id": self.intake.name, "object": "model", "created": self._created, "owned_by": "foredraft"}
        return card | {"max_model_len": self.intake.context}


def _routes(service: Service) -> FastAPI:
    # No pages of docs: they would load their scripts from another host.
    app = FastAPI(title="Foredraft", version=__version__, docs_url=None, redoc_url=None, responses=_REFUSED)
    app.add_middleware(Guard, settings=service.settings, metrics=service.metrics)
    for kind in (ForedraftError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    @app.post("/v1/chat/completions")
    async def chat(body: ChatBody) -> Response:
        return await service.answer(body, ChatReply)

    @app.post("/v1/completions")
    async def complete(body: CompletionBody) -> Response:
        return await service.answer(body, CompletionReply)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [service.card()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.intake.check_model(name)
        return json_response(service.card())

    @app.get("/health")
    async def health() -> Response:
        if not service.worker.alive:
            raise ApiError(503, "the worker has stopped")
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        encode, content_type = choose_encoder("")
        return Response(encode(service.metrics.registry), headers={"content-type": content_type})

    return app


_REFUSED: dict[int | str, dict[str, Any]] = {"4XX": {"description": "A refusal, in OpenAI's error shape"}}


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return refusal(error.errors()).response()
    if isinstance(error, HTTPException):
        response = ApiError(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}").response()
        response.headers.update(error.headers or {})
        return response
    return ApiError.of(error).response()
