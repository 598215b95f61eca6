"""A link between two peers, either of which sends cuts and gets their gradients back."""

import contextlib
import functools
import itertools
import time
import weakref
from collections.abc import Collection, Iterator, Mapping
from types import TracebackType
from typing import Any, Self, Unpack

import torch

from gradwire import codecs, decoding
from gradwire.errors import Error, GraphError, LinkError, LinkTimeout
from gradwire.link import cuts, handshake, history, protocol
from gradwire.link.address import AddressLike, parse_address
from gradwire.link.connection import Connection, Source
from gradwire.link.history import Gradients, Targets
from gradwire.link.mailboxes import Mailboxes
from gradwire.link.protocol import Frame
from gradwire.link.settings import Options, Settings, check_seconds, make_settings
from gradwire.link.sockets import Acceptor, dial
from gradwire.replay.context import MapLocation


class Ticket:
    """The claim on a sent message's gradient. Dropping it drops the gradient."""

    def __init__(self, link: "Link", number: int, targets: Targets) -> None:
        self._link = link
        self._number = number
        self._targets: Targets | None = targets
        self._passes: list[Gradients] = []
        self._complete = not targets

    def backward(
        self,
        loss: torch.Tensor | None = None,
        *,
        retain_graph: bool = False,
        timeout: float | None = None,
    ) -> bool:
        """Waits for the message's gradient, and runs the local backward from it.

        Returns False if there is no gradient, because the peer dropped the message or nothing in it
        required one. A local `loss`, such as an early exit's, joins the same backward pass. After a
        LinkTimeout, the call may be repeated.
        """
        if self._targets is None:
            raise GraphError("this ticket is spent: a gradient is applied at most once")
        if loss is not None and not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
            raise TypeError(
                "loss must be a tensor of one element; the gradient comes from the peer"
            )
        if not self._complete:
            self._collect(self._link._seconds(timeout))
        targets, passes = self._targets, self._passes
        self._targets, self._passes = None, []
        for gradients in passes[:-1]:
            history.run_backward(targets, gradients, retain_graph=True)
        history.run_backward(targets, passes[-1] if passes else {}, retain_graph, loss=loss)
        return bool(passes)

    def _collect(self, seconds: float) -> None:
        """One pass of several would be a different gradient, so it waits for the last."""
        connection, mailboxes = self._link._connection, self._link._mailboxes
        deadline = time.monotonic() + seconds
        while not self._complete:
            try:
                arrived = mailboxes.take(self._number, deadline, self._accept)
            except LinkError:
                if self._passes and connection.said_goodbye and self._targets is not None:
                    break
                raise
            if not arrived:
                raise LinkTimeout(
                    f"{connection.peer} ran backward with retain_graph=True, and after "
                    f"{seconds:g} s still holds the message: it must drop it or call release()"
                    if self._passes
                    else f"in {seconds:g} s {connection.peer} neither sent a gradient nor dropped "
                    "the message"
                )
        self._complete = True
        mailboxes.close_box(self._number)

    def _accept(self, frame: Frame) -> bool:
        link, targets = self._link, self._targets
        assert targets is not None
        # Until the frame has been taken in whole, the ticket counts as spent.
        self._targets = None
        if frame[0] == protocol.FAILURE:
            raise protocol.unpack_failure(frame[3], link._connection.peer)
        if frame[0] == protocol.GRADIENT:
            decode = functools.partial(cuts.decode_gradients, targets, link._settings)
            self._passes.append(link._connection.read_body(frame, decode))
        self._complete = protocol.is_last_answer(frame)
        self._targets = targets
        return True

    def __del__(self) -> None:
        if not self._complete:
            self._link._mailboxes.abandon_box(self._number)


