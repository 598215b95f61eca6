"""A loaded graph does what the original does."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from support.compare import assert_bit_equal, backpropagate, cotangents
from support.models import small_network
from support.processes import in_fresh_process
from support.routes import (
    ROUTES,
    assert_crosses,
    assert_crosses_or_is_refused,
    both_routes,
    case_of,
    each_program,
    leaf,
    observe,
    receive,
    send,
)


def smooth(x, w):
    return x, w, ((x @ w).tanh().softmax(1) * x.exp() / w.norm()).log1p()


def backward_twice(obj):
    backpropagate(obj[-1], retain_graph=True)
    backpropagate(obj[-1])


def functional_gradients(obj):
    *inputs, y = obj
    return torch.autograd.grad(y, inputs, cotangents([y]))


def backward_to_one_input(obj):
    backpropagate(obj[-1], inputs=[obj[1]])


def batched_gradients(obj):
    *inputs, y = obj
    return torch.autograd.grad(y, inputs, torch.eye(16).view(16, 4, 4), is_grads_batched=True)


def second_derivatives(obj):
    *inputs, y = obj
    backpropagate(torch.autograd.grad(y.square().sum(), inputs, create_graph=True))


def third_derivatives(obj):
    x, _, y = obj
    for _ in range(3):
        (y,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    return y


def compute_further(obj):
    x, w, y = obj
    backpropagate((y @ w).sin() + x * y)


@both_routes
@each_program(
    [
        backward_twice,
        functional_gradients,
        backward_to_one_input,
        batched_gradients,
        second_derivatives,
        third_derivatives,
        compute_further,
    ]
)
def test_every_way_to_differentiate_works(route, program):
    assert_crosses(route, case_of(smooth), program)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a @ b

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return gradient @ b.t(), a.t() @ gradient


class TanhInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x.tanh_())
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0].square())


class ReturnsWhatItSaves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        power = x.exp()
        ctx.save_for_backward(power)
        return power + x, power

    @staticmethod
    def backward(ctx, first, second):
        return first + (first + second) * ctx.saved_tensors[0]


def square_with(backward):
    """A program around `Square`, with `backward(gradient, x)` in place of its own."""
    method = staticmethod(lambda ctx, gradient: backward(gradient, *ctx.saved_tensors))
    function = type("OddSquare", (Square,), {"backward": method})
    return lambda x, w: (x, w, function.apply(x * w))


@both_routes
@pytest.mark.parametrize("then", [second_derivatives, third_derivatives])
@each_program(
    {
        "saved_input": lambda x, w: (x, w, Square.apply(x * w)),
        "saved_leaves": lambda x, w: (x, w, Product.apply(Product.apply(x, w).tanh(), w)),
        "one_input_twice": lambda x, w: (x, w, Product.apply(h := x * w, h)),
        "saved_output": lambda x, w: (x, w, TanhInPlace.apply(x * w)),
        "saved_output_that_is_unused": lambda x, w: (x, w, ReturnsWhatItSaves.apply(x * w)[0]),
        "detached_in_the_backward": square_with(lambda gradient, x: gradient * x.detach() * x),
        "checkpointed": lambda x, w: (x, w, checkpoint(Square.apply, x * w, use_reentrant=False)),
    }
)
def test_higher_derivatives_through_a_custom_function(route, program, then):
    assert_crosses(route, case_of(program), then)


def partly_without_grad(gradient, x):
    with torch.no_grad():
        slope = 2 * x
    return gradient * slope


def assignment(x, w):
    h = x.exp()
    h = h * 2
    h[1:3] *= w[:2]
    return x, w, h


@both_routes
@each_program(
    {
        "no_grad_region": square_with(partly_without_grad),
        "asks_for_the_mode": square_with(lambda gradient, x: gradient + torch.is_grad_enabled()),
        "applies_a_function": square_with(lambda gradient, x: gradient * Square.apply(x)),
        "slice_assignment": assignment,
        "foreach": lambda x, w: (x, w, torch._foreach_mul([x, w], [w.exp(), x])[0]),
    }
)
def test_second_derivatives_through_a_traced_node_are_right_or_raise(route, program):
    assert_crosses_or_is_refused(route, case_of(program), second_derivatives)


@both_routes
@each_program(
    {
        "det": lambda x, w: (x, w, torch.linalg.det(x * w)),
        "solve": lambda x, w: (x, w, torch.linalg.solve(x, w)),
        "layer_norm": lambda x, w: (x, w, torch.layer_norm(x, [4], w[0], w[1])),
        "convolution": lambda x, w: (x, w, torch.conv1d(x[None], w.view(2, 4, 2)).relu()),
    }
)
def test_second_derivatives_through_native_nodes(route, program):
    assert_crosses(route, case_of(program), second_derivatives)


@both_routes
@each_program({"native": torch.exp, "traced": Square.apply})
def test_backward_frees_a_loaded_graph(route, program):
    x = leaf(3)
    loaded = gw.loads(send(route, lambda: program(x))[1])
    loaded.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        loaded.sum().backward()


@both_routes
def test_two_loads_of_one_message_are_independent(route):
    x = leaf(3)
    _, message = send(route, lambda: x * 2, names={"x": x})
    first, second = gw.loads(message), gw.loads(message)
    first.sum().backward()
    assert gw.leaves(second)["x"].grad is None
    assert x.grad is None


def compute_and_send_again(message, route):
    loaded = gw.loads(message)
    return send(route, lambda: loaded.sin() * loaded, names=gw.leaves(loaded))[1]


@both_routes
@pytest.mark.parametrize("onward_route", ROUTES)
@each_program({"native": torch.tanh, "traced": Square.apply})
def test_a_loaded_tensor_can_be_computed_on_and_sent_again(route, onward_route, program):
    model, x = small_network(), torch.randn(6, 4)
    y, message = send(route, lambda: program(model(x)), model=model)
    onward = in_fresh_process(compute_and_send_again, message, onward_route)
    assert_bit_equal(in_fresh_process(receive, onward), observe(y.sin() * y, model))


@both_routes
def test_loading_inside_a_record_and_sending_on(route):
    model, x = small_network(), torch.randn(6, 4)
    y, message = send(route, lambda: model(x), model=model)
    with gw.record() as record:
        loaded = gw.loads(message)
        result = loaded.sin()
    onward = gw.dumps(result, record=record, names=gw.leaves(loaded))
    assert_bit_equal(receive(onward), observe(y.sin(), model))
