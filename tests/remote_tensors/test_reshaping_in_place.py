"""In-place changes to the geometry of a view, or of its base, give torch's gradients."""

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.workers import discarding

X, W = torch.randn(2, 3, 3), torch.randn(3, 3)


def write_through_the_view(y):
    y[1].t_().mul_(W)
    return y * y


def write_to_the_base(y):
    view = y[1].t_()
    y.mul_(2)
    return view * W


def reshape_the_base(y):
    view = y[1]
    y.transpose_(1, 2)
    return view * W + y


def reshape_the_base_and_write(y):
    view = y[1]
    y.swapaxes_(1, 2)
    view.mul_(W)
    return y * y * W


def write_to_a_buffer(y):
    buffer = y.detach().clone()
    buffer[1].t_().mul_(y[0] * W)
    return buffer * buffer


def write_through_a_view_of_the_view(y):
    view = y[1]
    assert view.t_() is view
    view[0].mul_(3)
    return y * W


def reshape_without_grad(y):
    view = y[1]
    with torch.no_grad():
        view.t_()
    return view * W


def reshape_in_inference_mode(y):
    view = y[1]
    with torch.inference_mode():
        view.t_()
    return view * W


def add_and_drop_a_dimension(y):
    y[1].unsqueeze_(0).mul_(W[None]).squeeze_(0).add_(1)
    return y * y


CASES = [
    write_through_the_view,
    write_to_the_base,
    reshape_the_base,
    reshape_the_base_and_write,
    write_to_a_buffer,
    write_through_a_view_of_the_view,
    reshape_without_grad,
    reshape_in_inference_mode,
    add_and_drop_a_dimension,
]


@pytest.fixture
def upload(worker):
    layer = nn.Linear(2, 2)
    with discarding(worker.offload(layer)):
        yield layer.weight._handle.proxy.upload


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_torch_s(upload, case):
    def run(place):
        x = place(X).requires_grad_()
        result = case(x * 1)
        result.sum().backward()
        return result.detach().cpu(), x.grad.cpu()

    assert_bit_equal(run(upload), run(torch.clone))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_view_still_shares_its_memory_without_gradients(upload, mode):
    with mode():
        expected, found = X.clone(), upload(X)
        for each in expected, found:
            each[1].t_()[0].add_(1)
        assert_bit_equal(found.cpu(), expected)


def test_a_retained_gradient_is_refused(upload):
    view = (upload(X).requires_grad_() * 1)[1]
    view.retain_grad()
    with pytest.raises(gw.GraphError, match=r"t_ cannot follow retain_grad.*use t$"):
        view.t_()


def test_a_gradient_stays_with_its_tensor(upload):
    x = upload(W).requires_grad_()
    x.grad = upload(X)[1]
    x.grad.t_()
    assert_bit_equal(x.grad.cpu().contiguous(), X[1].t().contiguous())
