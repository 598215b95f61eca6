"""Where a link listens or connects."""

import dataclasses
import ipaddress
import os
import socket
from typing import Any

from gradwire.errors import LinkError

LOOPBACK = "127.0.0.1"


@dataclasses.dataclass(frozen=True)
class Address:
    """A TCP host and port, or the path of a Unix socket when `port` is None."""

    host: str
    port: int | None

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def resolve(self, *, has_token: bool) -> list[tuple[socket.AddressFamily, Any]]:
        """The socket addresses to try. Without a token, all must be on this machine."""
        if self.port is None:
            return [(socket.AF_UNIX, self.host)]
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        targets: list[tuple[socket.AddressFamily, Any]] = [(row[0], row[4]) for row in found]
        if not (has_token or _are_local(targets)):
            raise LinkError(f"{self} is not a loopback address: pass the same token= on both sides")
        return targets

    def is_on_this_machine(self) -> bool:
        return self.port is None or _are_local(self.resolve(has_token=True))


def _are_local(targets: list[tuple[socket.AddressFamily, Any]]) -> bool:
    return all(ipaddress.ip_address(target[0]).is_loopback for _, target in targets)


AddressLike = str | int | tuple[str, int] | os.PathLike[str] | Address


def parse_address(address: AddressLike) -> Address:
    if isinstance(address, Address):
        return address
    if isinstance(address, os.PathLike):
        return Address(os.fspath(address), None)
    if isinstance(address, str):
        if "/" in address.removeprefix("tcp://") or address.startswith("unix:"):
            path = address.removeprefix("unix://").removeprefix("unix:")
            if path and "://" not in path:
                return Address(path, None)
        host, _, port = address.removeprefix("tcp://").rpartition(":")
    elif isinstance(address, tuple) and len(address) == 2:
        host, port = address[0], str(address[1])
    else:
        host, port = "", str(address)
    if not (port.isdecimal() and int(port) <= 65535 and isinstance(host, str) and "/" not in host):
        raise ValueError(f'an address is "host:port", a port or "unix:path", not {address!r}')
    return Address(host.removeprefix("[").removesuffix("]") or LOOPBACK, int(port))
