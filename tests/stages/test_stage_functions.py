"""A custom autograd.Function keeps its backward in a stage, or is refused by name."""

import random

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from support.stages import Chain, Lambda, assert_same_step


class StraightThrough(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * (x.abs() < 1) / x.shape[0]


straight_through = StraightThrough.apply  # Bound before any stage is made, as users do.


class Reverse(Function):
    @staticmethod
    def forward(x, weight):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.weight = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.weight * gradient, None


class Several(Function):
    @staticmethod
    def forward(ctx, x, label, y):
        product, order = straight_through(x) * y, x.argsort(-1)
        sign = x.sign()
        ctx.mark_non_differentiable(sign)
        ctx.save_for_backward(product, y)
        ctx.rows = x.shape[0]
        return product, label, order, sign, x + y

    @staticmethod
    def backward(ctx, first, label, order, sign, last):
        product, y = ctx.saved_tensors
        for_y = (first * product).sum(0) if ctx.needs_input_grad[2] else None
        return (first * y + last).view(ctx.rows, 4), None, for_y


class DoubleInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5


class Borrows(Reverse):
    """Calls another Function's methods as plain functions, and has a default argument."""

    @staticmethod
    def forward(x, weight=3):
        return Reverse.forward(x, weight) * 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        Reverse.setup_context(ctx, inputs, output)


class Noisy(Function):
    @staticmethod
    def forward(ctx, x):
        with torch.no_grad():
            ctx.mask = torch.rand_like(x) > 0.5
        return x * ctx.mask

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.mask + torch.randn_like(gradient)


class Product(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient.to(x.dtype) @ weight.t(), x.t() @ gradient.to(x.dtype)


def several(module, x):
    product, label, order, sign, _ = Several.apply(module.fc(x), "label", module.fc.bias)
    assert not sign.requires_grad
    return product.gather(-1, order) * sign * len(label)


def in_place(module, x):
    y = module.fc(x)
    DoubleInPlace.apply(y)
    return y.sin()


def under_autocast(module, x):
    with torch.autocast("cpu"):
        return Product.apply(x, module.fc.weight)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: straight_through(m.fc(x)).relu_().view(x.shape[0], 2, 2),
        lambda m, x: nn.functional.linear(x, straight_through(m.fc.weight * 3)),
        lambda m, x: Reverse.apply(m.fc(x), 0.5),
        lambda m, x: Borrows.apply(m.fc(x)),
        lambda m, x: m.fc(Noisy.apply(m.fc(x))),
        lambda m, x: Product.apply(m.fc.weight, m.fc.weight) + x.sum(),
        several,
        in_place,
        under_autocast,
    ],
)
def test_the_backward_is_carried(forward):
    module = Lambda(forward)
    stage = gw.loads(gw.dumps(gw.stage(module, torch.randn(3, 4))))
    for rows in (1, 6):
        assert_same_step(stage, module, torch.randn(rows, 4))


def test_functions_on_both_sides_of_a_cut_and_no_second_derivative():
    model = nn.Sequential(*(Lambda(lambda m, x: straight_through(m.fc(x))) for _ in range(2)))
    chain = Chain(gw.split(model, torch.randn(3, 4), after=["0"]))
    assert_same_step(chain, model, torch.randn(5, 4))
    x = torch.randn(2, 4, requires_grad=True)
    with pytest.raises(gw.GraphError, match=r"first derivative of .*StraightThrough"):
        torch.autograd.grad(chain(x).sum(), x, create_graph=True)


class ThroughNumpy(Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.numpy() * 2)


class ClipsWhenLarge(ThroughNumpy):
    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2 if gradient.norm() > 1e6 else gradient


class DrawsInPython(ThroughNumpy):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * (2 if random.random() < 1e-9 else 1)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: ThroughNumpy.apply(x), r"ThroughNumpy: at .*gradient\.numpy.*Remote"),
        (lambda m, x: ClipsWhenLarge.apply(x), r"ClipsWhenLarge: at .*gradient\.norm.*Remote"),
        (lambda m, x: DrawsInPython.apply(x), "random generator"),
        (lambda m, x: checkpoint(m.fc, x, use_reentrant=True), "use_reentrant=False"),
    ],
)
def test_a_backward_that_cannot_be_traced_is_refused(forward, message):
    with pytest.raises(gw.GraphError, match=message):
        gw.stage(Lambda(forward), torch.randn(3, 4))
    x = torch.randn(3, requires_grad=True)
    assert type(straight_through(x).grad_fn).__name__ == "StraightThroughBackward"


@torch.library.custom_op("stage_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)
halve.register_autograd(lambda ctx, gradient: gradient * 7)


def test_a_custom_op_needs_the_loaders_consent():
    module = Lambda(lambda m, x: halve(m.fc(x)))
    with pytest.warns(UserWarning, match=r"allow=\['stage_tests::halve'\]"):
        message = gw.dumps(gw.stage(module, torch.randn(3, 4)))
    with pytest.raises(gw.GraphError, match="not allowed: 'stage_tests::halve'"):
        gw.loads(message)
    assert_same_step(gw.loads(message, allow=[halve]), module, torch.randn(5, 4))
