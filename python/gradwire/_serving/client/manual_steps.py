"""The client's side of `Remote.step` and `Remote.zero_grad`, for gradients that stay on servers."""

import threading
import weakref

from gradwire import _torch
from gradwire._serving.client.proxy import ServerProxy
from gradwire._sessions import requests
from gradwire._sessions.client import ClientSession
from gradwire.errors import GraphError, LinkError


class PendingGradients:
    """The servers that have accumulated gradients for one client since its last step."""

    def __init__(self, client: int) -> None:
        self.client = client
        self.is_whole = True
        # For each, the session that was given the first of them.
        self.servers: dict[ServerProxy, ClientSession | None] = {}

    def _take(self) -> dict[ServerProxy, ClientSession | None]:
        servers, self.servers, self.is_whole = self.servers, {}, True
        return servers

    def clear(self) -> None:
        """Makes the servers forget them, and waits until they have."""
        for server in self._take():
            server.request(requests.DiscardGradients(self.client))

    def drop(self) -> None:
        """The same, without waiting or failing."""
        for server in self._take():
            server.post(requests.DiscardGradients(self.client))

    def apply(self, grad_scale: float, check_only: bool = False) -> int:
        """Returns OVERFLOWED, if any server has said so, or 0.

        Several servers are all asked first, so that none steps if another cannot.
        """
        try:
            if not self.is_whole:
                raise GraphError(
                    "a backward pass failed part-way, so the server has dropped this client's "
                    "gradients in place of applying them"
                )
            outcome = self._ask(grad_scale, True) if check_only or len(self.servers) > 1 else 0
            if check_only:
                return outcome
            if outcome & requests.OVERFLOWED:
                self.drop()
                return outcome
            outcome = self._ask(grad_scale, False)
        except BaseException:
            self.drop()
            raise
        self._take()
        return outcome

    def _ask(self, grad_scale: float, check_only: bool) -> int:
        outcome = 0
        for server, session in self.servers.items():
            if session is not None and session.ending is not None:
                if not server.describe().steps_manually:
                    continue
                raise LinkError(f"{session.ending}, and with it the gradients that this step needs")
            request = requests.ApplyGradients(self.client, grad_scale, check_only)
            outcome |= server.request(request, session=session)
        return outcome & requests.OVERFLOWED


class _Pass:
    """Only the engine's list of callbacks holds it, so it is freed unfinished if the pass fails."""

    def __init__(self) -> None:
        self.reached: set[PendingGradients] = set()

    def finish(self) -> None:
        self.reached.clear()

    def __del__(self) -> None:
        for pending in self.reached:
            pending.is_whole = False


_running: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()
_running_lock = threading.Lock()


def invalidate_if_pass_fails(pending: PendingGradients) -> None:
    task = _torch.current_task()
    with _running_lock:
        found = _running.get(task)
        if found is None:
            found = _running[task] = _Pass()
            _torch.call_after_task(found.finish)
    found.reached.add(pending)
