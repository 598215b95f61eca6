"""A GPU's rounding is not mistaken for a wrong graph, and a wrong graph is still refused."""

import ctypes
import warnings

import pytest
import torch
from torch import nn

import gradwire as gw
from support import host_device
from support.compare import assert_bit_equal, gradients_of
from support.processes import in_fresh_process
from support.routes import send

aten = torch.ops.aten


def as_tf32(tensor):
    """Ten bits of fraction. The tests' values are in float16's range."""
    return tensor.half().float()


def load_tf32_record(layer):
    device = host_device.install()
    warnings.simplefilter("ignore", UserWarning)  # That a kernel is replaced.
    host_device.implement(
        "convolution", lambda x, w, *rest: aten.convolution(as_tf32(x), as_tf32(w), *rest)
    )
    host_device.implement("addmm", lambda b, x, w: torch.addmm(b, as_tf32(x), as_tf32(w)))
    torch.manual_seed(0)
    blocks = [(layer(), nn.BatchNorm1d(16), nn.ReLU()) for _ in range(6)]
    model = nn.Sequential(*(each for block in blocks for each in block)).to(device)
    x = torch.randn((8, 16) if layer is linear else (4, 16, 20)).to(device)
    y, message = send("recorded", lambda: model(x))
    with pytest.warns(RuntimeWarning, match="differ by rounding"):
        difference = (gw.loads(message, map_location="cpu") - y.cpu()).abs().max()
    assert difference > torch.finfo().eps ** 0.5 * y.cpu().max()


def linear():
    return nn.Linear(16, 16)


def convolution():
    return nn.Conv1d(16, 16, 3)


@pytest.mark.parametrize("layer", [linear, convolution])
def test_a_record_made_with_tf32_loads(layer):
    in_fresh_process(load_tf32_record, layer)


def load_tf32_losses_on_the_cpu():
    def coarse(x, w, *rest):
        return aten._convolution(as_tf32(x), as_tf32(w), *rest, False, False, True, False)

    warnings.simplefilter("ignore")
    for seed in range(20):
        torch.manual_seed(seed)
        model = nn.Sequential(*(m for _ in range(4) for m in (convolution(), nn.BatchNorm1d(16))))
        x = torch.randn(4, 16, 12)
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("convolution", coarse, "CPU")
            with gw.record() as record:
                loss = model(x)[0, 0, 0] + 4
        received = gw.loads(gw.dumps(loss, record=record, model=model), model=model)
        received.backward()
        found = gradients_of(model)
        model.zero_grad()
        (model(x)[0, 0, 0] + 4).backward()
        assert_bit_equal(found, gradients_of(model))


def test_one_number_made_with_tf32_loads_with_the_reader_s_own_gradients():
    in_fresh_process(load_tf32_losses_on_the_cpu)


@pytest.mark.parametrize(("layer", "factor"), [(linear, 1.002), (convolution, 1.006)])
def test_an_unseen_write_is_more_than_rounding(layer, factor):
    model, x = layer(), torch.randn(16, 16)

    def forward():
        h = model(x)
        values = (ctypes.c_float * h.numel()).from_address(h.data_ptr())
        values[:] = [value * factor for value in values]
        return h * 2

    with pytest.raises(gw.GraphError, match="other values than were sent"):
        gw.loads(send("recorded", forward)[1])


class Gather(torch.autograd.Function):
    drift = factor = 1.0

    @staticmethod
    def forward(ctx, x, index):
        ctx.save_for_backward(index)
        ctx.shape = x.shape
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx, gradient):
        Gather.factor *= Gather.drift
        return gradient.new_zeros(ctx.shape).index_add(
            0, *ctx.saved_tensors, gradient
        ) * Gather.factor, None


def trace_atomic_sums(device):
    x, index = torch.randn(1000, 64).to(device).requires_grad_(), torch.randint(1000, (10000,))
    y, Gather.factor = Gather.apply(x, index.to(device)), 1.0
    received = gw.loads(gw.dumps(y, names={"x": x}))
    received.sum().backward()
    expected = index.bincount(minlength=1000)[:, None].expand(-1, 64).float()
    assert torch.equal(gw.leaves(received)["x"].grad.cpu(), expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gather, "drift", 1.002)
        with pytest.raises(gw.GraphError, match="other gradients than the backward itself"):
            gw.dumps(y)


def trace_shuffled_sums():
    device, generator = host_device.install(), torch.Generator()

    def index_add(target, axis, index, source):
        order = torch.randperm(len(index), generator=generator)
        return target.index_add(axis, index[order], source[order])

    host_device.implement("index_add", index_add)
    trace_atomic_sums(device)


def test_a_backward_that_sums_in_any_order_travels():
    in_fresh_process(trace_shuffled_sums)


@pytest.mark.gpu
def test_a_backward_that_sums_with_atomics_travels_on_a_gpu():
    trace_atomic_sums(torch.device("cuda", 0))
