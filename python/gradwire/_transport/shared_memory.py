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
from typing import Any

from gradwire import _C
from gradwire._transport.connection import Connection
from gradwire._transport.streams import SocketStream

_NAME = re.compile(r"gradwire-[0-9a-f]{32}")
_CREDENTIALS = struct.Struct("iII")


def _peer_of(connected: socket.socket) -> tuple[int, int]:
    """Of a Unix socket: its peer's process and user."""
    found = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    process, user, _ = _CREDENTIALS.unpack(found)
    return process, user


def _route_of(connection: Connection, is_connector: bool) -> str | None:
    """Its two ends, or None if it cannot move to shared memory.

    Both sides see the same ends only if nothing stands between them.
    """
    if type(connection.stream) is not SocketStream or sys.platform != "linux":
        return None
    connected = connection.stream.socket
    own, other = connected.getsockname(), connected.getpeername()
    connector, listener = (own, other) if is_connector else (other, own)
    if connected.family == socket.AF_UNIX:
        return f"{os.getpid() if is_connector else _peer_of(connected)[0]} {listener!a}"
    return f"{connector[:2]} {listener[:2]}"


# The connector's side.


def invite(connection: Connection, listening: socket.socket) -> dict[str, str] | None:
    """Makes a new Unix socket wait for the memory. Returns what the HELLO says of it."""
    with contextlib.suppress(OSError):
        if route := _route_of(connection, True):
            name = f"gradwire-{secrets.token_hex(16)}"
            listening.bind(f"\0{name}")
            listening.setblocking(False)
            listening.listen()
            return {"name": name, "route": route}
    return None


def take(connection: Connection, listening: socket.socket) -> bool:
    """Maps the memory that has been passed. Other users' processes may have called too."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        while True:
            with listening.accept()[0] as caller:
                caller.setblocking(False)
                if _peer_of(caller)[1] == os.geteuid():
                    for memory in socket.recv_fds(caller, 1, 1)[1]:
                        stack.callback(os.close, memory)
                        return connection.open_rings(memory, False)
    return False


# The listener's side.


def invited_to(connection: Connection, members: Any) -> str | None:
    """The name in a connector's invitation, if that is worth following."""
    with contextlib.suppress(OSError):
        route = _route_of(connection, False)
        if route and isinstance(members, dict) and members.get("route") == route:
            found = _NAME.fullmatch(str(members.get("name")))
            return found and found[0]
    return None


def offer(connection: Connection, name: str, ring_size: int) -> bool:
    """Passes new memory to the connector, and maps it."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as calling:
        calling.setblocking(False)
        calling.connect(f"\0{name}")
        if _peer_of(calling)[1] == os.geteuid() and (memory := _C.create_rings(ring_size)) >= 0:
            with open(memory, "rb", buffering=0):
                socket.send_fds(calling, [b"m"], [memory])
                return connection.open_rings(memory, True)
    return False
