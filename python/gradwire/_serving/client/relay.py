"""How a Remote inside a served module acts for the client whose request is being served."""

import os
import secrets
import threading
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from gradwire._serving.client.proxy import ServerProxy


class Relay(Protocol):
    """The server's side of that."""

    @property
    def client(self) -> int:
        """The number under which servers below keep this client's state."""

    @property
    def caller(self) -> int: ...

    @property
    def is_stepping(self) -> bool:
        """Whether the server's optimizer is running, once it has passed its step down."""

    def note_call(self, below: ServerProxy, /) -> None: ...

    def note_backward(self, below: ServerProxy, parameters: Sequence[Tensor], /) -> bool:
        """Raises unless a step will reach these parameters, which are about to get gradients.

        Returns whether it is a client's backward that is running.
        """


def random_number() -> int:
    """Never from torch's or Python's generator, which the user's seed must govern alone."""
    return secrets.randbits(64) or 1


class _Thread(threading.local):
    relay: Relay | None = None
    caller = 0


this_thread = _Thread()
os.register_at_fork(after_in_child=lambda: setattr(this_thread, "caller", 0))


def own_caller() -> int:
    """Names this thread to servers, which must never make it wait for itself."""
    if not this_thread.caller:
        this_thread.caller = random_number()
    return this_thread.caller
