"""`dumps` and `loads` change nothing around them, and nothing around them changes their result."""

import concurrent.futures
import contextlib
import copy
import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from support.compare import assert_bit_equal, backpropagate, gradients_of
from support.models import small_network
from support.routes import both_routes, both_routes_and_cut, capture, leaf, observe, send


def assign_slice(model, x):
    y = model(x)
    y[1:] = y[:1] * 2
    return y


CALLS = {
    "plain": lambda model, x: model(x),
    "traced_node": assign_slice,
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant_checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=True),
}


def state_of(model):
    return {
        "values": copy.deepcopy(model.state_dict()),
        "gradients": gradients_of(model),
        "versions": [parameter._version for parameter in model.parameters()],
        "random": [torch.get_rng_state(), random.getstate()],
        "modes": [
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu"),
            torch._C._len_torch_dispatch_stack(),
        ],
    }


@both_routes_and_cut
@pytest.mark.parametrize("call", CALLS)
def test_dumps_leaves_the_sender_as_it_was(route, call):
    model, x = small_network(), leaf(6, 4)
    model[0].weight.grad = torch.ones(8, 4)
    y, options = capture(route, lambda: CALLS[call](model, x))
    y.retain_grad()
    before, node, version = state_of(model), y.grad_fn, y._version
    gw.dumps(y, model=model, **options)
    assert_bit_equal(state_of(model), before)
    assert (y.grad_fn, y._version, y.grad, x.grad) == (node, version, None, None)


@both_routes_and_cut
@pytest.mark.parametrize("call", CALLS)
def test_loads_leaves_the_receiver_as_it_was(route, call):
    model, x = small_network(), leaf(6, 4)
    twin = copy.deepcopy(model)
    _, message = send(route, lambda: CALLS[call](model, x), model=model)
    before = state_of(twin)
    loaded = gw.loads(message, model=twin)
    assert_bit_equal(state_of(twin), before)
    backpropagate(loaded)
    assert_bit_equal({**state_of(twin), "gradients": None}, {**before, "gradients": None})


@contextlib.contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


SURROUNDINGS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "default_device": lambda: torch.device("meta"),
    "anomaly_detection": lambda: torch.autograd.set_detect_anomaly(True),
    "saved_tensor_hooks": torch.autograd.graph.save_on_cpu,
    "another_record": lambda: gw.record(),
}


@both_routes
@pytest.mark.parametrize("surrounding", SURROUNDINGS)
@pytest.mark.parametrize("side", ["dumps", "loads"])
def test_the_callers_modes_do_not_change_the_graph(route, surrounding, side):
    model, x = small_network(), torch.randn(6, 4)
    y, options = capture(
        route, lambda: assign_slice(model, x) * (torch.arange(3) / 7 + torch.ones(3))
    )
    around = {"dumps": contextlib.nullcontext, "loads": contextlib.nullcontext}
    around[side] = SURROUNDINGS[surrounding]
    with around["dumps"]():
        message = gw.dumps(y, model=model, **options)
    with around["loads"]():
        loaded = gw.loads(message)
    assert_bit_equal(observe(loaded, gw.leaves(loaded)), observe(y, model))


@both_routes
def test_another_default_dtype_on_the_receiver_is_never_silent(route):
    names = {"x": leaf(3)}
    y, message = send(
        route, lambda: (names["x"] * (torch.arange(3) / 7 + torch.ones(3))).float(), names=names
    )
    try:
        with float64_by_default():
            loaded = gw.loads(message)
    except gw.GraphError:
        assert route == "recorded", "only a record is recomputed"
        return
    assert_bit_equal(observe(loaded, gw.leaves(loaded)), observe(y, names))


@both_routes
def test_gradients_find_their_leaves_after_a_collection(route):
    x = leaf(3)
    loaded = gw.loads(send(route, lambda: x * 2, names={"x": x})[1])
    gc.collect()
    loaded.sum().backward()
    assert gw.leaves(loaded)["x"].grad.tolist() == [2, 2, 2]


@both_routes_and_cut
def test_neither_side_keeps_a_message_alive(route):
    def cross():
        layer = nn.Linear(3, 3)
        y, message = send(route, lambda: layer(torch.ones(2, 3)).tanh(), model=layer)
        loaded = gw.loads(message)
        backpropagate(loaded, retain_graph=True)
        tensors = [y, layer.weight, loaded, *gw.leaves(loaded).values()]
        return [weakref.ref(tensor.untyped_storage()) for tensor in tensors]

    references = cross()
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


@both_routes
def test_threads_send_and_load_at_once(route):
    def cross(scale):
        x = torch.ones(40_000, requires_grad=True)
        loaded = gw.loads(send(route, lambda: (x * x) * scale, names={"x": x})[1])
        loaded.sum().backward()
        return gw.leaves(loaded)["x"].grad.unique().item()

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(cross, range(40))) == [2 * scale for scale in range(40)]
