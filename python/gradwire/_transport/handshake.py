"""Opens a connection: versions, roles, proof that both sides hold the token, and shared memory."""

import hmac
import os
import secrets
import socket
import time
from collections.abc import Callable

from gradwire._transport import frames, shared_memory
from gradwire._transport.connection import Connection
from gradwire._transport.frames import Kind
from gradwire._transport.settings import Settings
from gradwire.errors import LinkError, LinkTimeout

LINK, REMOTE, WORKER = "link", "remote", "worker"
_ENDS = {LINK: ("connect", "listen"), REMOTE: ("Remote", "serve"), WORKER: ("offload", "worker")}

# A link's user may send before the peer receives, as a socket's buffers allow. A server has many
# clients, and is always reading.
_RING_SIZES = {LINK: 4 << 20, REMOTE: 1 << 20, WORKER: 1 << 20}
_NO, _YES = b"\0", b"\1"


class Busy(LinkError):
    """The listener has no room now, and may have later."""


class CutOff(LinkError):
    """The connection ended during the handshake."""


def say_hello(connection: Connection, settings: Settings, **more: object) -> bytes:
    bounds = {"timeout": settings.timeout, "max_size": settings.limits.message_bytes}
    fields = frames.pack_json(versions=[frames.VERSION], **bounds, **more)
    connection.send(Kind.HELLO, fields=fields)
    return fields


def spare_token(settings: Settings) -> bytes | None:
    """The token that a client without `token=` uses if its peer asks for one."""
    return None if settings.token else os.environb.get(b"GRADWIRE_TOKEN") or None


def _introduce(
    connection: Connection, settings: Settings, service: str, memory: object, spare: object = None
) -> bytes:
    nonce = secrets.token_hex(16) if settings.token or spare else None
    more = ({"memory": memory} if memory else {}) | ({"spare_token": True} if spare else {})
    return say_hello(connection, settings, service=service, nonce=nonce, **more)


def expect(connection: Connection, kind: int, deadline: float) -> bytes:
    frame = connection.receive(max(deadline - time.monotonic(), 1e-3))
    while frame is not None and frame.kind == Kind.HEARTBEAT:
        frame = connection.receive(left) if (left := deadline - time.monotonic()) > 0 else None
    if frame is None:
        raise LinkTimeout(f"{connection.peer} did not answer the handshake in time")
    if frame.kind == Kind.FAILURE:
        members = frames.unpack_json(frame.fields)
        refusal = Busy if members.get("retry") else LinkError
        raise refusal(f"{connection.peer} refused the connection: {members.get('message')}")
    if frame.kind != kind:
        raise connection.violated(f"it sent an unexpected frame of kind {frame.kind}")
    if kind == Kind.HELLO:
        connection.note_hello(frame.fields)
    return frame.fields


def _proof(token: bytes, side: bytes, first: bytes, second: bytes) -> bytes:
    """Covers both HELLOs, so that it is good for one connection and nothing in them can change."""
    transcript = b"gradwire link " + side + len(first).to_bytes(2, "little") + first + second
    return hmac.digest(token, transcript, "sha256")


def greet(connection: Connection, settings: Settings, service: str, deadline: float) -> None:
    """The side that connected."""
    with socket.socket(socket.AF_UNIX) as for_memory:
        memory = settings.shared_memory and shared_memory.invite(connection, for_memory)
        spare = spare_token(settings)
        own = _introduce(connection, settings, service, memory, spare)
        other = expect(connection, Kind.HELLO, deadline)
        if token := settings.token or (frames.unpack_json(other).get("nonce") and spare):
            connection.send(Kind.PROOF, fields=_proof(token, b"connector", own, other))
            proof = expect(connection, Kind.PROOF, deadline)
            if not hmac.compare_digest(proof, _proof(token, b"listener", own, other)):
                raise LinkError(f"{connection.peer} does not hold the token")
        is_answered = memory and frames.unpack_json(other).get("memory")
        if is_answered and expect(connection, Kind.MEMORY, deadline) == _YES:
            shares = shared_memory.take(connection, for_memory)
            connection.send(Kind.MEMORY, fields=_YES if shares else _NO)
            connection.channel.use_rings(shares)
    connection.channel.set_max_body_size(settings.limits.message_bytes)


def examine(
    connection: Connection, settings: Settings, service: str, deadline: float
) -> Callable[[], None]:
    """The side that listened. Checks the peer, and returns the function that lets it in.

    It gives no proof before it has one, so strangers learn nothing.
    """
    other = expect(connection, Kind.HELLO, deadline)
    members = frames.unpack_json(other)
    if members.get("service") != service:
        caller, listener = _ENDS[service]
        raise LinkError(f"the address belongs to {listener}(), so reach it with {caller}()")
    memory = members.get("memory") if settings.shared_memory else None
    invitation = shared_memory.invited_to(connection, memory)
    if bool(members.get("nonce")) != bool(settings.token) and not members.get("spare_token"):
        raise LinkError("only one side has a token: pass token=, or set GRADWIRE_TOKEN")
    if token := settings.token:
        own = _introduce(connection, settings, service, bool(invitation))
        proof = expect(connection, Kind.PROOF, deadline)
        if not hmac.compare_digest(proof, _proof(token, b"connector", other, own)):
            raise LinkError("the token is wrong")

    def let_in() -> None:
        connection.channel.set_max_body_size(settings.limits.message_bytes)
        if token:
            connection.send(Kind.PROOF, fields=_proof(token, b"listener", other, own))
        else:
            _introduce(connection, settings, service, bool(invitation))
        if invitation is not None:
            shares = shared_memory.offer(connection, invitation, _RING_SIZES[service])
            connection.send(Kind.MEMORY, fields=_YES if shares else _NO)
            shares = shares and expect(connection, Kind.MEMORY, deadline) == _YES
            connection.channel.use_rings(shares)

    return let_in
