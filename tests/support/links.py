"""Peers for the tests of links: in threads where that is enough, and in processes where not."""

import contextlib
import json
import os
import queue
import secrets
import signal
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

import gradwire as gw
from support.processes import FORK_SERVER

PATIENCE = 30
# The kinds of some requests, from docs/link-protocol.md.
CALL, BACKWARD, STEP, RUN_OPS = 18, 19, 22, 32


@contextlib.contextmanager
def linked(address=0, *, far=None, **options):
    """Both ends of a link. `far` holds the options in which the listener differs."""
    options.setdefault("timeout", PATIENCE)
    with gw.listen(address, **{**options, **(far or {})}) as listener:
        near = gw.connect(listener.address, **options)
        other = listener.accept()
    try:
        yield near, other
    finally:
        near.close()
        other.close()


@contextlib.contextmanager
def serving(module, address=0, **options):
    """Serves from a thread, and yields the address."""
    stop, ready = threading.Event(), queue.SimpleQueue()
    options.setdefault("timeout", PATIENCE)
    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(gw.serve, module, address, ready=ready.put, stop=stop, **options)
        server.add_done_callback(lambda _: ready.put(None))
        try:
            yield ready.get(timeout=PATIENCE) or server.result()
        finally:
            stop.set()
        server.result(PATIENCE)


def in_thread(function, *args, **kwargs):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args, **kwargs)
    pool.shutdown(wait=False)
    return future


class Peer:
    """Runs `function(pipe, *args)` in a process, which is killed at the end of the block."""

    def __init__(self, function, *args):
        self._pipe, far = FORK_SERVER.Pipe()
        self.process = FORK_SERVER.Process(target=function, args=(far, *args))
        self.process.start()
        far.close()

    def tell(self, value=None):
        self._pipe.send(value)

    def hear(self, timeout=120):
        assert self._pipe.poll(timeout), "the peer said nothing"
        return self._pipe.recv()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def exit_status(self):
        self.process.join(PATIENCE)
        return self.process.exitcode

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.join()
        self._pipe.close()


def join_group(rank, size, path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=size)


def strike_self(fate):
    """A signal to the process may go to another thread, and let this one run on for a while."""
    signal.raise_signal({"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}[fate])


def encode_frame(kind, flags=0, number=0, fields=b"", body=b"", *, body_size=None):
    """A frame built from docs/link-protocol.md, with none of the product's code."""
    size = len(body) if body_size is None else body_size
    header = struct.pack("<4sBBHQQI", b"GWLK", kind, flags, len(fields), number, size, crc(fields))
    return header + struct.pack("<I", crc(header)) + fields + body


def crc(data):
    value = 0xFFFFFFFF
    for byte in data:
        value ^= byte
        for _ in range(8):
            value = (value >> 1) ^ (0x82F63B78 * (value & 1))
    return value ^ 0xFFFFFFFF


def read_frame(connected):
    """Returns kind, flags, number, fields and body, or None at the end of the stream."""
    try:
        header = _read_exactly(connected, 32)
    except (EOFError, ConnectionError):
        return None
    kind, flags, fields_size, number, size = struct.unpack_from("<BBHQQ", header, 4)
    return (
        kind,
        flags,
        number,
        _read_exactly(connected, fields_size),
        _read_exactly(connected, size),
    )


def _read_exactly(connected, size):
    data = bytearray()
    while len(data) < size:
        piece = connected.recv(size - len(data))
        if not piece:
            raise EOFError
        data += piece
    return bytes(data)


def hello(service, **changes):
    members = {"versions": [3], "timeout": 60, "max_size": 1 << 30, "service": service}
    return encode_frame(1, fields=json.dumps({**members, **changes}).encode())


def attach(session="test", resumes=False, unanswered=()):
    members = {"session": session, "resumes": resumes, "unanswered": list(unanswered)}
    return encode_frame(8, fields=json.dumps(members).encode())


@contextlib.contextmanager
def raw_session(address):
    """A socket over which the next frame is the first request."""
    with raw_socket(address) as connected:
        connected.sendall(hello("remote") + attach(secrets.token_hex(8)))
        assert [read_frame(connected)[0] for _ in range(2)] == [1, 9]
        yield connected


def raw_socket(address):
    host, port = address.split(":")
    return socket.create_connection((host, port), timeout=PATIENCE)


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def sgd(module, **options):
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9, **options)


def train_step(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def synchronize(remote):
    """A write outside a step is only queued. This returns once the server has made it."""
    remote._server.synchronize()


def weights_of(module):
    """As bytes: a tensor in a pipe would be shared memory, which dies with its process."""
    return {name: value.numpy().tobytes() for name, value in module.state_dict().items()}


class Calling(torch.nn.Module):
    """A module whose forward is `function(self, *args, **kwargs)`, with the given children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


@contextlib.contextmanager
def tapped(address):
    """Relays one connection to `address`. Yields its own address, and the bytes sent each way."""
    sent, received = bytearray(), bytearray()

    def copy(source, target, log):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                log += data
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def relay():
        with entrance.accept()[0] as near, raw_socket(address) as far:
            back = in_thread(copy, far, near, received)
            copy(near, far, sent)
            back.result()

    with socket.create_server(("127.0.0.1", 0)) as entrance:
        entrance.settimeout(PATIENCE)
        relaying = in_thread(relay)
        yield entrance.getsockname(), sent, received
        relaying.result(PATIENCE)
