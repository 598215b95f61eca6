"""How a Remote inside a served module acts for the client whose request is being served."""

import os
import secrets
import threading

from gradwire._remote_tensors.tensor import RemoteTensor
from gradwire._serving.client.proxy import ServerProxy
from gradwire._serving.description import Training
from gradwire.errors import GraphError


class Relay:
    """A server as the client of the servers below it. It has one for each call that it runs."""

    def __init__(self, client: int, caller: int, training: Training, trained: set[int]) -> None:
        self.client = client
        """The number under which this server and those below keep the client's state."""
        self.caller = caller
        """The client's thread that made the call."""
        self.is_accumulating = False
        """Whether the client's backward is running, and adds to `.grad`."""
        self.called: set[ServerProxy] = set()
        self._training, self._trained = training, trained

    def check_backward(self, below: ServerProxy, parameters: list[RemoteTensor]) -> None:
        """Raises unless a step will reach these parameters, which are about to get gradients."""
        is_manual = below.describe().steps_manually
        if is_manual and self._training in (Training.CLIENT, Training.AUTO):
            raise GraphError(
                f"this chain would leave a tier unstepped: the server at {below.peer} steps "
                "manually, and the one above it follows the client's optimizer. Serve both in the "
                "same way"
            )
        passes_steps_on = is_manual or self._training != Training.NOTHING
        if parameters and not (passes_steps_on and self._trained.issuperset(map(id, parameters))):
            raise GraphError(
                f"this chain would leave a tier unstepped: the server that calls {below.peer} "
                "passes no step on to it. Change the calling server: serve it with trainable=True "
                "(--trainable), add its Remote's parameters to its optimizer, or freeze that Remote"
            )


def random_number() -> int:
    """Never from torch's or Python's generator, which the user's seed must govern alone."""
    return secrets.randbits(64) or 1


class _Thread(threading.local):
    relay: Relay | None = None

    def __init__(self) -> None:
        self.caller = random_number()
        """Names this thread to servers, which must never make it wait for itself."""


this_thread = _Thread()
os.register_at_fork(after_in_child=lambda: setattr(this_thread, "caller", random_number()))
