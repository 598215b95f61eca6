"""Nothing recurses over a graph: not writing, reading or describing it, and not freeing it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.processes import in_fresh_process

# The sanitizers' frames are larger.
pytestmark = pytest.mark.unsanitized


class Chains(nn.Module):
    """Two chains side by side, of 10,000 ops each."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((3,), 1e-3))

    def forward(self):
        left = right = self.weight
        for _ in range(10_000):
            left, right = left.sin(), right + 1
        return (left * right).sum()


def only_recorded(model):
    with gw.record():
        model()


def lifted(model):
    loaded = gw.loads(gw.dumps(model(), model=model))
    found = torch.autograd.grad(loaded, gw.leaves(loaded)["weight"])
    assert_bit_equal(found, torch.autograd.grad(model(), model.weight))


def recorded_and_bound(model):
    with gw.record(model) as record:
        y = model()
    loaded = gw.loads(gw.dumps(y, record=record, model=model, weights="ref"), model=model)
    assert_bit_equal(*(torch.autograd.grad(root, model.weight) for root in (loaded, y)))


def described(model):
    assert len(gw.describe(model()).to_dict()["ops"]) == 20_002


def on_a_small_stack(use):
    """On 1 MiB, a recursion over these chains ends as one over 80,000 ops does on the usual 8."""
    threading.stack_size(1 << 20)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(use, Chains()).result()
    return "alive"


@pytest.mark.parametrize("use", [only_recorded, lifted, recorded_and_bound, described])
def test_a_deep_graph_needs_no_deep_stack(use):
    assert in_fresh_process(on_a_small_stack, use) == "alive"
