"""The server as one process: its socket, its start, and its drain on a signal."""

from __future__ import annotations

import asyncio
import atexit
import gc
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future

import uvicorn

from foredraft.api.engine import Engine
from foredraft.engine.errors import InputError
from foredraft.server.app import Service
from foredraft.server.settings import Settings

_LAST_WORDS = 5  # seconds after the drain for the 503s to be written


def serve(
    load: Callable[[], Engine], settings: Settings, host: str, port: int, announce: Callable[[str], None]
) -> None:
    """Serve until SIGTERM or SIGINT. `announce` gets the base URL once the model is loaded."""
    with listen(host, port) as listener:  # first, so that a port in use is told before a long download
        service = start(load, settings)
        server = HttpServer(service)
        # uvicorn raises a signal again after it has drained. With this handler the exit is then a clean one.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        announce(base_url(*listener.getsockname()[:2]))
        try:
            server.run([listener])
        finally:
            service.worker.close()


def start(load: Callable[[], Engine], settings: Settings) -> Service:
    """Load on a thread that then ends. OpenMP keeps a team for each thread that has used it, and
    stops spinning at its barriers once the teams together outnumber the cores."""
    started: Future[Service] = Future()

    def build() -> None:
        try:
            started.set_result(Service(load(), settings))
        except BaseException as error:
            started.set_exception(error)

    threading.Thread(target=build, daemon=True).start()
    service = started.result()
    gc.freeze()  # or each full collection would walk all of torch and transformers, in the middle of a step
    atexit.register(gc.unfreeze)  # extensions report what is still frozen at exit as leaked
    return service


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"cannot listen on {host} port {port}: {error}; choose another --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token's chunk must not wait for the next
    return listener


def base_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


class HttpServer(uvicorn.Server):
    """On shutdown it takes no new connection, and gives the requests that it has time to finish."""

    def __init__(self, service: Service) -> None:
        self._service = service
        grace = service.settings.drain_timeout + _LAST_WORDS
        super().__init__(uvicorn.Config(service.app, log_level="warning", ws="none", timeout_graceful_shutdown=grace))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._service.settings.drain_timeout, self._service.worker.stop)
        await super().shutdown(sockets)
