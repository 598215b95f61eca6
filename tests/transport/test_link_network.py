"""Two hosts, as network namespaces of the test's own making, with the cable between them cut."""

import ctypes
import os
import subprocess
import time

import pytest
import torch
from torch import nn

import gradwire as gw
from support.links import Peer, sgd, train_step

pytestmark = pytest.mark.namespaces

ADDRESS = "10.77.0.1:7000"
TOKEN = "two namespaces"
TIMEOUT = 1.0


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def hosts():
    names = [f"gradwire-{os.getpid()}-{side}" for side in ("server", "client")]
    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, start=1):
            ip(f"-n {name} address add 10.77.0.{number}/24 dev cable")
            ip(f"-n {name} link set cable up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def enter(name):
    with open(f"/run/netns/{name}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def run_server(pipe, name):
    enter(name)
    with pytest.raises(gw.LinkError, match="token="):
        gw.serve(nn.Identity(), ADDRESS)
    back = nn.Linear(4, 4)
    options = {"token": TOKEN, "timeout": TIMEOUT, "limits": gw.Limits(connections=1)}
    gw.serve(back, ADDRESS, optimizer=sgd(back), ready=pipe.send, **options)


def run_client(pipe, name):
    enter(name)
    with pytest.raises(gw.LinkError, match="token="):
        gw.Remote(ADDRESS)(1)
    remote, x = gw.Remote(ADDRESS, token=TOKEN, timeout=TIMEOUT), torch.randn(2, 4)
    optimizer, y = sgd(remote), remote(x)
    pipe.send("cut the cable")
    pipe.recv()
    start = time.monotonic()
    with pytest.raises(gw.LinkTimeout, match="did not answer"):
        y.sum().backward()
    pipe.send(time.monotonic() - start)
    pipe.recv()
    # The server has dropped the lost connection, or this one would find no room.
    again = remote(x)
    assert torch.equal(again, y)
    train_step(optimizer, again.sum())
    assert not torch.equal(remote(x), y)


def test_a_cut_cable_is_a_timeout_and_the_client_reconnects(hosts):
    with Peer(run_server, hosts[0]) as server:
        server.hear()
        with Peer(run_client, hosts[1]) as client:
            client.hear()
            ip(f"-n {hosts[0]} link set cable down")
            client.tell()
            waited = client.hear()
            print(f"the client gave up after {waited:.2f} s")
            assert TIMEOUT <= waited < TIMEOUT + 5
            time.sleep(TIMEOUT)
            ip(f"-n {hosts[0]} link set cable up")
            ip(f"-n {hosts[1]} neighbour flush all")
            client.tell()
            assert client.exit_status() == 0
