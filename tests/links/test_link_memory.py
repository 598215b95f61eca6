"""Memory, threads and descriptors stay flat. The collector is off, so a cycle counts as a leak."""

import gc
import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire as gw
from support.links import Peer, eventually, sgd, train_step

# An activation is 16 KiB, so one leaked in each hundred steps passes this.
MOST_GROWTH = 1.5 * (1 << 20)


def usage():
    # The interpreter's own bounded caches and free lists would count as objects.
    sys._clear_type_cache()
    garbage = gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "bytes": pages * os.sysconf("SC_PAGE_SIZE"),
        "objects": sys.getallocatedblocks(),
        "garbage": garbage,
        "threads": threading.active_count(),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


def assert_flat(name, before, after, most_bytes=MOST_GROWTH):
    growth = {key: after[key] - before[key] for key in before}
    print(name, growth)
    assert growth["bytes"] < most_bytes
    assert growth["objects"] < 500
    assert after["garbage"] < 100
    assert growth["threads"] <= 0
    assert growth["descriptors"] <= 0


def report_usage(pipe):
    gc.freeze()
    gc.disable()

    def answer():
        while pipe.recv():
            pipe.send(usage())

    threading.Thread(target=answer, daemon=True).start()


def run_server(pipe, style):
    back = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
    options = {"trainable": True}
    if style != "trainable":
        options = {"optimizer": sgd(back), "step": style}
    report_usage(pipe)
    # Lost clients are waited for until the timeout, and no more of them than may be connected.
    options |= {"timeout": 1 if style == "manual" else 60, "limits": gw.Limits(connections=4)}
    gw.serve(back, 0, ready=pipe.send, patience=0, **options)


def run_listener(pipe):
    report_usage(pipe)
    listener = gw.listen()
    pipe.send(listener.address)
    for h in listener.accept():
        h.square().mean().backward()


def usage_of(peer):
    peer.tell(True)
    return peer.hear()


@pytest.fixture
def _no_collector():
    gc.freeze()
    gc.disable()
    yield
    gc.unfreeze()
    gc.enable()


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("steps", [1000, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("style", ["link", "auto", "trainable"])
def test_steps(style, steps):
    x = torch.randn(64, 64, requires_grad=True)
    with Peer(run_listener) if style == "link" else Peer(run_server, style) as peer:
        end = (gw.connect if style == "link" else gw.Remote)(peer.hear())
        optimizer = None if style == "link" else sgd(end)

        def run(count):
            for _ in range(count):
                if style == "link":
                    end.send(x * 2).backward()
                else:
                    train_step(optimizer, end(x * 2).square().mean())
            return usage(), usage_of(peer)

        before, after = run(200), run(steps)
        end.close()
    assert_flat("near", before[0], after[0])
    assert_flat("far", before[1], after[1])


@pytest.mark.parametrize("clients", [200, pytest.param(1000, marks=pytest.mark.slow)])
def test_abandoned_clients(clients):
    x = torch.randn(256, 64, requires_grad=True)
    with Peer(run_server, "manual") as server:
        address = server.hear()
        idle = usage_of(server)

        def abandon(count):
            for _ in range(count):
                remote = gw.Remote(address)
                remote(x).sum().backward()
                pending = remote(x)
                # Gone without a word, with a graph and unapplied gradients on the server.
                session = remote._server._session
                session.ending = "abandoned"
                session._frames.connection.abort("abandoned")
                del pending
            time.sleep(1.2)
            eventually(lambda: usage_of(server)["threads"] == idle["threads"])
            return usage_of(server)

        # Each thread's allocator keeps some freed memory. A client leaves 200 KiB behind.
        assert_flat("server", abandon(100), abandon(clients), most_bytes=8 << 20)
