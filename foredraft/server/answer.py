"""The response that runs a job for as long as its client listens."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from foredraft.server.errors import ApiError, json_response, to_json
from foredraft.server.job import Delta, Mailbox
from foredraft.server.replies import Json, Reply
from foredraft.server.worker import Worker

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Answer(Response):
    """Starlette's own responses notice a client's leaving only when they write, and a job that is
    queued, in prefill or not streamed writes nothing for a long while."""

    def __init__(self, worker: Worker, reply: Reply, patience: float) -> None:
        super().__init__()
        self._worker, self._reply, self._patience = worker, reply, patience

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._reply.job
        mailbox = self._worker.submit(job)
        writing = self._stream(mailbox, send) if job.stream else self._whole(mailbox, scope, receive, send)
        tasks = [asyncio.ensure_future(writing), asyncio.ensure_future(_departure(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        except OSError:
            pass  # the client has gone, or has stopped reading (a TimeoutError)
        finally:
            self._worker.release(job)
            for task in tasks:
                task.cancel()

    async def _whole(self, mailbox: Mailbox, scope: Scope, receive: Receive, send: Send) -> None:
        deltas: list[Delta] = []
        while not mailbox.done:
            deltas += await mailbox.take()
        await json_response(self._reply.whole(deltas))(scope, receive, send)

    async def _stream(self, mailbox: Mailbox, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not mailbox.done:
                if chunks := self._reply.chunks(await mailbox.take()):
                    await self._write(send, _events(chunks), more=True)
            last = self._reply.last_chunks()
        except ApiError as error:
            last = [error.body()]
        await self._write(send, _events(last) + b"data: [DONE]\n\n", more=False)

    async def _write(self, send: Send, data: bytes, *, more: bool) -> None:
        with anyio.fail_after(self._patience):  # before Python 3.12, asyncio.wait_for can swallow a cancellation
            await send({"type": "http.response.body", "body": data, "more_body": more})


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: " + to_json(chunk) + b"\n\n" for chunk in chunks)


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
