"""A training step across a ReLU cut on a slow link, with each codec.

The link is loopback through a relay that paces each direction. The network is a small CNN for
32 by 32 images, cut after its first ReLU, and both parts train.
"""

import contextlib
import multiprocessing
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from torch import nn

import gradwire as gw
from benchmarks.harness import best_times, milliseconds, plot_times, print_plot, print_table

CODECS = [None, "sparse", "zstd", "bf16", "int8"]
PACKET_SIZE = 16 << 10


class Step(NamedTuple):
    seconds: float
    size: int
    """Bytes on the wire, both ways together."""


class Throttle:
    """Relays one connection, and lets no byte arrive sooner than the rate allows."""

    def __init__(self, address: str, bits_per_second: float) -> None:
        host, _, port = address.rpartition(":")
        self._target = host, int(port)
        self._byte_time = 8 / bits_per_second
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sizes = [0, 0]
        self.address = "{}:{}".format(*self._listener.getsockname())
        threading.Thread(target=self._relay, daemon=True).start()

    @property
    def size(self) -> int:
        return sum(self._sizes)

    def _relay(self) -> None:
        with (
            self._listener,
            self._listener.accept()[0] as near,
            socket.create_connection(self._target) as far,
        ):
            back = threading.Thread(target=self._pump, args=(far, near, 1), daemon=True)
            back.start()
            self._pump(near, far, 0)
            back.join()

    def _pump(self, source: socket.socket, target: socket.socket, direction: int) -> None:
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while packet := source.recv(PACKET_SIZE):
                # One clock runs through a burst, so a late wake-up is made up for.
                due = time.perf_counter()
                while packet:
                    due += len(packet) * self._byte_time
                    time.sleep(max(0, due - time.perf_counter()))
                    self._sizes[direction] += len(packet)
                    target.sendall(packet)
                    packet = _waiting_bytes(source)
            target.shutdown(socket.SHUT_WR)


def _waiting_bytes(source: socket.socket) -> bytes:
    try:
        return source.recv(PACKET_SIZE, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return b""


def make_front() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU())


def make_back() -> nn.Module:
    layers = (
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, 2, 1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(4096, 10),
    )
    return nn.Sequential(*layers)


def serve_back(codecs: Sequence[str | None], pipe: Connection) -> None:
    torch.set_num_threads(1)
    for codec in codecs:
        back, ready = make_back(), threading.Event()

        def tell(address: str, ready: threading.Event = ready) -> None:
            pipe.send(address)
            ready.set()

        options = {
            "optimizer": torch.optim.SGD(back.parameters(), 0.01),
            "codec": codec,
            "ready": tell,
        }
        threading.Thread(target=gw.serve, args=(back, 0), kwargs=options, daemon=True).start()
        ready.wait(60)
    pipe.recv()


@contextlib.contextmanager
def servers(codecs: Sequence[str | None]) -> Iterator[list[str]]:
    processes = multiprocessing.get_context("spawn")
    pipe, far = processes.Pipe()
    process = processes.Process(target=serve_back, args=(codecs, far), daemon=True)
    process.start()
    far.close()
    try:
        yield [pipe.recv() for _ in codecs]
    finally:
        process.kill()
        process.join()


def time_steps(bits_per_second: float, batch: int, rounds: int) -> dict[str, Step]:
    images, labels = torch.randn(batch, 3, 32, 32), torch.randint(10, (batch,))
    front = make_front()
    optimizer = torch.optim.SGD(front.parameters(), 0.01)

    def step(remote: gw.Remote) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(remote(front(images)), labels).backward()
        optimizer.step()

    with servers(CODECS) as addresses:
        throttles = {
            codec: Throttle(address, bits_per_second)
            for codec, address in zip(CODECS, addresses, strict=True)
        }
        steps = {
            str(codec): partial(step, gw.Remote(throttle.address, codec=codec))
            for codec, throttle in throttles.items()
        }
        times = best_times(steps, rounds=rounds)
    return {
        str(codec): Step(times[str(codec)], throttle.size // (rounds + 1))
        for codec, throttle in throttles.items()
    }


def main() -> None:
    steps = time_steps(100e6, batch=32, rounds=8)
    print_table(
        "One step at 100 Mbit/s, with 4 MiB of activations",
        ["Codec", "MiB on the wire", "ms", "speed-up"],
        [
            [
                f"`{codec}`",
                f"{size / 2**20:.2f}",
                milliseconds(seconds),
                f"{steps['None'].seconds / seconds:.2f}",
            ]
            for codec, (seconds, size) in steps.items()
        ],
    )
    times = {codec: step.seconds for codec, step in steps.items()}
    print_plot("slow_link", lambda: plot_times("A step at 100 Mbit/s", {"Codec": times}))


if __name__ == "__main__":
    main()
