"""Serves the requests of one connection, and frees what it leaves behind."""

import logging
import threading
import time

from gradwire._link import bodies as cuts
from gradwire._link.protocol import frames as protocol
from gradwire._link.protocol.frames import Body, Frame
from gradwire._link.server.executor import HeldCall, Served
from gradwire._link.transport.connection import Connection
from gradwire.errors import Error, FormatError, GraphError, LimitError, LinkTimeout

logger = logging.getLogger("gradwire.link")

STOP_POLL_SECONDS = 0.1

# The flags and the body of a REPLY.
Reply = tuple[int, Body]


class Handler:
    def __init__(self, served: Served, connection: Connection) -> None:
        self._served = served
        self._settings = served.settings
        self._connection = connection
        self._calls: dict[int, HeldCall] = {}
        self._accounts: set[int] = set()

    def run(self, stop: threading.Event) -> None:
        """Returns at a stop or a goodbye, and raises if the client is lost."""
        connection = self._connection
        try:
            while (frame := self._next_frame(stop)) is not None:
                self._handle(frame)
            connection.close()
        except Error:
            if not connection.said_goodbye:
                raise
        finally:
            connection.abort("the server has ended the connection")
            self._free_everything()

    def _next_frame(self, stop: threading.Event) -> Frame | None:
        start = time.monotonic()
        while not stop.is_set():
            if frame := self._connection.receive(STOP_POLL_SECONDS):
                return frame
            silence = time.monotonic() - max(start, self._connection.last_heartbeat)
            if silence >= self._settings.timeout:
                error = LinkTimeout(f"the client was silent for {self._settings.timeout:g} s")
                self._connection.refuse(error)
                raise error
        return None

    def _handle(self, frame: Frame) -> None:
        kind, flags, number = frame[:3]
        if kind == protocol.RELEASE:
            self._free_call(number)
        elif kind == protocol.DISCARD and flags & protocol.NO_REPLY:
            self._served.discard(number)
        elif protocol.CALL <= kind <= protocol.DISCARD:
            self._answer(frame)
        else:
            self._connection.note_aside(frame)

    def _answer(self, frame: Frame) -> None:
        connection, number = self._connection, frame[2]
        try:
            flags, body = self._compute(frame)
            connection.send(protocol.REPLY, number, flags, b"", body)
        except Exception as error:
            if connection.closed:
                raise
            logger.warning(
                "a request of %s failed: %s",
                connection.peer,
                error,
                exc_info=not isinstance(error, Error),
            )
            if frame[0] == protocol.CALL:
                self._free_call(number)
            connection.send(protocol.FAILURE, number, 0, protocol.pack_failure(error))

    def _compute(self, frame: Frame) -> Reply:
        kind, flags, number, fields, _ = frame
        if kind == protocol.CALL:
            return 0, self._call(frame)
        if kind == protocol.BACKWARD:
            return 0, self._backward(frame)
        if kind == protocol.DISCARD:
            self._served.zero_grad(number)
            return 0, b""
        with self._served.locked():
            return self._served.ledger.settle(kind, number, flags, fields), b""

    def _call(self, frame: Frame) -> Body:
        _, flags, number, fields, _ = frame
        caller, seconds = protocol.unpack(protocol.CALL_FIELDS, fields)
        call, served = HeldCall(caller, flags), self._served
        grad_mode = flags & protocol.GRAD_MODE
        if grad_mode and len(self._calls) >= self._settings.limits.pending:
            raise LimitError(
                f"the server holds {len(self._calls)} graphs for this client, all that its limits= "
                "allow: run backward, drop the outputs, or call under torch.no_grad()"
            )
        context, join = self._settings.context_on(served.device), call.inputs.join
        arguments = self._connection.read_body(
            frame, cuts.decode, self._settings, context, join if grad_mode else None
        )
        match arguments:
            case (tuple() as args, dict() as kwargs):
                pass
            case _:
                raise FormatError("a call's body is not a pair of arguments and keywords")
        if not grad_mode:
            return served.forward(call, args, kwargs)
        self._free_call(number)
        self._calls[number] = call
        # The other half of the client's timeout is for the forward itself.
        served.turns.take(caller, call, min(self._settings.timeout, seconds) / 2)
        try:
            return served.forward(call, args, kwargs)
        finally:
            served.turns.pause(caller)
            if not call.targets:
                self._free_call(number)

    def _backward(self, frame: Frame) -> Body:
        _, flags, number, fields, _ = frame
        call, served = self._calls.get(number), self._served
        if call is None:
            raise GraphError("the server has freed this call's graph")
        keep_graph = bool(flags & protocol.KEEP_GRAPH)
        served.turns.resume(call.caller)
        try:
            numbers = () if flags & protocol.INPUTS_ONLY else self._note_accounts(fields)
            gradients = self._connection.read_body(
                frame, cuts.decode_gradients, self._settings, call.targets
            )
            found = served.backward(call, gradients, keep_graph, numbers)
        finally:
            served.turns.pause(call.caller)
            if not keep_graph:
                self._free_call(number)
        return cuts.encode(found, self._settings, self._settings.codec)[0]

    def _note_accounts(self, fields: bytes) -> tuple[int, ...]:
        numbers = protocol.unpack(protocol.BACKWARD_FIELDS, fields)
        self._accounts = {each for each in self._accounts if each in self._served.ledger.accounts}
        # Each can hold a copy of the gradients. A relay has two for each client of its own.
        if len(self._accounts.union(numbers)) > 2 * self._settings.limits.connections:
            raise LimitError("this connection has more unapplied gradients than limits= allow")
        self._accounts.update(numbers)
        return numbers

    def _free_call(self, number: int) -> None:
        if (call := self._calls.pop(number, None)) is not None:
            self._served.turns.drop(call)

    def _free_everything(self) -> None:
        for number in list(self._calls):
            self._free_call(number)
        for number in self._accounts:
            self._served.discard(number)
