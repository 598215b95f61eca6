"""The proxy of a worker: it has one session, and streams its ops."""

import collections
from typing import Any

from gradwire._remote_tensors import operators
from gradwire._remote_tensors.proxy import Proxy
from gradwire._sessions import lifetime, requests
from gradwire._sessions.client import ClientSession, ServerStatus, SessionEnded
from gradwire._sessions.requests import Request
from gradwire._transport import handshake
from gradwire._transport.address import Address
from gradwire._transport.settings import Settings
from gradwire.errors import GraphError, LinkError

# After a wait the worker is idle, so the first batch is short. Each batch has a fixed cost.
_FIRST_BATCH, _LONGEST_BATCH = 24, 192
_MOST_MARKS = 1 << 15
_ADVICE = (
    "\nThe ops after it have not run. With offload(..., synchronous=True), an op raises where it "
    "is called."
)


class WorkerProxy(Proxy):
    _session: ClientSession

    def __init__(self, address: Address, settings: Settings, synchronous: bool) -> None:
        super().__init__(str(address), settings, remembers_uploads=True)
        self.is_unreachable, self._is_synchronous = False, synchronous
        # From each of these ops on, the named module was running.
        self.marks: collections.deque[tuple[int, str | None]] = collections.deque(
            maxlen=_MOST_MARKS
        )
        self._session = ClientSession(
            address, settings, ServerStatus(), lifetime.tidier(self), handshake.WORKER
        )
        lifetime.keep_alive(self._session)
        self.queue.memory_limit = self.request(requests.Describe())

    runs = staticmethod(operators.runs_on_a_worker)

    @property
    def ending(self) -> str | None:
        return self._session.ending

    def _session_for(self, request: Request) -> ClientSession:
        if self.ending is not None:
            raise LinkError(
                f"{self.ending}, so this tensor is gone. To go on, offload the modules again and "
                "load a checkpoint"
            )
        return self._session

    def _may_send_without_waiting(self) -> bool:
        return not self._is_synchronous

    def stream(self) -> None:
        queue = self.queue
        if self.ending is None or queue.writes or queue.fallible_op_count > self._sent_ops:
            queue.stream_after = (
                min(2 * queue.stream_after, _LONGEST_BATCH) if self.ending is None else 1
            )
            super().stream()
        else:
            # These are views. One of an output can still be read from that output's local copy.
            self._drop_queue()

    def _exchange(self, *arguments: Any) -> Any:  # type: ignore[override]
        try:
            answer = super()._exchange(*arguments)
        except LinkError as error:
            self.is_unreachable = not isinstance(error, GraphError)
            if isinstance(error, SessionEnded):
                raise LinkError(f"{error}, so the offloaded tensors are gone") from None
            raise
        finally:
            is_streaming = self.ending is None and not self._is_synchronous
            self.queue.stream_after = _FIRST_BATCH if is_streaming else 1
        self.is_unreachable = False
        if len(self.marks) > 1 and self._confirmed_ops == self.queue.total_op_count:
            latest = self.marks[-1]
            self.marks.clear()
            self.marks.append(latest)
        return answer

    def _describe_failure(self, op_name: str, op_number: int, problem: str) -> str:
        labels = [label for first, label in self.marks.copy() if first <= op_number]
        where = f"in {labels[-1]}" if labels and labels[-1] else "outside any module's forward"
        is_late = not self._is_synchronous and op_number < self._sent_ops
        return (
            f"{op_name} failed on the worker at {self.peer}, {where}: {problem}{_ADVICE * is_late}"
        )

    def before_replacing_weight(self) -> None:
        self.wait()  # If the new values could not be made, the old ones must not be lost.
        self.queue.has_written_weights = True

    def close(self) -> None:
        """Ends the session, and with it every tensor on the worker."""
        if self._session is not None:
            self._session.close(f"the Offload to {self.peer} was closed")
        self.queue.stream_after = 1
        self.uploads.close()
        self.aliases.clear()
        if self.after_close is not None:
            self.after_close()

    def renew_after_fork(self) -> None:
        super().renew_after_fork()
        self.queue.stream_after = 1
