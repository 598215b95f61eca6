"""Hand-written backward passes travel as ATen ops, or are refused by name."""

import ctypes
import itertools

import pytest
import torch

import gradwire as gw
from support.compare import assert_bit_equal, backpropagate, cotangents
from support.routes import (
    assert_crosses,
    assert_crosses_or_is_refused,
    both_routes,
    case_of,
    each_program,
    leaf,
    refusal,
    send,
)


def with_backward(backward):
    """A program around a Function named Handwritten, whose backward is `backward(gradient, x)`."""

    class Handwritten(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return case_of(lambda x: Handwritten.apply(x * 3))


def assign_to_a_copy(gradient, x):
    gradient = gradient.clone()
    gradient[x.abs() > 1] = 0
    gradient[0] *= 2
    return gradient


TRACEABLE = {
    "straight_through": lambda gradient, x: gradient,
    "reversal": lambda gradient, x: -0.5 * gradient,
    "clipped_by_the_input": lambda gradient, x: gradient * (x.abs() < 1),
    "assignment": assign_to_a_copy,
    "nonlinear": lambda gradient, x: gradient.clamp(-0.5, 0.5) / gradient.norm(),
    "number_from_a_saved_tensor": lambda gradient, x: gradient * x.max().item(),
    "numpy_on_a_saved_tensor": lambda gradient, x: gradient * torch.tensor(x.detach().numpy()),
    "reshape": lambda gradient, x: gradient.reshape(-1).cumsum(0).view(4, 4),
    "contiguous": lambda gradient, x: gradient.contiguous().view(2, 8).flip(1).view(4, 4),
    "out_argument": lambda gradient, x: torch.mm(gradient, x.detach(), out=torch.empty(4, 4)),
    "no_gradient": lambda gradient, x: None,
    "constant": lambda gradient, x: torch.ones(4, 4),
    "other_dtype": lambda gradient, x: gradient.double() / 3,
    "needs_a_sum": lambda gradient, x: gradient * torch.arange(3.0).view(3, 1, 1),
}


def backward_from_odd_strides(y):
    (gradient,) = cotangents([y])
    y.backward(gradient.t(), retain_graph=True)
    y.backward(gradient[0].expand(4, 4), retain_graph=True)
    y.backward(gradient.repeat(2, 2)[::2, 1::2], retain_graph=True)
    y.sum().backward()


@both_routes
@pytest.mark.parametrize("then", [backpropagate, backward_from_odd_strides])
@each_program(TRACEABLE)
def test_a_backward_of_aten_ops_crosses(route, program, then):
    assert_crosses(route, with_backward(program), then)


class TwoInTwoOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, scale, constant, b):
        ctx.scale, ctx.unsaved = scale, b.detach() + 1
        order = a.argsort()
        ctx.mark_non_differentiable(order)
        return a * scale, order, b + constant

    @staticmethod
    def backward(ctx, first, _, second):
        for_a = first * ctx.scale + second if ctx.needs_input_grad[0] else None
        return for_a, None, None, second * ctx.unsaved + first + 1


