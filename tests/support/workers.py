"""Workers in processes of their own, and small models to offload to them."""

import contextlib
import copy
import os
import sys

import psutil
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import PATIENCE, Peer

TOKEN = "for the tests"
HUB_TOKEN = "known-only-to-the-worker"


def _work(pipe, address, set_up, options):
    device = set_up() if set_up else None
    gw.worker(
        address,
        **{"device": device, "token": TOKEN, "timeout": PATIENCE} | options,
        ready=pipe.send,
    )


class WorkerProcess(Peer):
    """`set_up` runs there first, and may return the device."""

    def __init__(self, address=0, set_up=None, **options):
        super().__init__(_work, address, set_up, options)
        self.address = self.hear()

    def offload(self, modules, **options):
        return offload_to(self.address, modules, **options)

    def resident_bytes(self):
        return resident_bytes(self.process.pid)


def log_in_to_hub(endpoint, home):
    """A `set_up` for a worker whose hub is a stand-in."""
    assert "huggingface_hub" not in sys.modules, "it has read its settings already"
    os.environ.pop("HF_HUB_OFFLINE", None)
    os.environ.update(HF_ENDPOINT=endpoint, HF_HOME=str(home), HF_HUB_CACHE=str(home))
    os.environ.update(HF_TOKEN=HUB_TOKEN, no_proxy="127.0.0.1")


def pretend_memory(size):
    """A `set_up` for a worker whose device has so many bytes."""
    from gradwire._offload.worker import device_memory

    device_memory.total_bytes = lambda device: size


def offload_to(address, modules, **options):
    return gw.offload(modules, address, **{"token": TOKEN, "timeout": PATIENCE} | options)


def resident_bytes(process=None):
    return psutil.Process(process or os.getpid()).memory_info().rss


def is_far(tensor):
    return hasattr(tensor, "_handle")


def small_network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(4, 8),
        nn.Tanh(),
        nn.Linear(8, 8),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        nn.Linear(8, 8),
        nn.LayerNorm(8),
        nn.Linear(8, 2),
    )


def middle(network):
    return network[2:7]


def train(model, optimizer, steps, first=0):
    """Each step has a batch of its own. Returns the losses."""
    losses = []
    for step in range(first, first + steps):
        batch = torch.randn(6, 4, generator=torch.Generator().manual_seed(step))
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@contextlib.contextmanager
def discarding(far):
    """Recalling takes a pass of the collector, which is slow with many libraries loaded."""
    try:
        yield far
    finally:
        far.close(discard=True)


def assert_same_as_at_home(worker, model, layers_of, program, **options):
    """`program(model)` gives the same with `layers_of(model)` on the worker. Returns the
    Offload."""
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    expected = program(twin)
    with discarding(worker.offload(layers_of(model), **options)) as far:
        torch.manual_seed(1)
        assert_bit_equal(program(model), expected)
        assert_bit_equal(model.state_dict(), twin.state_dict())
    return far
