"""A link between two peers, either of which sends cuts and gets their gradients back."""

import contextlib
import functools
import itertools
import time
import warnings
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import torch

from gradwire import _C
from gradwire._format import codecs
from gradwire._links import bodies, cuts
from gradwire._links.cuts import Gradients, Targets
from gradwire._links.mailboxes import Mailboxes, is_last_answer
from gradwire._messages import decoding, encoding
from gradwire._objects import naming
from gradwire._replay.context import LoadContext, MapLocation
from gradwire._transport import frames
from gradwire._transport.address import Address, AddressLike, parse_address
from gradwire._transport.connection import Connection
from gradwire._transport.demultiplexer import Box, FrameDemultiplexer
from gradwire._transport.frames import Frame, Kind, TwoParts
from gradwire._transport.settings import Options, Settings, check_names, make_settings
from gradwire.errors import Error, GraphError, LinkError, LinkTimeout

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from gradwire._capture.recorder.record import Record


class Ticket:
    """The claim on a sent message's gradient. Dropping it drops the gradient, with a warning."""

    def __init__(self, link: "Link", number: int, targets: Targets) -> None:
        self._link, self._number = link, number
        self._targets: Targets | None = targets
        self._passes: list[Gradients] = []
        self._complete = not targets
        self._was_awaited = False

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
            raise TypeError("loss must be a tensor of one element; the peer sends the gradient")
        if loss is not None and not (loss.requires_grad and loss.is_floating_point()):
            raise ValueError("loss must be real, and require grad")
        self._was_awaited = True
        if not self._complete:
            self._collect(self._link._settings.seconds(timeout))
        targets, passes = self._targets, self._passes
        self._targets, self._passes = None, []
        for gradients in passes[:-1]:
            cuts.run_backward(targets, gradients, retain_graph=True)
        cuts.run_backward(targets, passes[-1] if passes else {}, retain_graph, loss=loss)
        return bool(passes)

    def _collect(self, seconds: float) -> None:
        """One pass of several would be a different gradient, so it waits for the last."""
        connection, box = self._link._connection, self._link._mailboxes.answers[self._number]
        deadline = time.monotonic() + seconds
        while not self._complete:
            try:
                arrived = self._link._frames.take(box, deadline, self._accept)
            except LinkError:
                if self._passes and connection.goodbye and self._targets is not None:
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

    def _accept(self, frame: Frame) -> bool:
        link, targets = self._link, self._targets
        assert targets is not None
        # Until the frame has been taken in whole, the ticket counts as spent.
        self._targets = None
        if is_last_answer(frame):
            self._complete = True
            link._mailboxes.answers.pop(self._number, None)
        if frame.kind == Kind.FAILURE:
            raise frames.unpack_failure(frame.fields, link._connection.peer)
        if frame.kind == Kind.GRADIENT:
            found = link._connection.read_body(frame, bodies.decode_near, link._settings, targets)
            self._passes.append(bodies.checked_gradients(found, targets))
        self._targets = targets
        return True

    def __del__(self) -> None:
        if not self._complete:
            self._link._mailboxes.abandon_box(self._number)
            if not (self._was_awaited or self._link.closed):
                warnings.warn(
                    "a Ticket was dropped before its backward(), so its message's gradient is "
                    "lost. If no gradient is wanted, detach or freeze what you send",
                    stacklevel=2,
                )


class _GradientSender(cuts.GradientSink):
    """Sends a received message's gradients back. The message's autograd node keeps it alive."""

    def __init__(self, link: "Link", number: int) -> None:
        self._connection, self._settings, self._number = link._connection, link._settings, number
        self.codec, self._open = link._settings.codec, True
        link._senders[number] = self

    def deliver(self, gradients: Gradients, keep_graph: bool) -> None:
        if not self._open:
            raise GraphError(
                "this message's last gradient has gone back, or it was released: to run backward "
                "through it twice, pass retain_graph=True the first time"
            )
        try:
            body, _ = bodies.encode(gradients, self._settings, self.codec)
            self._open = keep_graph
            flags = frames.KEEP_GRAPH if keep_graph else 0
            self._connection.send(Kind.GRADIENT, self._number, flags, b"", body)
        except Exception as error:
            self.fail(error)
            raise

    def fail(self, error: BaseException) -> None:
        self._open = False
        with contextlib.suppress(Error):
            self._connection.send(Kind.FAILURE, self._number, 0, frames.pack_failure(error))

    def release(self) -> None:
        if self._open:
            self._open = False
            self._connection.post(Kind.RELEASE, self._number)

    __del__ = release


