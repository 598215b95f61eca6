"""Makes clients take turns at training, so that one's step does not spoil another's graph.

This only keeps GraphErrors rare. The check of the weights before a backward keeps gradients right.

A client has the turn while it has claims: pending graphs, and gradients that await a step. Others'
training calls are set aside until then, in order of arrival. The turn also ends when its holder has
been quiet for `patience`. While others wait, the holder may begin further calls only for the step
that it is in, and only for so long.

Nothing here waits or reads a clock. Only the thread that has the executor may call it.
"""

import math
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

# How many times `patience` one step may keep others waiting.
_LONGEST_TURN = 10


class TurnRequest(NamedTuple):
    client: int
    caller: int
    claim: Hashable


class ClientScheduler(Generic[T]):
    def __init__(self, patience: float, timeout: float) -> None:
        self._patience = patience
        self._longest = min(_LONGEST_TURN * patience, max(timeout / 2, patience))
        # The clients and the calling threads that share the turn.
        self._holders: set[int] = set()
        # For each claim, whether it belongs to the step that was under way when others came.
        self._claims: dict[Hashable, bool] = {}
        self._has_changed = False
        self._waiting: dict[int, list[tuple[TurnRequest, T]]] = {}
        self._wanted_since = self._active_at = -math.inf

    @property
    def are_taken(self) -> bool:
        return self._patience > 0

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiting)

    def admit(self, request: TurnRequest, job: T, now: float) -> bool:
        """Whether a training call may run now. If not, `pass_on` will give it back."""
        if not self._patience or request.claim in self._claims:
            return True
        if not (self._claims or self._waiting):
            self._holders = set()
        elif self._holders.isdisjoint(request[:2]) or not self._is_open(now):
            if not self._waiting:
                self._wanted_since = now
                self._claims = dict.fromkeys(self._claims, True)
            self._waiting.setdefault(request.client, []).append((request, job))
            return False
        self._grant(request, is_first=False)
        return True

    def _grant(self, request: TurnRequest, is_first: bool) -> None:
        self._holders.update(request[:2])
        self._claims[request.claim], self._has_changed = is_first, True

    def _is_open(self, now: float) -> bool:
        if not self._waiting:
            return True
        return now < self._wanted_since + self._longest and any(self._claims.values())

    def claim_gradients(self, client: int, claim: Hashable) -> None:
        if client in self._holders and claim not in self._claims:
            self._claims[claim], self._has_changed = True, True

    def drop(self, claim: Hashable) -> None:
        self._has_changed |= self._claims.pop(claim, None) is not None

    def clear(self) -> None:
        """After a step, no graph from before it is worth waiting for."""
        self._claims.clear()

    def pass_on(self, now: float, client: int | None = None) -> list[T]:
        """Returns the calls whose turn has come. `client` has just been at work on its step."""
        if self._has_changed or (client in self._holders and self._is_open(now)):
            self._active_at, self._has_changed = now, False
        if not self._waiting or (self._claims and now < self._active_at + self._patience):
            return []
        self._holders, self._claims = set(), {}
        self._wanted_since = self._active_at = now
        granted = self._waiting.pop(next(iter(self._waiting)))
        for request, _ in granted:
            self._grant(request, is_first=True)
        return [job for _, job in granted]

    def close(self) -> None:
        """From now on nobody waits."""
        self._patience = 0.0
