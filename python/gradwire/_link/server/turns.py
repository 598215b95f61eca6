"""Makes clients take turns at training, so that one's step does not spoil another's graph.

This only keeps GraphErrors rare. The check of the weights before a backward keeps gradients right.
"""

import collections
import math
import threading
import time
from collections.abc import Hashable


class Turns:
    """One caller has the turn while it has claims: pending graphs and unapplied gradients."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._changed = threading.Condition()
        self._waiting: collections.deque[object] = collections.deque()
        self._holder = 0
        self._claims: set[Hashable] = set()
        self._expires = 0.0

    def take(self, caller: int, claim: Hashable, seconds: float) -> None:
        """Takes the turn once the holder is done or has gone quiet, or after `seconds`."""
        with self._changed:
            if not (self._claims and caller == self._holder):
                if self._claims or self._waiting:
                    self._queue_up(time.monotonic() + seconds)
                self._holder, self._claims = caller, set()
            self._claims.add(claim)
            self._expires = math.inf

    def _queue_up(self, deadline: float) -> None:
        place = object()
        self._waiting.append(place)
        try:
            while self._patience and (now := time.monotonic()) < deadline:
                until = deadline
                if self._waiting[0] is place:
                    if not self._claims or now >= self._expires:
                        return
                    until = min(deadline, self._expires)
                self._changed.wait(until - now)
        finally:
            self._waiting.remove(place)
            self._changed.notify_all()

    def resume(self, caller: int, claim: Hashable | None = None) -> None:
        """The caller's request is being served: that time is not silence."""
        with self._changed:
            if caller == self._holder and self._claims:
                self._expires = math.inf
                if claim is not None:
                    self._claims.add(claim)

    def pause(self, caller: int) -> None:
        with self._changed:
            if caller == self._holder:
                self._expires = time.monotonic() + self._patience
                self._changed.notify_all()

    def drop(self, claim: Hashable) -> None:
        with self._changed:
            self._claims.discard(claim)
            self._changed.notify_all()

    def clear(self) -> None:
        """After a step, no graph from before it is worth waiting for."""
        with self._changed:
            self._claims.clear()
            self._changed.notify_all()

    def close(self) -> None:
        self._patience = 0.0
        self.clear()
