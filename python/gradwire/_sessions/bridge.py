"""What ssh runs on the other machine. It connects its standard streams to this user's worker.

The worker is a process of its own on a Unix socket, so it outlives any one connection. This module
does not import torch, so that a lost connection is quickly replaced.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import select
import socket
import stat
import subprocess
import sys
import threading
from pathlib import Path

from gradwire._sessions.children.environment import folder_for_sockets

# The protocol begins after this line. A login script may print other lines before it.
READY = b"gradwire: the worker is ready\n"
# The exit status if no worker is running and none was to be started.
NO_WORKER = 3

_WORKER = "gradwire._offload.worker.child"


def _private_folder() -> Path:
    """It is not in XDG_RUNTIME_DIR, which is deleted when the user's last connection ends."""
    folder = Path(folder_for_sockets(), f"gradwire-user-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        sys.exit(f"{folder} must be a folder that only this user can open")
    return folder


def _connect(device: str, may_start: bool) -> socket.socket:
    identity = f"{os.path.realpath(sys.prefix)} {device.removesuffix(':0')}"
    name = hashlib.sha256(os.fsencode(identity)).hexdigest()[:12]
    path, process = _private_folder() / name, None
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Two clients that come at once start one worker.
        while (connected := socket.socket(socket.AF_UNIX)).connect_ex(str(path)):
            connected.close()
            if not may_start:
                sys.exit(NO_WORKER)
            if process is None:
                with path.with_suffix(".log").open("w") as log:
                    command = [sys.executable, "-m", _WORKER, str(path), device]
                    process = subprocess.Popen(
                        command,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                    )
            elif process.poll() is not None:
                sys.exit(f"the worker did not start: {path.with_suffix('.log').read_text()}")
            if select.select([0], [], [], 0.05)[0]:
                process.kill()  # The next client would start another beside it.
                sys.exit("the client has given up waiting")
    return connected


def _copy(source: int, target: int) -> None:
    with contextlib.suppress(OSError):
        while piece := memoryview(os.read(source, 1 << 18)):
            while piece:
                piece = piece[os.write(target, piece) :]


def _pass_requests_on(connected: socket.socket) -> None:
    _copy(0, connected.fileno())
    with contextlib.suppress(OSError):
        connected.shutdown(socket.SHUT_RDWR)


def main() -> None:
    # The client sends nothing more until it has read READY.
    connected = _connect(**json.loads(sys.stdin.buffer.readline()))
    os.write(1, b"\n" + READY)
    threading.Thread(target=_pass_requests_on, args=(connected,), daemon=True).start()
    _copy(connected.fileno(), 1)


if __name__ == "__main__":
    main()
