"""What sessions need of whoever does their requests: a served module's executor, or a worker."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from gradwire._sessions.requests import Request
from gradwire._sessions.turns import ClientScheduler, TurnRequest
from gradwire._transport.frames import Body, Source
from gradwire._transport.settings import Settings

Reply = tuple[int, Body, Callable[[], object] | None]
"""The flags and the body of an answer, and what to do once it has left."""


class Executor(Protocol):
    """One thread at a time calls `run` and `forget`, while any may call the rest."""

    settings: Settings
    device: torch.device
    turns: ClientScheduler[Any]
    first_version: int

    @property
    def version(self) -> int:
        """How many times the weights that all clients share have been changed."""

    def new_holdings(self) -> Any:
        """All that is kept for a session, which sets its `is_connected` and reads `displaced`."""

    def decode(self, source: Source, holdings: Any, request: Request, /) -> Any:
        """A request's body."""

    def admit(
        self, holdings: Any, number: int, request: Request, body: Any, /
    ) -> tuple[TurnRequest | None, int | None]:
        """For a request that will run: the `turn` and the `client` of its job."""

    def run(self, holdings: Any, number: int, request: Request, body: Any, /) -> Reply: ...

    def flags_of(self, holdings: Any, /) -> int:
        """What each reply says about its session."""

    def outlives(self, holdings: Any, seconds: float, /) -> bool:
        """Whether a session stays past the timeout, once its client has been lost for so long."""

    def forget(self, holdings: Any, /) -> None:
        """Frees all that a session has left."""
