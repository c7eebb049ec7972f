"""The one thread that runs the model, and the only ways in and out of it."""

from __future__ import annotations

import logging
import threading
from collections import deque
from contextlib import suppress

from foredraft.api.engine import Engine
from foredraft.server.batch import Batch
from foredraft.server.errors import ApiError
from foredraft.server.job import Delta, Job, Mailbox
from foredraft.server.metrics import Metrics
from foredraft.server.room import Room
from foredraft.server.settings import Settings

log = logging.getLogger("foredraft")

_News = list[tuple[Mailbox, Delta | ApiError]]


class Worker:
    """Other threads leave orders, which it reads between steps. It never waits for them."""

    def __init__(self, engine: Engine, settings: Settings, room: Room, metrics: Metrics) -> None:
        self._capacity = settings.capacity
        self._batch = Batch(engine, settings.max_batch, room, metrics, self._report)
        self._mailboxes: dict[Job, Mailbox] = {}
        self._news: _News = []

        self._changed = threading.Condition()  # guards the three below
        self._orders: deque[tuple[Job, Mailbox | None]] = deque()  # without a mailbox: forget the job
        self._held = 0  # sequences
        self._stopped = False

        self._thread = threading.Thread(target=self._run, name="foredraft-worker", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return not self._stopped

    def require_room(self, sequences: int) -> None:
        if self._stopped:
            raise _stopping()
        if self._held + sequences > self._capacity:
            message = f"the server is at its limit of {self._capacity} running and queued sequences; try again soon"
            raise ApiError(429, message, code="queue_full")

    def submit(self, job: Job) -> Mailbox:
        """Queue a job, from the event loop that will read its mailbox. `release` must follow."""
        mailbox = Mailbox(len(job.choices))
        with self._changed:
            self.require_room(len(job.choices))
            self._held += len(job.choices)
            self._orders.append((job, mailbox))
            self._changed.notify()
        return mailbox

    def release(self, job: Job) -> None:
        """Nobody reads this job any more: what is left of it ends before the next step."""
        with self._changed:
            self._orders.append((job, None))
            self._changed.notify()

    def stop(self) -> None:
        """End every job with a 503 once the current step is over."""
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _run(self) -> None:
        try:
            while self._read_orders():
                size = len(self._batch)
                if size:
                    self._batch.step()
                with self._changed:  # before clients hear of it, so that their next requests find the room
                    self._held -= size - len(self._batch)
                self._batch.update_gauges()
                self._deliver()
        except Exception:
            log.exception("the worker failed; restart the server")
        finally:
            self.stop()
            self._read_orders()
            self._news += [(mailbox, _stopping()) for job, mailbox in self._mailboxes.items() if job in self._batch]
            self._deliver()
            for job in self._mailboxes:
                self._batch.drop(job)

    def _read_orders(self) -> bool:
        """Wait until there is something to do. False once it is time to stop."""
        with self._changed:
            self._changed.wait_for(lambda: self._orders or self._stopped or len(self._batch))
            while self._orders:
                job, mailbox = self._orders.popleft()
                if mailbox:
                    self._mailboxes[job] = mailbox
                    self._batch.add(job)
                else:
                    size = len(self._batch)
                    self._batch.drop(job)
                    self._held -= size - len(self._batch)
                    del self._mailboxes[job]
            return not self._stopped

    def _report(self, job: Job, news: Delta | ApiError) -> None:
        self._news.append((self._mailboxes[job], news))

    def _deliver(self) -> None:
        """Wake each event loop once a step, however many of its jobs have news."""
        news, self._news = self._news, []
        for loop in {mailbox.loop for mailbox, _ in news}:
            with suppress(RuntimeError):  # it has closed
                loop.call_soon_threadsafe(_put, [each for each in news if each[0].loop is loop])


def _put(news: _News) -> None:
    for mailbox, item in news:
        mailbox.put(item)


def _stopping() -> ApiError:
    return ApiError(503, "the server is stopping; send the request again", code="stopping")