class _Receipt:
    """The way home for a received message's gradients. Its autograd node keeps it alive."""

    def __init__(self, connection: Connection, number: int, codec: str | None) -> None:
        self._connection = connection
        self._number = number
        self.codec = codec
        self._open = True

    def deliver(self, gradients: Gradients, keep_graph: bool) -> None:
        if not self._open:
            raise GraphError(
                "this message's last gradient has gone back, or it was released: to run backward "
                "through it twice, pass retain_graph=True the first time"
            )
        try:
            body = cuts.encode_gradients(gradients, self.codec)
            self._open = keep_graph
            flags = protocol.KEEP_GRAPH if keep_graph else 0
            self._connection.send(protocol.GRADIENT, self._number, flags, b"", body)
        except Exception as error:
            self.fail(error)
            raise

    def fail(self, error: BaseException) -> None:
        self._open = False
        with contextlib.suppress(Error):
            self._connection.send(protocol.FAILURE, self._number, 0, protocol.pack_failure(error))

    def release(self) -> None:
        if self._open:
            self._open = False
            self._connection.post(protocol.RELEASE, self._number)

    __del__ = release


class Link:
    """One end of a connection. `connect`, `Listener.accept` and `Link.from_group` make one.

    Several threads may use it at once. It closes when it, its tickets and the graphs that came
    over it are all gone.
    """

    def __init__(self, connection: Connection, settings: Settings) -> None:
        self._connection = connection
        self._settings = settings
        self._mailboxes = Mailboxes(connection, settings.limits.pending)
        self._numbers = itertools.count(1)
        self._receipts: weakref.WeakValueDictionary[int, _Receipt] = weakref.WeakValueDictionary()

    @classmethod
    def from_group(
        cls,
        rank: int,
        group: "torch.distributed.ProcessGroup | None" = None,
        **options: Unpack[Options],
    ) -> "Link":
        """A link to the process of global `rank`, which makes the matching call.

        It returns at once, so the order of the calls does not matter.
        """
        from gradwire.link.group import GroupStream, pair_store

        settings = make_settings(**options)
        if settings.token or settings.tls:
            raise TypeError("token= and tls= do not apply to a process group")
        stream = GroupStream(*pair_store(rank, group), settings.timeout)
        connection = Connection(stream, f"rank {rank}", settings.timeout)
        connection.accept_bodies(settings.limits.message_bytes)
        handshake.say_hello(connection, settings)
        return cls(connection, settings)

    @property
    def peer(self) -> str:
        return self._connection.peer

    @property
    def closed(self) -> bool:
        return self._connection.closed

    def send(self, obj: Any, *, graph: bool = False, **dumps_options: Any) -> Ticket:
        """Sends `obj`, whose tensors may be changed once this returns."""
        if "key" in dumps_options:
            raise TypeError("a link does not sign messages: use token= and tls=")
        dumps_options.setdefault("codec", self._settings.codec)
        body, tensors = cuts.encode(obj, graph=graph, replies=graph, **dumps_options)
        self._mailboxes.tidy()
        number = next(self._numbers)
        ticket = Ticket(self, number, history.targets_of(tensors))
        flags = protocol.WANTS_GRADIENT if tensors else 0
        if tensors:
            self._mailboxes.open_box(number)
        self._connection.send(protocol.MESSAGE, number, flags, b"", body)
        return ticket

    def recv(self, *, timeout: float | None = None, **loads_options: Any) -> Any:
        """The next message. A backward pass that reaches it sends its gradient home."""
        seconds = self._seconds(timeout)
        accept = functools.partial(self._accept, loads_options)
        received = self._mailboxes.take(None, time.monotonic() + seconds, accept)
        if received is None:
            raise LinkTimeout(f"{self.peer} sent no message in {seconds:g} s")
        return received[0]

    def _accept(self, loads_options: dict[str, Any], frame: Frame) -> tuple[Any] | None:
        kind, flags, number, _, _ = frame
        assert kind == protocol.MESSAGE
        receipt = None
        if flags & protocol.WANTS_GRADIENT:
            receipt = self._receipts[number] = _Receipt(
                self._connection, number, self._settings.codec
            )
        decode = functools.partial(self._decode, receipt, **loads_options)
        try:
            return (self._connection.read_body(frame, decode),)
        except Exception as error:
            if receipt is not None:
                receipt.fail(error)
            raise

    def _decode(
        self,
        receipt: _Receipt | None,
        source: Source,
        *,
        graph: bool = True,
        model: torch.nn.Module | None = None,
        names: Mapping[str, torch.Tensor] | None = None,
        map_location: MapLocation = None,
        allow: Collection[Any] = (),
    ) -> Any:
        settings = self._settings
        context = settings.context_on(None)
        if map_location is not None or allow:
            place = settings.map_location if map_location is None else map_location
            context = settings.make_context(place, [*settings.allow, *allow])
        message = cuts.open_message(source, settings)
        replays = graph and message.route is not None
        if replays and not settings.accept_graph:
            raise GraphError(
                "the message holds a graph, which is a program: it needs accept_graph=True"
            )
        join: decoding.Join = (
            dict if receipt is None else functools.partial(history.attach, receipt.deliver)
        )
        received = decoding.decode(
            message, context, graph=graph, model=model, names=names, join=join
        )
        if replays and receipt is not None:
            receipt.codec = codecs.lossless_part(receipt.codec)
            history.watch_leaves(receipt.deliver, received)
        return received

    def release(self) -> None:
        """Tells the peer that no more gradient will come for any message received so far.

        A message that nothing refers to is released by itself.
        """
        for receipt in list(self._receipts.values()):
            receipt.release()

    def close(self) -> None:
        self._connection.close()

    def hand_over(self, options: Options) -> tuple[Connection, Settings]:
        """For `serve` and `Remote`, which are the link's only user from then on."""
        if options:
            raise TypeError(f"pass {', '.join(options)} where the Link is made")
        return self._connection, self._settings

    def _seconds(self, timeout: float | None) -> float:
        return self._settings.timeout if timeout is None else check_seconds(timeout)

    def __iter__(self) -> Iterator[Any]:
        """The messages until the peer calls `close`. A peer that dies is a LinkError."""
        while True:
            try:
                yield self.recv()
            except LinkError:
                if self._connection.said_goodbye:
                    return
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        elif isinstance(error, Exception) and not isinstance(error, LinkTimeout):
            self._connection.refuse(error)
        else:
            self._connection.abort(f"the link to {self.peer} is closed")

    def __repr__(self) -> str:
        return f"<{'closed ' if self.closed else ''}gradwire.Link to {self.peer}>"


class Listener:
    """Accepts links. `address` is where, with the port filled in if it was 0."""

    def __init__(self, acceptor: Acceptor, settings: Settings) -> None:
        self.address = str(acceptor.address)
        self._acceptor = acceptor
        self._settings = settings
        self._close = weakref.finalize(self, acceptor.close)

    def accept(self, *, timeout: float | None = None) -> Link:
        seconds = self._settings.timeout if timeout is None else check_seconds(timeout)
        connection = self._acceptor.take(seconds)
        if connection is None:
            raise LinkTimeout(f"nobody connected to {self.address} in {seconds:g} s")
        return Link(connection, self._settings)

    def close(self) -> None:
        """Stops listening. The links that were accepted stay open."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def connect(address: AddressLike, **options: Unpack[Options]) -> Link:
    """Connects to a `listen`, retrying until the timeout."""
    settings = make_settings(**options)
    return Link(dial(parse_address(address), settings, handshake.LINK), settings)


def listen(address: AddressLike = 0, **options: Unpack[Options]) -> Listener:
    """Listens for `connect`s. A bare port is on loopback, and port 0 is any free one."""
    settings = make_settings(**options)
    return Listener(Acceptor(parse_address(address), settings, handshake.LINK), settings)
