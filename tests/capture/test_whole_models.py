"""Well-known networks give bit-equal gradients in a fresh process with another seed."""

import functools

import pytest
import torch

import gradwire as gw
from support.compare import assert_bit_equal, backpropagate, gradients_of
from support.models import MODELS
from support.processes import in_fresh_process
from support.routes import both_routes, both_routes_and_cut, observe, send

each_model = pytest.mark.parametrize("name", MODELS)


def build(name):
    torch.manual_seed(0)
    make_model, make_input = MODELS[name]
    return make_model(), make_input()


@functools.lru_cache(maxsize=1)
def expected_of(name):
    model, x = build(name)
    y = model(x)
    return type(y.grad_fn).__name__, observe(y, model)


def receive_and_name_nodes(message):
    y = gw.loads(message)
    seen, waiting = set(), [y.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [successor for successor, _ in node.next_functions]
    foreign = [
        node.name() for node in seen if isinstance(node, torch.autograd.function.FunctionCtx)
    ]
    return foreign, (type(y.grad_fn).__name__, observe(y, gw.leaves(y)))


def receive_into_own_model(message, name):
    model, _ = build(name)
    torch.seed()
    return observe(gw.loads(message, model=model), model)


def reply_to(message):
    y = gw.loads(message)
    backpropagate(y)
    return gw.dumps_grads(y)


@both_routes
@each_model
def test_the_receiver_gets_pytorchs_own_nodes_and_the_same_gradients(name, route):
    model, x = build(name)
    _, message = send(route, lambda: model(x), model=model)
    foreign_nodes, seen = in_fresh_process(receive_and_name_nodes, message)
    assert foreign_nodes == []
    assert_bit_equal(seen, expected_of(name))


@both_routes
@each_model
def test_bound_to_the_receivers_model(name, route):
    model, x = build(name)
    _, message = send(route, lambda: model(x), model=model, weights="ref")
    assert_bit_equal(in_fresh_process(receive_into_own_model, message, name), expected_of(name)[1])


@both_routes_and_cut
@each_model
def test_returned_to_the_sender(name, route):
    model, x = build(name)
    y, message = send(route, lambda: model(x))
    gw.backward(y, in_fresh_process(reply_to, message))
    assert_bit_equal(gradients_of(model), expected_of(name)[1]["gradients"])