class AcceptsNone(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * 7 if second is None else second + (0 if first is None else first)


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.clamp_(min=0)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.25


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return -gradient


class NumpyForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.from_numpy(x.detach().numpy() ** 3)
        ctx.save_for_backward(x, result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        x, result = ctx.saved_tensors
        return 3 * gradient * result / x


@torch.library.custom_op("gradwire_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_autograd(
    lambda ctx, gradient: gradient * ctx.saved_tensors[0].square() * 3,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def in_place_function_on_a_view(x):
    h = x * 2
    InPlace.apply(h[1:3])
    return h


@both_routes
@each_program(
    {
        "all_outputs": lambda x, w: TwoInTwoOut.apply(x, 3, torch.ones(4), w),
        "first_output": lambda x, w: TwoInTwoOut.apply(x, 3, torch.ones(4), w)[0],
        "last_output": lambda x, w: TwoInTwoOut.apply(x, 3, torch.ones(4), w)[2].sin(),
        "input_without_grad": lambda x, w: TwoInTwoOut.apply(x.detach(), 3, torch.ones(4), w),
        "one_input_twice": lambda x: TwoInTwoOut.apply(x, 3, torch.ones(4), x),
        "in_place": lambda x: InPlace.apply(x * 2).sin(),
        "in_place_on_a_view": in_place_function_on_a_view,
        "returns_a_view": lambda x: Identity.apply(x.exp()) * 2,
        "chained": lambda x: Identity.apply(InPlace.apply(Identity.apply(x) * 2)),
        "numpy_in_the_forward": lambda x: NumpyForward.apply(x * 2).sin(),
        "custom_op": lambda x: cube(x * 2).sin(),
        "custom_op_without_grad": lambda x: cube(x.detach()) * x,
    }
)
def test_a_function_crosses(route, program):
    assert_crosses(route, case_of(program))


def backward_from_the_first_alone(outputs):
    backpropagate(outputs[0])


@both_routes
@pytest.mark.parametrize("then", [backpropagate, backward_from_the_first_alone])
def test_a_backward_that_tells_none_from_zeros_is_never_silently_different(route, then):
    assert_crosses_or_is_refused(route, case_of(lambda x: AcceptsNone.apply(x)), then)


def through_a_pointer(gradient, x):
    source, result = gradient.contiguous(), torch.zeros(4, 4)
    ctypes.memmove(result.data_ptr(), source.data_ptr(), source.nbytes)
    return result


def nested_backward(gradient, x):
    with torch.enable_grad():
        inner = x.detach().requires_grad_()
        inner.sin().backward(gradient)
    return inner.grad


CALLS = itertools.count(1)

UNTRACEABLE = {
    "numpy": lambda gradient, x: torch.from_numpy(gradient.numpy() * 2),
    "tolist": lambda gradient, x: torch.tensor(gradient.tolist()),
    "pointer": through_a_pointer,
    "item": lambda gradient, x: gradient / gradient.abs().max().item(),
    "rare_branch": lambda gradient, x: gradient * 0 if gradient.norm() > 1e6 else gradient,
    "rare_branch_in_numpy": lambda gradient, x: gradient * int(gradient.numpy().max() < 1e6),
    "rare_branch_on_a_list": lambda gradient, x: gradient * int(gradient.tolist()[0][0] < 1e6),
    "list_of_tensors": lambda gradient, x: gradient / torch.tensor([gradient.norm()]).clamp(1e30),
    "new_tensor": lambda gradient, x: gradient / x.new_tensor([[gradient.norm()]]).clamp(1e30),
    "legacy_constructor": lambda gradient, x: gradient / torch.Tensor([gradient.max()]).clamp(1e30),
    "rare_branch_on_text": lambda gradient, x: gradient * ("e+" in str(gradient.max())),
    "shape_from_data": lambda gradient, x: gradient * len(gradient[gradient > 1e6]),
    "resized_out": lambda gradient, x: torch.neg(gradient, out=torch.empty(0)),
    "random": lambda gradient, x: gradient + torch.randn(4, 4),
    "python_state": lambda gradient, x: gradient * next(CALLS),
}


@both_routes
@each_program(UNTRACEABLE)
def test_a_backward_that_cannot_be_traced_is_refused_by_name(route, program):
    text = refusal(route, with_backward(program))
    assert "Handwritten" in text
    assert "graph=False" in text
    assert "record()" not in text, "a record would not help"


@both_routes
@each_program(
    {
        "nested_backward": nested_backward,
        "dlpack": lambda gradient, x: torch.from_dlpack(gradient.contiguous()) * 2,
        "depends_on_strides": lambda gradient, x: gradient * sum(gradient.stride()),
        "raw_layout": lambda gradient, x: gradient.as_strided((4, 4), (0, 0)),
    }
)
def test_a_doubtful_backward_is_never_silently_different(route, program):
    assert_crosses_or_is_refused(route, with_backward(program), backward_from_odd_strides)


@both_routes
def test_a_backward_that_writes_elsewhere_is_refused_and_has_written_nothing(route):
    total = torch.zeros(4, 4)

    def collect(gradient, x):
        total.add_(gradient)
        return gradient

    assert "Handwritten" in refusal(route, with_backward(collect))
    assert not total.any()


@both_routes
def test_a_backward_that_raises_is_refused_with_its_error(route):
    def fail(gradient, x):
        raise NotImplementedError("there is no derivative")

    text = refusal(route, with_backward(fail))
    assert "Handwritten" in text
    assert "there is no derivative" in text


def test_what_is_refused_can_be_cut():
    forward, leaves = with_backward(UNTRACEABLE["numpy"])()
    y, message = send("cut", forward)
    loaded = gw.loads(message)
    loaded.sum().backward()
    gw.backward(y, gw.dumps_grads(loaded))
    assert_bit_equal(leaves["x"].grad, torch.full((4, 4), 6.0))


@both_routes
def test_no_code_travels(route):
    x = leaf(3)
    _, message = send(route, lambda: InPlace.apply(x * 2))
    assert InPlace.backward.__code__.co_code not in message
    assert __name__.encode() not in message


def backpropagate_under_autocast(y):
    with torch.autocast("cpu"):
        backpropagate(y)


@both_routes
def test_a_backward_under_autocast_crosses_unless_autocast_would_change_it(route):
    assert_crosses(route, with_backward(torch.mul), backpropagate_under_autocast)
    exact = torch.autocast("cpu", enabled=False)(lambda gradient, x: gradient @ x)
    loaded = gw.loads(send(route, with_backward(exact)()[0])[1])
    with pytest.raises(gw.GraphError, match=r"Handwritten.*outside the autocast block"):
        backpropagate_under_autocast(loaded)
