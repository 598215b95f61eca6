"""Sends a computation by either route and compares the receiver's gradients with plain PyTorch's.

A case is a function that returns `(forward, leaves)`, as in `cases.py`.
"""

import inspect

import pytest
import torch
from torch.utils import _pytree as pytree

import gradwire as gw

from .compare import assert_bit_equal, backpropagate, gradients_of, tensors_in
from .processes import in_fresh_process

# "saved" sends the graph as autograd holds it; "recorded" sends the forward ops.
ROUTES = ["saved", "recorded"]
both_routes = pytest.mark.parametrize("route", ROUTES)
both_routes_and_cut = pytest.mark.parametrize("route", [*ROUTES, "cut"])


def capture(route, forward):
    """Runs `forward()`. Returns its result, and the options of `dumps` that select the route."""
    if route == "recorded":
        with gw.record() as record:
            result = forward()
        return result, {"record": record}
    return forward(), {"graph": route != "cut"}


def send(route, forward, **options):
    """Runs `forward()`. Returns its result and the message."""
    result, route_options = capture(route, forward)
    return result, gw.dumps(result, **route_options, **options)


def round_trip(obj, **options):
    return gw.loads(gw.dumps(obj), **options)


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def case_of(function):
    """The case that calls `function` with a 4 by 4 leaf for each of its parameters."""

    def case():
        leaves = {name: leaf(4, 4) for name in inspect.signature(function).parameters}
        return lambda: function(**leaves), leaves

    return case


def each_program(functions):
    """Parametrizes `program` over a list of functions, or a mapping of names to functions."""
    if not isinstance(functions, dict):
        functions = {function.__name__: function for function in functions}
    return pytest.mark.parametrize("program", functions.values(), ids=functions.keys())


def observe(obj, leaves, then=backpropagate):
    """What a user sees of `obj`: its tensors, and the leaves' gradients after `then(obj)`."""
    tensors = tensors_in(obj)
    seen = {
        "values": [tensor.detach().clone() for tensor in tensors],
        "requires_grad": [tensor.requires_grad for tensor in tensors],
        "is_leaf": [tensor.is_leaf for tensor in tensors],
    }
    seen["result"] = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, then(obj))
    gradients = gradients_of(leaves)
    # A leaf that the graph does not reach is not in the message; at home its .grad stays None.
    seen["gradients"] = {name: value for name, value in gradients.items() if value is not None}
    return seen


def receive(message, then=backpropagate, **options):
    obj = gw.loads(message, **options)
    return observe(obj, gw.leaves(obj), then)


def eager(case, then=backpropagate):
    """What plain PyTorch gives for a case, with gradwire nowhere near."""
    torch.manual_seed(0)
    forward, leaves = case()
    return observe(forward(), leaves, then)


def assert_crosses(route, case, then=backpropagate, **options):
    """A fresh process sees what plain PyTorch sees, and so does the sender afterwards."""
    expected = eager(case, then)
    torch.manual_seed(0)
    forward, leaves = case()
    result, message = send(route, forward, names=leaves, **options)
    assert_bit_equal(in_fresh_process(receive, message, then), expected, "receiver")
    assert_bit_equal(observe(result, leaves, then), expected, "sender")


def assert_crosses_or_is_refused(route, case, then=backpropagate):
    """The promise at its weakest, for what need not travel: the same gradients, or a GraphError."""
    try:
        assert_crosses(route, case, then)
    except gw.GraphError as error:
        return error
    return None


def refusal(route, case, **options):
    """The text of the GraphError that `dumps` must raise for a case."""
    forward, leaves = case()
    result, route_options = capture(route, forward)
    with pytest.raises(gw.GraphError) as caught:
        gw.dumps(result, names=leaves, **route_options, **options)
    return str(caught.value)
