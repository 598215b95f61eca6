"""In-place changes to the geometry of a view, or of its base, give torch's gradients or raise."""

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


def retained_view(x):
    view = (x.requires_grad_() * 1)[1]
    view.retain_grad()
    return view, x


def buffer_with_a_view(x):
    """A later write through the view may need a gradient."""
    return x, x[1]


def weight_with_a_view(x):
    return x.requires_grad_(), x[1]


def result_with_a_view(x):
    result = x.requires_grad_() * 1
    return result, result[1]


def view_that_is_a_gradient(x):
    owner = x[0].clone().requires_grad_()
    owner.grad = x[1]
    return owner.grad, owner


def view_with_a_gradient(x):
    view = x[1]
    view.grad = view.clone()
    return view, x


def assert_refused(tensor, reshape):
    before = tensor.shape, tensor.stride(), tensor._version
    with pytest.raises(gw.GraphError, match="is a view or has live views"):
        reshape(tensor)
    assert (tensor.shape, tensor.stride(), tensor._version) == before


@pytest.mark.parametrize(
    "case",
    [
        retained_view,
        buffer_with_a_view,
        weight_with_a_view,
        result_with_a_view,
        view_that_is_a_gradient,
        view_with_a_gradient,
    ],
)
def test_a_tensor_that_cannot_be_replaced_is_refused_and_unchanged(upload, case):
    tensor, _holder = case(upload(X))
    with torch.no_grad():
        assert_refused(tensor, lambda x: x.transpose_(-1, -2))


VIEWS = {
    "row": lambda x: x[1],
    "ellipsis": lambda x: x[...],
    "same shape": lambda x: x.view_as(x),
    "alias": torch.ops.aten.alias,
    "split": lambda x: x.split(1)[0],
    "view of a view": lambda x: x.mT[0].diagonal(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", VIEWS)
def test_a_base_is_refused_only_while_its_view_is_alive(upload, name, mode):
    # The second time, the ops have plans and take the path in C.
    for _ in range(2):
        base = upload(X).clone()
        with mode():
            view = VIEWS[name](base)
            assert_refused(base, lambda x: x.unsqueeze_(0))
            del view
            assert_bit_equal(base.unsqueeze_(0).cpu(), X[None])


OTHER_SPELLINGS = {
    "unbound": lambda x: torch.Tensor.unsqueeze_(x, 0),
    "aten": lambda x: torch.ops.aten.transpose_(x, -1, -2),
    "function": lambda x: torch.as_strided_(x, (3,), (2,)),
    "resize_": lambda x: x.resize_(x.numel()),
    "resize_as_": lambda x: x.resize_as_(x.flatten().clone()),
    "set_": lambda x: x.set_(x.flatten().clone()),
}


@pytest.mark.parametrize("name", OTHER_SPELLINGS)
def test_every_other_way_to_reshape_a_view_or_its_base_is_refused(upload, name):
    base = upload(X)
    view = base[1]
    assert_refused(view, OTHER_SPELLINGS[name])
    assert_refused(base, OTHER_SPELLINGS[name])


def test_an_alias_that_is_not_a_view_keeps_its_shape(upload):
    weight = upload(X[0]).requires_grad_()
    assert_bit_equal(weight.data.t_().cpu().contiguous(), X[0].t().contiguous())
    assert_bit_equal(weight.detach().cpu(), X[0])


def test_a_gradient_stays_with_its_tensor(upload):
    x = upload(W).requires_grad_()
    (x * X[1]).sum().backward()
    x.grad.t_()
    assert_bit_equal(x.grad.cpu().contiguous(), X[1].t().contiguous())


def test_a_weight_without_views_keeps_its_place_in_the_graph(upload):
    def run(place):
        x = place(W).requires_grad_()
        earlier = x * X[0]
        with torch.no_grad():
            x.t_()
        (earlier + x * X[1]).sum().backward()
        return x.detach().cpu().contiguous(), x.grad.cpu().contiguous()

    assert_bit_equal(run(upload), run(torch.clone))