def _join_unbound(
    join: decoding.Join, own: Mapping[str, naming.Named], tensors: dict[int, torch.Tensor]
) -> Mapping[int, torch.Tensor]:
    """A join changes the history of its tensors, so none may be the receiver's own."""
    joined = set(map(id, tensors.values()))
    for name, item in own.items():
        if id(item.tensor) in joined:
            raise GraphError(
                f"{name!r} is both in the cut and bound, so its gradient from this message cannot "
                "be told from any other: receive it without model= and names="
            )
    return join(tensors)


class DumpsOptions(TypedDict, total=False):
    record: "Record | None"
    model: torch.nn.Module | None
    names: Mapping[str, torch.Tensor] | None
    weights: str
    grads: bool
    hooks: str
    codec: str | None


class LoadsOptions(TypedDict, total=False):
    graph: bool
    model: torch.nn.Module | None
    names: Mapping[str, torch.Tensor] | None
    map_location: MapLocation
    allow: Collection[Any]


class Link(contextlib.AbstractContextManager["Link"]):
    """One end of a connection. `connect`, `Listener.accept` and `Link.from_group` make one.

    Several threads may use it at once. It closes when it, its tickets and the graphs that came
    over it are all gone.
    """

    def __init__(self, connection: Connection, settings: Settings) -> None:
        self._connection, self._settings, self._mailboxes = connection, settings, Mailboxes()
        self._frames = FrameDemultiplexer(connection, self._mailboxes.sort, settings.limits.pending)
        self._numbers = itertools.count(1)
        self._senders = weakref.WeakValueDictionary[int, _GradientSender]()

    @classmethod
    def from_group(
        cls, rank: int, group: "ProcessGroup | None" = None, **options: Unpack[Options]
    ) -> "Link":
        """A link to the process of global `rank`, which makes the matching call.

        It returns at once, so the order of the calls does not matter.
        """
        from gradwire._transport.group import connect_to_rank

        return cls(*connect_to_rank(rank, group, make_settings(**options)))

    @property
    def peer(self) -> str:
        """The peer's name, as errors give it."""
        return self._connection.peer

    @property
    def closed(self) -> bool:
        """Whether the link has ended, by `close` or by a fault."""
        return self._connection.closed

    def send(
        self, obj: Any, *, graph: bool = False, **dumps_options: Unpack[DumpsOptions]
    ) -> Ticket:
        """Sends `obj` as a cut, or with its graph if `graph` is true.

        Returns the `Ticket` for its gradient. Its tensors may be changed once this returns.
        """
        if "key" in dumps_options:
            raise TypeError("a link does not sign messages: use token= and tls=")
        body: frames.Body
        if graph or dumps_options:
            check_names("send", dumps_options, DumpsOptions.__annotations__)
            options: Any = {"codec": self._settings.codec, "grads": False, **dumps_options}
            body = encoding.encode(obj, graph=graph, replies=graph, keeps_gaps=True, **options)
            tensors = body.targets
        else:
            body, tensors = bodies.encode(obj, self._settings, self._settings.codec)
        number, mailboxes = next(self._numbers), self._mailboxes
        flags = frames.WANTS_GRADIENT if tensors else 0
        if tensors:
            mailboxes.answers[number] = Box()
        try:
            self._connection.send(Kind.MESSAGE, number, flags, b"", body)
            # While the peer is already at work.
            ticket = Ticket(self, number, cuts.targets_of(tensors))
        except BaseException:
            mailboxes.answers.pop(number, None)
            raise
        if mailboxes.abandoned:
            # A side that only sends would hoard the answers that nobody waits for. A failure is
            # remembered by the connection, for the next wait to report.
            with contextlib.suppress(Error):
                self._frames.poll()
        return ticket

    def recv(self, *, timeout: float | None = None, **loads_options: Unpack[LoadsOptions]) -> Any:
        """The next message. A backward pass that reaches it sends its gradient back."""
        settings, seconds = self._settings, self._settings.seconds(timeout)
        if loads_options:
            check_names("recv", loads_options, LoadsOptions.__annotations__)
        context = settings.context_on(None)
        if "map_location" in loads_options or "allow" in loads_options:
            places = loads_options.pop("map_location", settings.map_location)
            allow = [*settings.allow, *loads_options.pop("allow", ())]
            context = settings.make_context(places, allow)
        accept = functools.partial(self._accept, context, loads_options)
        received = self._frames.take(self._mailboxes.messages, time.monotonic() + seconds, accept)
        if received is None:
            raise LinkTimeout(f"{self.peer} sent no message in {seconds:g} s")
        return received[0]

    def _accept(self, context: LoadContext, options: LoadsOptions, frame: Frame) -> tuple[Any]:
        wants_gradient = frame.flags & frames.WANTS_GRADIENT
        sender = _GradientSender(self, frame.number) if wants_gradient else None
        try:
            return (self._connection.read_body(frame, self._decode, context, options, sender),)
        except Exception as error:
            if sender is not None:
                sender.fail(error)
            raise

    def _decode(
        self, source: Any, context: LoadContext, options: Any, sender: _GradientSender | None
    ) -> Any:
        join: decoding.Join = sender.attach if sender else bodies.without_history
        if not (options or self._settings.accept_graph) or isinstance(source, TwoParts):
            return bodies.decode(source, self._settings, context, join if sender else None)
        # The message may hold a graph, or names to bind.
        message = _C.Message(source, self._settings.limits)
        replays = options.get("graph", True) and message.capture_method is not None
        if replays and not self._settings.accept_graph:
            raise GraphError(bodies.REFUSED_GRAPH)
        if not replays and options.keys() & {"model", "names"}:
            own = naming.collect_names(options.get("model"), options.get("names"))
            join = functools.partial(_join_unbound, join, own)
        received = decoding.decode(message, context, join=join, **options)
        if replays and sender is not None:
            sender.codec = codecs.lossless_part(sender.codec)
            cuts.watch_leaves(sender, received)
        return received

    def release(self) -> None:
        """Tells the peer that no more gradient will come for any message received so far.

        A message that nothing refers to is released by itself.
        """
        for reference in self._senders.valuerefs():
            if (sender := reference()) is not None:
                sender.release()

    def close(self) -> None:
        """Delivers what was sent, for as long as the peer reads, and otherwise raises."""
        self._connection.close()

    def __iter__(self) -> Iterator[Any]:
        """The messages until the peer calls `close`. A peer that dies is a LinkError."""
        while True:
            try:
                yield self.recv()
            except LinkError:
                if self._connection.goodbye:
                    return
                raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        elif isinstance(error, Exception) and not isinstance(error, LinkTimeout):
            self._connection.refuse(error)
        else:
            self._connection.abort(f"the link to {self.peer} is closed")

    def __repr__(self) -> str:
        return f"<{'closed ' if self.closed else ''}gradwire.Link to {self.peer}>"


def endpoint_of(
    address: AddressLike | Link, options: Options
) -> tuple[Address | Connection, Settings]:
    """For `serve` and `Remote`. Given a link, they are its only user from then on."""
    if not isinstance(address, Link):
        return parse_address(address), make_settings(**options)
    if options:
        raise TypeError(f"pass {', '.join(options)} where the Link is made")
    return address._connection, address._settings
