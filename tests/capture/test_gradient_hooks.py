"""A hook that the backward would run is named in a GraphError, or dropped on request."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from support.compare import assert_bit_equal
from support.routes import (
    assert_crosses,
    both_routes,
    capture,
    case_of,
    each_program,
    eager,
    leaf,
    receive,
    refusal,
    send,
)

# Where a hook can sit, given the leaf, an intermediate and the result.
PLACES = {
    "leaf": lambda hook, x, h, y: x.register_hook(hook),
    "after_accumulation": lambda hook, x, h, y: x.register_post_accumulate_grad_hook(hook),
    "accumulator": lambda hook, x, h, y: h.grad_fn.next_functions[0][0].register_hook(hook),
    "intermediate": lambda hook, x, h, y: h.register_hook(hook),
    "result": lambda hook, x, h, y: y.register_hook(hook),
    "before_node": lambda hook, x, h, y: h.grad_fn.register_prehook(hook),
    "after_node": lambda hook, x, h, y: h.grad_fn.register_hook(hook),
}


def hooked(place, hook, remove=False):
    def program(x):
        h = x.exp()
        y = h.sin()
        handle = PLACES[place](hook, x, h, y)
        if remove:
            handle.remove()
        return y

    return case_of(program)


def fail_if_called(*arguments):
    raise AssertionError("the hook ran")


@both_routes
@pytest.mark.parametrize("place", PLACES)
def test_a_hook_is_named_and_not_run(route, place):
    calls = []

    def watch_gradient(*arguments):
        calls.append(arguments)

    text = refusal(route, hooked(place, watch_gradient))
    assert "watch_gradient" in text
    assert 'hooks="drop"' in text.replace("'", '"')
    assert calls == []


def test_a_hook_is_named_whatever_its_closure_holds():
    class BackwardHook:
        pass

    namesake, deleted = BackwardHook(), None

    def watch_gradient(gradient):
        return namesake, deleted  # noqa: F821

    del deleted
    output = leaf(2).sin()
    output.register_hook(watch_gradient)
    with pytest.raises(gw.GraphError, match=r"has a hook that cannot travel: \S+watch_gradient"):
        gw.dumps(output)


@both_routes
@pytest.mark.parametrize("place", PLACES)
def test_a_hook_is_dropped_on_request(route, place):
    expected = eager(hooked(place, fail_if_called, remove=True))
    torch.manual_seed(0)
    forward, leaves = hooked(place, fail_if_called)()
    assert_bit_equal(receive(send(route, forward, names=leaves, hooks="drop")[1]), expected)


@both_routes
@pytest.mark.parametrize("place", PLACES)
def test_a_removed_hook_is_no_hook(route, place):
    assert_crosses(route, hooked(place, fail_if_called, remove=True))


class Scale:
    def __call__(self, gradient):
        return gradient * 2


@both_routes
@pytest.mark.parametrize("place", ["leaf", "intermediate"])
@each_program(
    {
        "builtin": torch.neg,
        "method": torch.Tensor.contiguous,
        "in_place_method": torch.Tensor.neg_,
        "partial": functools.partial(torch.mul, other=2),
        "object": Scale(),
        "list_append": [].append,
    }
)
def test_any_callable_counts(route, place, program):
    assert "hook" in refusal(route, hooked(place, program))


def hook_on_the_second_output(x):
    first, second = x.exp().chunk(2)
    second.register_hook(fail_if_called)
    return first * second


def hook_before_an_in_place_op(x):
    h = x * 2
    h.register_hook(fail_if_called)
    return h.relu_()


def hook_beside_retain_grad(x):
    h = x * 2
    h.retain_grad()
    h.register_hook(fail_if_called)
    return h.sin()


def hook_inside_a_reentrant_checkpoint(x):
    def block(value):
        h = value.exp()
        if h.requires_grad:
            h.register_hook(fail_if_called)
        return h.sin()

    return checkpoint(block, x, use_reentrant=True)


@both_routes
@each_program(
    [
        hook_on_the_second_output,
        hook_before_an_in_place_op,
        hook_beside_retain_grad,
        hook_inside_a_reentrant_checkpoint,
    ]
)
def test_a_hook_in_an_odd_place_is_found(route, program):
    assert "fail_if_called" in refusal(route, case_of(program))


@both_routes
def test_a_modules_backward_hook_is_found(route):
    layer = nn.Linear(4, 4)
    layer.register_full_backward_hook(fail_if_called)
    assert "hook" in refusal(route, case_of(lambda x: layer(x).sin()))


@both_routes
def test_a_hook_added_after_an_earlier_message_is_found(route):
    x = leaf(3)
    (h, y), options = capture(route, lambda: (h := x.exp(), h.sin()))
    gw.dumps(y, **options)
    h.register_hook(fail_if_called)
    del h
    with pytest.raises(gw.GraphError, match="fail_if_called"):
        gw.dumps(y, **options)


@both_routes
def test_a_hook_that_this_backward_would_not_run_is_no_obstacle(route):
    def program(x, w):
        w.register_hook(fail_if_called)
        h = x.exp()
        h.cos().register_hook(fail_if_called)
        return h.sin() * w.detach()

    assert_crosses(route, case_of(program))


@both_routes
def test_forward_hooks_are_part_of_the_forward(route):
    layer = nn.Tanh()
    layer.register_forward_hook(lambda module, inputs, output: output * 3)
    assert_crosses(route, case_of(lambda x: layer(x)))


@both_routes
def test_looking_for_hooks_leaves_a_retained_gradient_alone(route):
    x = leaf(3)

    def forward():
        h = x.exp()
        h.retain_grad()
        leaf(1).register_hook(fail_if_called)  # Some hook exists, so the search cannot be skipped.
        return h, h.sin()

    (h, y), options = capture(route, forward)
    gw.dumps(y, **options)
    assert h.grad is None


def test_keeping_values_for_describe_is_not_a_hook():
    layer = nn.Linear(3, 3)
    with gw.record(layer, values=True) as record:
        y = layer(leaf(2, 3)).tanh()
    assert_bit_equal(gw.loads(gw.dumps(y, record=record)), y)
