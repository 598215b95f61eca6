"""Reaches a worker through the system's ssh, whose standard streams carry the connection."""

import contextlib
import dataclasses
import json
import os
import re
import socket
import subprocess
import tempfile
import time
from typing import IO, Any

from gradwire._sessions import bridge
from gradwire._transport import handshake
from gradwire._transport.address import Address
from gradwire._transport.connection import Connection
from gradwire._transport.settings import Settings
from gradwire._transport.streams import SocketStream
from gradwire.errors import LinkError, LinkTimeout

PREFIX = "ssh://"
_ADDRESS = re.compile(
    r"ssh://(?P<user>\w[\w.@-]*@)?(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[0-9a-fA-F:.]+)\])"
    r"(?::(?P<port>\d{1,5}))?/?",
    re.ASCII,
)
# A prompt could not be answered when a connection resumes. The others undo settings that are meant
# for a terminal.
_OPTIONS = "-T", "-x", "-oBatchMode=yes", "-oRemoteCommand=none", "-oClearAllForwardings=yes"
# The other machine's shell parses only this constant. The user's text comes on standard input.
_COMMAND = (
    """sh -c 'IFS= read -r p; if test -d "$p"; then p="$p/bin/python"; fi; """
    f"""export PYTHONSAFEPATH=1; exec "$p" -m {bridge.__name__}'"""
)
# The first connection waits for the worker to import torch.
_START_SECONDS = 300.0
# For ssh to pass on the last frames.
_EXIT_SECONDS = 2.0
# Firewalls ban a client that logs in too often.
_PAUSE_SECONDS = 1.0
_SSH_FAILED, _CANNOT_RUN = 255, (126, 127)


class NoWorker(LinkError):
    """ssh has logged in, and found no worker to join."""


@dataclasses.dataclass(frozen=True)
class SshAddress(Address):
    """Its `host` has the user's name too, if the address has one."""

    python: str
    device: str
    may_start: bool

    @classmethod
    def parse(cls, text: str, python: object, device: object, may_start: bool) -> "SshAddress":
        match = _ADDRESS.fullmatch(text)
        if match is None or int(match["port"] or 0) > 65535:
            raise ValueError(f'an ssh address is "ssh://[user@]host[:port]", not {text!r}')
        # ssh starts in the home folder, so that is where a relative path begins.
        interpreter = re.sub("^~(?=/|$)", ".", str(python or "python3"))
        if interpreter.startswith("-") or not interpreter.isprintable():
            raise ValueError(f"python= takes an interpreter or an environment, not {python!r}")
        host = (match["user"] or "") + (match["host"] or match["ipv6"])
        port = int(match["port"]) if match["port"] else None
        return cls(host, port, interpreter, str(device or "cpu"), may_start)

    def __str__(self) -> str:
        return PREFIX + self.host + (f":{self.port}" if self.port else "")

    def connect(
        self, settings: Settings, deadline: float, resumes: bool
    ) -> tuple[Connection, float]:
        """Returns the connection, and the deadline for the rest of its greeting.

        When a session `resumes`, a failure that may pass is an OSError, and no worker is started.
        """
        seconds = deadline - time.monotonic() if resumes else _START_SECONDS
        options = {"device": self.device, "may_start": self.may_start and not resumes}
        with tempfile.TemporaryFile() as errors:
            stream = _SshStream(self, errors, settings.timeout)
            try:
                stream.socket.sendall(f"{self.python}\n{json.dumps(options)}\n".encode())
                is_ready = _wait_until_ready(stream.socket, time.monotonic() + seconds)
            except BaseException as error:
                stream.close()
                if isinstance(error, TimeoutError):
                    raise LinkTimeout(f"{self} did not answer in {seconds:.3g} s") from None
                raise
            if not is_ready:
                stream.close()
                errors.seek(0)
                words = errors.read()[-2000:].decode(errors="replace").strip()
                if (status := stream.process.returncode) == bridge.NO_WORKER:
                    raise NoWorker(f"no worker is running at {self} for this python= and device=")
                problem = self._explain(status, words)
                if resumes:
                    time.sleep(_PAUSE_SECONDS)
                    raise ConnectionError(problem)
                raise LinkError(problem)
        connection = Connection(stream, str(self), settings.timeout)
        deadline = max(deadline, time.monotonic() + settings.timeout / 2)
        try:
            handshake.greet(connection, settings, handshake.WORKER, deadline)
        except BaseException as error:
            is_cut_off = connection.closed and isinstance(error, LinkError)
            connection.abort("the handshake failed")
            if is_cut_off:  # The worker was about to stop, and the next attempt starts another.
                raise ConnectionError(str(error)) from None
            raise
        return connection, deadline

    def _explain(self, status: int, words: str) -> str:
        remedy = ""
        if status == _SSH_FAILED:
            remedy = (
                "\nssh must be able to log in without asking anything. Run it once yourself to "
                "accept the host's key, and use a key (ssh-copy-id) or an agent (ssh-add)."
            )
        elif status in _CANNOT_RUN:
            remedy = "\nPass python= with an interpreter or an environment on that machine."
        elif "No module named" in words:
            remedy = (
                f"\nInstall torch and this release of gradwire for {self.python} on that machine, "
                "or pass python= with an environment that has them."
            )
        return f"{self} failed with status {status}: {words}{remedy}"


class _SshStream(SocketStream):
    """Starts ssh, and ends it when it is closed."""

    def __init__(self, address: SshAddress, errors: IO[bytes], timeout: float) -> None:
        port = ["-p", str(address.port)] if address.port else []
        command = ["ssh", *_OPTIONS, *port, "--", address.host, _COMMAND]
        own_end, its_end = socket.socketpair()
        streams: dict[str, Any] = {"stdin": its_end, "stdout": its_end, "stderr": errors}
        try:
            # Ctrl-C is for the user's program, which may go on to save the weights.
            self.process = subprocess.Popen(command, start_new_session=True, **streams)
        except OSError as error:
            own_end.close()
            raise LinkError(f"{address} needs OpenSSH's client on this machine: {error}") from None
        finally:
            its_end.close()
        super().__init__(own_end, timeout)
        self._owner = os.getpid()

    def close(self) -> None:
        super().close()
        if self._owner == os.getpid():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_EXIT_SECONDS)
            self.process.kill()
            self.process.wait()


def _wait_until_ready(connected: socket.socket, deadline: float) -> bool:
    """False if ssh has ended first. The worker sends nothing before the client's HELLO."""
    last = b""
    with contextlib.suppress(ConnectionError):
        while not last.endswith(bridge.READY):
            connected.settimeout(max(deadline - time.monotonic(), 1e-3))
            if not (piece := connected.recv(4096)):
                break
            last = last[-len(bridge.READY) :] + piece
    return last.endswith(bridge.READY)
