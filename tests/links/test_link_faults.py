"""Peers that die or freeze at each phase of a step, and Ctrl-C during each kind of wait."""

import contextlib
import copy
import os
import queue
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._transport.connection import Connection
from gradwire._transport.frames import Kind
from support.links import (
    BACKWARD,
    CALL,
    STEP,
    Calling,
    Peer,
    eventually,
    join_group,
    linked,
    serving,
    sgd,
    strike_self,
    synchronize,
    train_step,
    weights_of,
)

TIMEOUT = 0.5
# What a loaded machine may add to a timeout.
SLACK = 5
FATES = pytest.mark.parametrize("fate", ["killed", "frozen"])


def timeout_for(fate):
    """A short timeout could beat a slow peer to its death."""
    return TIMEOUT if fate == "frozen" else 4 * TIMEOUT


@contextlib.contextmanager
def fails_in_time(fate):
    start = time.monotonic()
    with pytest.raises(gw.LinkTimeout if fate == "frozen" else gw.LinkError) as caught:
        yield
    assert time.monotonic() - start < timeout_for(fate) + SLACK
    assert fate == "frozen" or not isinstance(caught.value, gw.LinkTimeout)


def close_after_failure(*remotes):
    """Otherwise the interpreter's exit reports the steps that were lost."""
    for remote in remotes:
        with contextlib.suppress(gw.LinkError):
            remote.close()


def strike_inside_frame(kind, fate):
    """Makes this process stop half-way through the next frame of `kind` that it sends."""
    write = Connection._write

    def write_half(self, frame_kind, number, flags, fields, body):
        if frame_kind == kind:
            self.channel.send(kind, flags, number, fields, 200_000)
            self.channel.write(bytes(gw.dumps(torch.zeros(60_000))[:100_000]))
            strike_self(fate)
        write(self, frame_kind, number, flags, fields, body)

    Connection._write = write_half


def doomed_server(pipe, phase, fate):
    def strike(*_):
        strike_self(fate)

    back = nn.Linear(4, 4)
    optimizer = sgd(back)
    optimizer.step()
    if phase == "forward":
        back.register_forward_hook(strike)
    elif phase == "reply":
        strike_inside_frame(Kind.REPLY, fate)
    elif phase == "backward":
        back.weight.register_hook(strike)
    elif phase == "step":
        optimizer.register_step_pre_hook(strike)
    gw.serve(back, 0, optimizer=optimizer, ready=pipe.send)


