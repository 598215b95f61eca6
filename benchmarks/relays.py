"""Relays on loopback that stand for a real network: a slow one, and a long one."""

import abc
import contextlib
import queue
import socket
import threading
import time

PACKET_SIZE = 16 << 10


class Relay(abc.ABC):
    """Passes one connection on to `address`."""

    def __init__(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = "{}:{}".format(*self._listener.getsockname())
        threading.Thread(target=self._relay, daemon=True).start()

    def _relay(self) -> None:
        with (
            self._listener,
            self._listener.accept()[0] as near,
            socket.create_connection(self._target) as far,
        ):
            back = threading.Thread(target=self._run_direction, args=(far, near), daemon=True)
            back.start()
            self._run_direction(near, far)
            back.join()

    def _run_direction(self, source: socket.socket, target: socket.socket) -> None:
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            self._pump(source, target)
            target.shutdown(socket.SHUT_WR)

    @abc.abstractmethod
    def _pump(self, source: socket.socket, target: socket.socket) -> None:
        """Carries one direction until it ends."""


class Throttle(Relay):
    """Lets no byte arrive sooner than the rate allows."""

    def __init__(self, address: str, bits_per_second: float) -> None:
        self._byte_time = 8 / bits_per_second
        self._sizes: list[int] = []
        super().__init__(address)

    @property
    def size(self) -> int:
        """The bytes so far, both ways together."""
        return sum(self._sizes)

    def _pump(self, source: socket.socket, target: socket.socket) -> None:
        while packet := source.recv(PACKET_SIZE):
            # One clock runs through a burst, so a late wake-up is made up for.
            due = time.perf_counter()
            while packet:
                due += len(packet) * self._byte_time
                _sleep_until(due)
                self._sizes.append(len(packet))
                target.sendall(packet)
                packet = _waiting_bytes(source)


class Delay(Relay):
    """Holds every byte for half of `round_trip` seconds, however many are on their way."""

    def __init__(self, address: str, round_trip: float) -> None:
        self.round_trip = round_trip
        super().__init__(address)

    def _pump(self, source: socket.socket, target: socket.socket) -> None:
        on_the_way: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()

        def read() -> None:
            with contextlib.suppress(OSError):
                while packet := source.recv(4 * PACKET_SIZE):
                    on_the_way.put((time.perf_counter() + self.round_trip / 2, packet))
            on_the_way.put(None)

        threading.Thread(target=read, daemon=True).start()
        for due, packet in iter(on_the_way.get, None):
            _sleep_until(due)
            target.sendall(packet)


def _sleep_until(due: float) -> None:
    time.sleep(max(0, due - time.perf_counter()))


def _waiting_bytes(source: socket.socket) -> bytes:
    try:
        return source.recv(PACKET_SIZE, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return b""
