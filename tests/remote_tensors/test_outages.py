"""A worker that is busy or out of reach, and a client that exits."""

import time

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import Calling, in_thread, sgd
from support.processes import run_python
from support.relays import FrameRelay
from support.workers import TOKEN, WorkerProcess, discarding, offload_to, small_network, train

TIMEOUT = 0.5


def slow_down_lgamma():
    """In the worker, that op then takes several of a client's timeouts."""

    def lgamma(tensor):
        time.sleep(4 * TIMEOUT)
        return tensor + 1

    slow_down_lgamma.library = torch.library.Library("aten", "IMPL")
    slow_down_lgamma.library.impl("lgamma", lgamma, "CPU")


def test_a_worker_that_is_busy_with_a_long_op_is_not_taken_for_dead():
    """One client waits for its own op, and the other for its turn."""
    slow, quick = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)
    expected = (slow.bias + 1).tolist(), quick(torch.ones(2))
    with (
        WorkerProcess(set_up=slow_down_lgamma) as worker,
        worker.offload(slow, timeout=TIMEOUT),
        worker.offload(quick, timeout=TIMEOUT),
    ):
        long_op = in_thread(lambda: slow.bias.lgamma().tolist())
        while not long_op.done():
            assert_bit_equal(quick(torch.ones(2)), expected[1])
            time.sleep(0.05)
        assert long_op.result() == expected[0]


def disconnect(relay, layer):
    """Cuts the connection, and refuses new ones. Returns a function that ends the outage."""
    target, relay.target = relay.target, "127.0.0.1:0"
    relay.cut(0, "before")
    with pytest.raises(gw.LinkError):
        next(layer.parameters()).tolist()
    return lambda: setattr(relay, "target", target)


def test_a_module_s_tensors_survive_an_outage_however_they_were_assigned():
    """No weight is written in place, so the worker may free this session's memory meanwhile."""

    def forward(self, x):
        hidden = self.linear(x).detach()
        self.average = self.average.lerp(hidden, 0.5)
        self.register_buffer("latest", hidden * 2)
        self.attribute = hidden[1:]
        self.scale = nn.Parameter(hidden.cos())
        return hidden

    def program(layer, between):
        layer(torch.ones(2))
        between()
        return layer.state_dict(), layer.attribute

    def build():
        torch.manual_seed(0)
        layer = Calling(forward, linear=nn.Linear(2, 2))
        layer.register_buffer("average", torch.zeros(2))
        return layer

    def outage_and_recall():
        reconnect = disconnect(relay, layer)
        time.sleep(2 * TIMEOUT)
        reconnect()
        far.recall()

    with WorkerProcess(timeout=TIMEOUT) as worker, FrameRelay(worker.address) as relay:
        far = offload_to(relay.address, layer := build(), timeout=TIMEOUT)
        assert_bit_equal(program(layer, outage_and_recall), program(build(), lambda: None))


def test_a_session_that_has_trained_is_not_evicted_for_one_that_has_not():
    model, twin = small_network(), small_network()
    train(twin, sgd(twin), 2)
    limits = gw.Limits(connections=2)
    with WorkerProcess(limits=limits) as worker, FrameRelay(worker.address) as relay:
        far = offload_to(relay.address, model, timeout=TIMEOUT)
        train(model, sgd(model), 2)
        model[0].bias.tolist()
        reconnect = disconnect(relay, model)
        for _ in range(3):
            with (
                FrameRelay(worker.address) as other,
                discarding(offload_to(other.address, reader := nn.Linear(2, 2), timeout=TIMEOUT)),
            ):
                reader(torch.ones(2))
                disconnect(other, reader)
        reconnect()
        far.recall()
    assert_bit_equal(model.state_dict(), twin.state_dict())


EXITING = """
import sys, threading, torch, gradwire as gw

def offloaded():
    layer = torch.nn.Linear(64, 64)
    far = gw.offload(layer, sys.argv[1], token=sys.argv[2])
    layer(torch.ones(64)).sum().backward()
    return layer, far

kept, far = offloaded()
recalled, other = offloaded()
other.recall()
in_a_cycle = [offloaded()]
in_a_cycle.append(in_a_cycle)
del in_a_cycle
thread = threading.Thread(target=offloaded)
thread.start()
thread.join()
unsent = kept.weight * 2
for _ in range(8):
    offloaded()
print("done")
"""


def test_a_script_that_leaves_sessions_open_exits_cleanly(worker):
    done = run_python("-X", "faulthandler", "-c", EXITING, worker.address, TOKEN)
    assert done.stdout == "done\n"
    # A slow machine shows progress bars.
    assert [line for line in done.stderr.splitlines() if line and "B/s]" not in line] == []
