"""Moves a connection between two processes of one user on one host onto shared memory.

The connector names an abstract Unix socket in its HELLO. Only a process on its host, and in its
network namespace, can reach that. Once the listener has let it in, it passes the memory's
descriptor there. If any step fails, the two say so, and go on over their socket.

A connection through a relay or a tunnel stays as it is, since someone has put that there on
purpose.
"""

import contextlib
import os
import re
import secrets
import socket
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from gradwire import _C

IS_SUPPORTED = sys.platform == "linux"
_NAME = re.compile(r"gradwire-[0-9a-f]{32}")
_CREDENTIALS = struct.Struct("iII")


def _peer_of(connected: socket.socket) -> tuple[int, int]:
    """Of a Unix socket: its peer's process and user."""
    found = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    process, user, _ = _CREDENTIALS.unpack(found)
    return process, user


def route_of(connected: socket.socket, is_connector: bool) -> str:
    """Its two ends. Both sides see the same ones only if nothing stands between them."""
    own, other = connected.getsockname(), connected.getpeername()
    connector, listener = (own, other) if is_connector else (other, own)
    if connected.family == socket.AF_UNIX:
        return f"{os.getpid() if is_connector else _peer_of(connected)[0]} {listener!a}"
    return f"{connector[:2]} {listener[:2]}"


class Invitation(NamedTuple):
    """The connector's side: a socket at which it waits for the memory."""

    listening: socket.socket
    members: dict[str, str]
    """What its HELLO says of it."""

    @contextlib.contextmanager
    def received(self) -> Iterator[int]:
        """The descriptor that has been passed, or -1. Other users' processes may have called
        too."""
        descriptors: list[int] = []
        with contextlib.suppress(OSError):
            while not descriptors:
                with self.listening.accept()[0] as caller:
                    caller.setblocking(False)
                    if _peer_of(caller)[1] == os.geteuid():
                        descriptors = socket.recv_fds(caller, 1, 1)[1]
        try:
            yield descriptors[0] if descriptors else -1
        finally:
            for each in descriptors:
                os.close(each)


@contextlib.contextmanager
def inviting(connected: socket.socket | None) -> Iterator[Invitation | None]:
    with contextlib.ExitStack() as stack:
        invitation = None
        if connected is not None:
            with contextlib.suppress(OSError):
                listening = stack.enter_context(socket.socket(socket.AF_UNIX))
                listening.bind(f"\0{(name := f'gradwire-{secrets.token_hex(16)}')}")
                listening.setblocking(False)
                listening.listen()
                invitation = Invitation(
                    listening, {"name": name, "route": route_of(connected, True)}
                )
        yield invitation


def invited_to(connected: socket.socket | None, members: Any) -> str | None:
    """The name in a connector's invitation, if that is worth following."""
    if connected is None or not isinstance(members, dict):
        return None
    with contextlib.suppress(OSError):
        if members.get("route") == route_of(connected, False):
            found = _NAME.fullmatch(str(members.get("name")))
            return found and found[0]
    return None


@contextlib.contextmanager
def offering(name: str, ring_size: int) -> Iterator[int]:
    """Passes new memory to the connector. Yields its descriptor, or -1."""
    with contextlib.ExitStack() as stack:
        passed = -1
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as calling:
            calling.setblocking(False)
            calling.connect(f"\0{name}")
            if _peer_of(calling)[1] == os.geteuid() and (memory := _C.create_rings(ring_size)) >= 0:
                stack.callback(os.close, memory)
                socket.send_fds(calling, [b"m"], [memory])
                passed = memory
        yield passed
