"""Processes of one host share memory by themselves, and a peer can do no harm through it."""

import ctypes
import os
import random
import resource
import signal
import struct

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire import _C
from gradwire._transport.frames import Kind
from support.compare import assert_bit_equal
from support.links import PATIENCE, Peer, eventually, in_thread, linked, serving, tapped
from support.workers import WorkerProcess, discarding


def mappings(process="self"):
    """The address and the inode of each. Those of earlier tests may end at any time."""
    with open(f"/proc/{process}/maps") as lines:
        shared = [line.split() for line in lines if "memfd:gradwire" in line]
    return {(int(words[0].partition("-")[0], 16), words[4]) for words in shared}


def echo(pipe, address, set_up=None):
    with gw.listen(address, timeout=PATIENCE) as listener:
        if set_up is not None:
            set_up()
        pipe.send(listener.address)
        link = listener.accept()
    while True:
        link.send(link.recv())


def assert_echoes(link, sizes=(0, 1, 5000, 3_000_001)):
    for size in sizes:
        link.send(sent := torch.randn(size))
        assert_bit_equal(link.recv(), sent)


@pytest.mark.parametrize("is_unix", [False, True])
def test_it_is_chosen_by_itself_and_freed(tmp_path, is_unix):
    before, sizes = mappings(), random.Random(0)
    with Peer(echo, tmp_path / "socket" if is_unix else 0) as peer:
        with gw.connect(peer.hear(), timeout=PATIENCE) as link:
            assert_echoes(link, [int(2 ** sizes.uniform(0, 21)) for _ in range(200)])
            assert len(mappings(peer.process.pid)) == 1
            assert len(mappings() - before) == 1
        assert mappings() <= before


def test_a_remote_and_a_worker_choose_it_too():
    with serving(nn.ReLU()) as address, gw.Remote(address) as remote:
        before = mappings()
        remote(torch.ones(2))
        assert len(mappings() - before) == 2
    with WorkerProcess() as worker, discarding(worker.offload(nn.Linear(2, 2))):
        assert len(mappings(worker.process.pid)) == 1


def run_short_of_memory():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


def become_another_user():
    """It only seems so to itself, which needs no privilege."""
    user = os.geteuid() + 1
    os.geteuid = lambda: user


def pass_memory_that_can_shrink():
    def create(size):
        os.ftruncate(memory := os.memfd_create("gradwire"), 4096 + 2 * size)
        return memory

    from gradwire._transport.connection import Connection

    _C.create_rings, Connection.open_rings = create, lambda *_: True


@pytest.mark.parametrize(
    "set_up", [run_short_of_memory, become_another_user, pass_memory_that_can_shrink]
)
def test_the_socket_carries_on(set_up):
    before = mappings()
    with Peer(echo, 0, set_up) as peer, gw.connect(peer.hear(), timeout=PATIENCE) as link:
        assert_echoes(link)
        assert mappings() <= before


def test_either_side_can_refuse_it():
    before = mappings()
    for near, far in ((False, True), (True, False)):
        with linked(shared_memory=near, far={"shared_memory": far}):
            assert mappings() <= before


def test_a_relay_is_not_bypassed():
    with gw.listen() as listener, tapped(listener.address) as (address, sent, _):
        with gw.connect(address) as near, listener.accept() as far:
            near.send(torch.ones(1000))
            far.recv()
        assert len(sent) > 4000


def test_a_sender_cannot_change_what_was_received():
    with linked() as (near, far):
        near.send(sent := torch.ones(100_000))
        sent.zero_()
        received = far.recv()
        for _ in range(20):
            near.send(sent)
            far.recv()
        assert received.eq(1).all()


def test_both_sides_send_more_than_it_holds_at_once():
    def exchange(link, value):
        link.send(torch.full((8_000_000,), value))
        return link.recv().unique().item()

    with linked() as (near, far):
        other = in_thread(exchange, far, 2.0)
        assert (exchange(near, 1.0), other.result(PATIENCE)) == (2.0, 1.0)


def send_and_die(pipe, address):
    link = gw.connect(address)
    link.send(torch.arange(1000))
    signal.raise_signal(signal.SIGKILL)


def test_what_a_dead_peer_sent_is_read_and_then_its_end():
    with gw.listen(timeout=PATIENCE) as listener, Peer(send_and_die, listener.address) as peer:
        link = listener.accept()
        assert peer.exit_status() == -signal.SIGKILL
    before = mappings()
    assert_bit_equal(link.recv(), torch.arange(1000))
    with pytest.raises(gw.LinkError, match="closed"):
        link.recv()
    eventually(lambda: mappings() < before)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_full_ring_is_no_endless_wait(fate):
    with Peer(echo, 0) as peer:
        link = gw.connect(peer.hear(), timeout=1)
        assert_echoes(link, [1])
        peer.signal(fate)
        with pytest.raises(gw.LinkTimeout if fate == signal.SIGSTOP else gw.LinkError):
            link.send(torch.ones(4_000_000))


def lie(pipe, address, offset, data):
    link = gw.connect(address)
    ((start, _),) = mappings()
    ctypes.memmove(start + offset, data, len(data))
    pipe.send(None)
    pipe.recv()
    link.close()


@pytest.mark.parametrize(
    ("offset", "data", "problem"),
    [
        (256, struct.pack("<I", 1 << 31), "corrupted the shared memory"),
        (128, struct.pack("<I", 7), "corrupted the shared memory"),
        (256, struct.pack("<I", 4 << 20), "not a gradwire frame"),
    ],
    ids=[
        "written beyond the ring",
        "read more than was written",
        "claims bytes that it never wrote",
    ],
)
def test_a_peer_that_lies_is_an_error(offset, data, problem):
    with gw.listen(timeout=PATIENCE) as listener, Peer(lie, listener.address, offset, data) as peer:
        link = listener.accept()
        peer.hear()
        with pytest.raises(gw.LinkError, match=problem):
            link.recv() if offset == 256 else link.send(torch.ones(1))


@pytest.mark.parametrize("sizes", [[70_001], [(1 << 20) + 3, 5, 40_000, (5 << 20) - 1]])
def test_checksums_that_are_taken_while_copying_are_those_of_a_file(sizes):
    tensors = [torch.randint(256, (size,), dtype=torch.uint8) for size in sizes]
    whole = gw.dumps(tensors, graph=False)
    before = mappings()
    with linked() as (near, far):
        assert mappings() - before
        sending = in_thread(near.send, tensors)
        frame = far._connection.detach(far._connection.receive(PATIENCE))
        sending.result(PATIENCE)
        assert_bit_equal(gw.loads(bytes(frame.body)), tensors)

        damaged = bytearray(whole)
        damaged[len(whole) * 3 // 4] ^= 1
        sending = in_thread(near._connection.send, Kind.MESSAGE, 2, body=bytes(damaged))
        with pytest.raises(gw.FormatError, match="checksum"):
            far.recv()
        sending.result(PATIENCE)
        sending = in_thread(near._connection.send, Kind.MESSAGE, 3, body=whole)
        assert_bit_equal(far.recv(), tensors)
        sending.result(PATIENCE)