def strike(peer, fate):
    peer.signal(signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
    wait_until_struck(peer)


def wait_until_struck(peer):
    status = Path(f"/proc/{peer.process.pid}/stat")
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        eventually(lambda: status.read_text().rpartition(")")[2].split()[0] in "TZ")


@FATES
@pytest.mark.parametrize("phase", ["forward", "reply", "between", "backward", "step"])
def test_a_server_that_stops(phase, fate):
    with Peer(doomed_server, phase, fate) as server:
        remote = gw.Remote(server.hear(), timeout=timeout_for(fate))
        with fails_in_time(fate):
            y = remote(torch.randn(2, 4))
            if phase == "between":
                strike(server, fate)
            train_step(sgd(remote), y.sum())
            remote.close()
    close_after_failure(remote)


def test_a_server_that_is_frozen_before_the_handshake():
    with Peer(doomed_server, None, None) as server:
        address = server.hear()
        strike(server, "frozen")
        with fails_in_time("frozen"):
            gw.Remote(address, timeout=TIMEOUT)(torch.ones(4))


def doomed_client(pipe, address, phase, fate):
    x = torch.randn(2, 4, requires_grad=True)
    kinds = {"handshake": Kind.HELLO, "call": CALL, "gradient": BACKWARD, "step": STEP}
    if phase in kinds:
        strike_inside_frame(kinds[phase], fate)
    if phase == "pass":
        x.register_hook(lambda _: strike_self(fate))
    remote = gw.Remote(address)
    y = remote(x)
    if phase == "unapplied":
        y.sum().backward()
    elif phase != "between":
        train_step(sgd(remote), y.sum())
    strike_self(fate)


@FATES
@pytest.mark.parametrize(
    "phase", ["handshake", "call", "between", "gradient", "pass", "step", "unapplied"]
)
def test_a_client_that_stops_changes_nothing_and_frees_its_place(phase, fate):
    back = nn.Linear(4, 4)
    whole, x = copy.deepcopy(back), torch.randn(2, 4)
    step = "manual" if phase == "unapplied" else "auto"
    options = {"step": step, "timeout": 2 * TIMEOUT, "limits": gw.Limits(connections=1)}
    with (
        serving(back, optimizer=sgd(back), **options) as address,
        Peer(doomed_client, address, phase, fate) as client,
    ):
        wait_until_struck(client)
        remote = gw.Remote(address, timeout=2 * TIMEOUT + SLACK)
        if step == "manual":
            remote(x).sum().backward()
            remote.step()
        else:
            train_step(sgd(remote), remote(x).sum())
        remote.close()
    whole(x).sum().backward()
    sgd(whole).step()
    assert weights_of(back) == weights_of(whole)


@FATES
def test_the_far_end_of_a_chain_stops_and_the_middle_goes_on(fate):
    def forward(self, x, onward):
        return self.far(self.middle(x)) if onward else self.middle(x)

    middle = nn.Linear(4, 4)
    before = weights_of(middle)
    with Peer(doomed_server, "step", fate) as last:
        far = gw.Remote(last.hear(), timeout=timeout_for(fate))
        with serving(Calling(forward, middle=middle, far=far), optimizer=sgd(middle)) as address:
            remote = gw.Remote(address)
            optimizer = sgd(remote)
            with fails_in_time(fate):
                train_step(optimizer, remote(torch.randn(2, 4), onward=True).sum())
                synchronize(remote)
            assert weights_of(middle) == before
            with torch.no_grad():
                assert remote(torch.randn(2, 4), onward=False).shape == (2, 4)
            close_after_failure(remote)
    close_after_failure(far, far)


def open_link(rank, transport, folder, timeout):
    """Returns once both sides are there, so that a slow start cannot use up a short timeout."""
    if transport == "gloo":
        join_group(rank, 2, folder / "store")
        link = gw.Link.from_group(1 - rank, timeout=timeout)
    elif rank == 0:
        link = gw.listen(folder / "socket", timeout=timeout).accept(timeout=60)
    else:
        link = gw.connect(folder / "socket")
    link.send(None)
    link.recv(timeout=60)
    return link


def doomed_peer(pipe, transport, folder, phase, fate):
    link = open_link(1, transport, folder, 60)
    pipe.recv()
    if phase in ("holding", "gradient"):
        h = link.recv()
    if phase == "gradient":
        strike_inside_frame(Kind.GRADIENT, fate)
        h.sum().backward()
    strike_self(fate)


def surviving_peer(pipe, transport, folder, phase, fate):
    link = open_link(0, transport, folder, timeout_for(fate))
    pipe.send(None)
    x = torch.ones(10_000_000 if phase == "sending" else 4, requires_grad=True)
    with fails_in_time(fate):
        if phase == "receiving":
            link.recv()
        link.send(x * 2).backward()
    assert x.grad is None
    pipe.send("survived")


@FATES
@pytest.mark.parametrize("phase", ["receiving", "sending", "holding", "gradient"])
@pytest.mark.parametrize("transport", ["sockets", "gloo"])
def test_the_other_end_of_a_link_stops(transport, phase, fate, tmp_path):
    arguments = transport, tmp_path, phase, fate
    with Peer(surviving_peer, *arguments) as survivor, Peer(doomed_peer, *arguments) as doomed:
        doomed.tell(survivor.hear())
        assert survivor.hear() == "survived"
        assert survivor.exit_status() == 0


def interrupt_each_wait(pipe):
    def interrupted(wait, *args):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            wait(*args)
        assert time.monotonic() - start < SLACK

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with gw.listen() as listener:
        interrupted(listener.accept)
    interrupted(gw.connect, listener.address)
    interrupted(gw.serve, nn.Tanh(), 0)
    with linked() as (near, _):
        interrupted(near.recv)
        with pytest.raises(gw.LinkError, match="closed by a KeyboardInterrupt"):
            near.recv()
    with linked() as (near, _):
        interrupted(near.send(torch.ones(1, requires_grad=True)).backward)
    with linked() as (near, _):
        interrupted(near.send, torch.ones(10_000_000))
    resume = threading.Event()
    with serving(lambda: resume.wait(60)) as address:
        remote = gw.Remote(address)
        interrupted(remote)
        resume.set()
        assert remote() is True
    pipe.send("done")


def test_a_link_outlasts_a_listener_that_closes_before_the_greeting_thread_has_ended():
    class SlowQueue(queue.Queue):
        def put(self, connection):
            super().put(connection)
            time.sleep(0.2)

    with gw.listen() as listener:
        listener._backlog.ready = SlowQueue()
        near = gw.connect(listener.address, shared_memory=False)
        far = listener.accept()
    with near, far:
        near.send("still open")
        assert far.recv() == "still open"


def test_ctrl_c_ends_each_wait():
    with Peer(interrupt_each_wait) as peer:
        assert peer.hear() == "done"


def test_ctrl_c_at_the_start_of_a_wait_leaves_the_remote_usable():
    def interrupt(frame, event, _):
        if event == "c_return" and frame.f_code.co_name == "take":
            sys.setprofile(None)
            raise KeyboardInterrupt

    with serving(nn.Identity()) as address:
        remote = gw.Remote(address, timeout=SLACK)
        remote(1)
        sys.setprofile(interrupt)
        with pytest.raises(KeyboardInterrupt):
            remote(2)
        assert remote(3) == 3


def wait_over_gloo(pipe, rank, folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    link = open_link(rank, "gloo", folder, 60)
    if rank == 0:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            link.recv()
    else:
        with pytest.raises(gw.LinkError, match="rank 0"):
            link.recv()
    # The user's own group has not suffered.
    torch.distributed.barrier()


def test_ctrl_c_ends_a_wait_over_gloo(tmp_path):
    with Peer(wait_over_gloo, 0, tmp_path) as first, Peer(wait_over_gloo, 1, tmp_path) as second:
        assert (first.exit_status(), second.exit_status()) == (0, 0)


def slow_server(pipe):
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def forward():
        pipe.send("computing")
        time.sleep(0.3)
        return "finished"

    with contextlib.suppress(KeyboardInterrupt):
        gw.serve(forward, 0, ready=pipe.send)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_lets_the_request_in_progress_finish(number):
    with Peer(slow_server) as server:
        remote = gw.Remote(server.hear(), timeout=4 * TIMEOUT)
        threading.Thread(target=lambda: server.hear() and server.signal(number)).start()
        assert remote() == "finished"
        assert server.exit_status() == 0
        with pytest.raises(gw.LinkError):
            remote()
