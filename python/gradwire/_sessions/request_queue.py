"""The queue before the executor. It runs one job at a time, in order of arrival."""

import collections
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from gradwire._sessions.threads import start_thread
from gradwire._sessions.turns import ClientScheduler, TurnRequest

# How often the patience of a quiet client is looked at, while others wait for its turn.
_TURN_POLL_SECONDS = 0.02


class Job(NamedTuple):
    run: Callable[[], None]
    """It has the executor to itself, and does not raise."""
    then: Callable[[bool], None] | None = None
    """What follows, once the executor is free. It is told whether it may keep its thread
    waiting."""
    turn: TurnRequest | None = None
    client: int | None = None
    """Whose step it is part of."""


class RequestQueue:
    """A job that finds the executor free runs on the thread that brings it, which saves a
    hand-over. The others run on the queue's own thread, so that no reader is ever kept from
    reading."""

    def __init__(self, turns: ClientScheduler[Job], set_up_thread: Callable[[], None]) -> None:
        # How many jobs have ended.
        self.moves = 0
        self.is_busy = False
        self._turns = turns
        self._ready: collections.deque[Job] = collections.deque()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._closing = False
        self._thread = start_thread("executor", self._run_queued, set_up_thread)

    def start_or_queue(self, job: Job) -> bool:
        """Whether the job has the executor now, in which case the caller must `run` it."""
        with self._lock:
            if self.is_busy or self._ready:
                self._ready.append(job)
                return False
            had_waiters = self._turns.has_waiters
            if not (self._start(job) or had_waiters):
                self._changed.notify()
            return self.is_busy

    def enqueue(self, job: Job) -> None:
        """Never runs it on this thread."""
        with self._lock:
            self._ready.append(job)
            self._changed.notify()

    def _start(self, job: Job) -> bool:
        self.is_busy = job.turn is None or self._turns.admit(job.turn, job, time.monotonic())
        return self.is_busy

    def run(self, job: Job, on_own_thread: bool = False) -> None:
        try:
            job.run()
        finally:
            with self._lock:
                self.is_busy = False
                self.moves += 1
                self._ready += self._turns.pass_on(time.monotonic(), job.client)
                if self._ready or self._closing:
                    self._changed.notify()
        if job.then is not None:
            job.then(not on_own_thread)

    def _next_job(self) -> Job | None:
        with self._lock:
            while True:
                if not self.is_busy:
                    self._ready += self._turns.pass_on(time.monotonic())
                    while self._ready:
                        if self._start(job := self._ready.popleft()):
                            return job
                    if self._closing and not self._turns.has_waiters:
                        return None
                self._changed.wait(_TURN_POLL_SECONDS if self._turns.has_waiters else None)

    def _run_queued(self, set_up_thread: Callable[[], None]) -> None:
        set_up_thread()
        while (job := self._next_job()) is not None:
            self.run(job, on_own_thread=True)
            del job

    def close(self, seconds: float) -> None:
        """Waits at most `seconds` for the queued jobs to finish."""
        with self._lock:
            self._closing = True
            self._changed.notify()
        self._thread.join(seconds)
