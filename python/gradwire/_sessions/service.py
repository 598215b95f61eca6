"""What sessions need of whoever does their requests: a served module, or a worker."""

import abc
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from gradwire._sessions.requests import Request
from gradwire._sessions.turns import ClientScheduler, TurnRequest
from gradwire._transport.frames import Body, Source
from gradwire._transport.settings import Settings

Reply = tuple[int, Body, Callable[[], object] | None]
"""The flags and the body of an answer, and what to do once it has left."""

EMPTY_REPLY: Reply = 0, b"", None


class Service(abc.ABC):
    """One thread at a time calls `run`, `suspend` and `forget`, while any may call the rest."""

    settings: Settings
    device: torch.device
    turns: ClientScheduler[Any]
    first_version = 0
    keep_seconds = 0.0
    """How long the session of a lost client is kept, if that is longer than the timeout."""
    stop_reason = "the server has stopped"
    """What clients are told when the server stops."""
    requests_always_end = False
    """Whether a request runs only torch's ops, so that a client may wait while one is running."""

    @property
    def version(self) -> int:
        """How many times the weights that all clients share have been changed."""
        return 0

    @abc.abstractmethod
    def new_state(self) -> Any:
        """A session's state. The session sets `is_connected` and `peer`, and reads `displaced`."""

    @abc.abstractmethod
    def decode(self, source: Source, state: Any, request: Request, /) -> Any:
        """A request's body."""

    def admit(
        self, state: Any, number: int, request: Request, body: Any, /
    ) -> tuple[TurnRequest | None, int | None]:
        """For a request that will run: the `turn` and the `client` of its job."""
        return None, None

    @abc.abstractmethod
    def run(self, state: Any, number: int, request: Request, body: Any, /) -> Reply | Future[Reply]:
        """With a future, other requests run until that has the answer."""

    @abc.abstractmethod
    def flags_of(self, state: Any, /) -> int:
        """What each reply says about its session."""

    @abc.abstractmethod
    def has_trained(self, state: Any, /) -> bool:
        """Whether the session has the only copy of weights that it has changed."""

    def suspend(self, state: Any, /) -> None:  # noqa: B027
        """Frees what it can of a session whose client has been lost for the timeout."""

    def tick(self, is_closing: bool, /) -> None:  # noqa: B027
        """Called several times a second, to answer the futures that have waited too long."""

    @abc.abstractmethod
    def forget(self, state: Any, /) -> None:
        """Frees all that a session has left."""
