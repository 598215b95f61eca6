"""A relay between a Remote and its server, which logs frames and can cut the connection at one."""

import contextlib
import socket
import threading
from typing import NamedTuple

from support.links import encode_frame, raw_socket, read_frame

HEARTBEAT = 128


class Passed(NamedTuple):
    is_upward: bool
    kind: int
    size: int


class FrameRelay:
    """Takes any number of connections. Heartbeats pass, and are neither logged nor counted."""

    def __init__(self, address):
        self.target, self.log, self.cuts = address, [], 0
        self._plan = {}
        self._lock = threading.Lock()
        self._entrance = socket.create_server(("127.0.0.1", 0))
        self.address = self._entrance.getsockname()
        threading.Thread(target=self._accept_all, daemon=True).start()

    def cut(self, frames_from_now, how):
        """`how` is "before", "inside" or "after" that frame, or "mute" to drop all from there."""
        self._plan[len(self.log) + frames_from_now] = how

    def bytes_since(self, mark):
        return sum(each.size for each in self.log[mark:])

    def _accept_all(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._entrance.accept()[0]
                try:
                    far = raw_socket(self.target)
                except OSError:
                    near.close()
                    continue
                far.settimeout(None)
                muted = threading.Event()
                for source, target in ((near, far), (far, near)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    arguments = source, target, source is near, muted
                    threading.Thread(target=self._copy, args=arguments, daemon=True).start()

    def _copy(self, source, target, is_upward, muted):
        with contextlib.suppress(OSError):
            while frame := read_frame(source):
                data, how = encode_frame(*frame), None
                if frame[0] != HEARTBEAT:
                    with self._lock:
                        how = self._plan.pop(len(self.log), None)
                        self.log.append(Passed(is_upward, frame[0], len(data)))
                        self.cuts += how is not None
                if how == "mute":
                    muted.set()
                if not muted.is_set():
                    target.sendall(data[: {"before": 0, "inside": len(data) - 3}.get(how)])
                    if how:
                        break
        if not muted.is_set():
            for end in (source, target):
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
        source.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._entrance.shutdown(socket.SHUT_RDWR)
        self._entrance.close()
