"""`model=`, `names=`, `weights="ref"` and `leaves`."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal, backpropagate, gradients_of
from support.models import small_network
from support.routes import both_routes, leaf, send

both_weights = pytest.mark.parametrize("weights", ["embed", "ref"])


def send_network(route, **options):
    """A network's output and message, the network, and the receiver's copy of it."""
    model, x = small_network(), torch.randn(6, 4)
    twin = copy.deepcopy(model)
    y, message = send(route, lambda: model(x), model=model, **options)
    return y, message, model, twin


@both_routes
def test_model_and_names_both_name_leaves(route):
    model, x = small_network(), leaf(6, 4)
    _, message = send(route, lambda: model(x), model=model, names={"input": x})
    assert_bit_equal(gw.leaves(gw.loads(message)), {**dict(model.named_parameters()), "input": x})


@both_routes
def test_leaves_without_names_get_distinct_ones(route):
    a, b = leaf(2), leaf(3, 1)
    found = gw.leaves(gw.loads(send(route, lambda: a * b * torch.ones(2))[1]))
    assert all(isinstance(name, str) for name in found)
    assert_bit_equal(sorted(found.values(), key=torch.Tensor.numel), [a, b])


@both_routes
def test_leaves_are_those_that_the_given_part_reaches(route):
    names = {"a": leaf(2), "b": leaf(2), "unused": leaf(2)}
    _, message = send(route, lambda: [names["a"].exp(), names["b"].exp(), 5], names=names)
    loaded = gw.loads(message)
    assert gw.leaves(loaded).keys() == {"a", "b"}
    assert gw.leaves(loaded[1]).keys() == {"b"}
    assert gw.leaves(loaded[2]) == {}


@both_routes
@both_weights
def test_gradients_land_in_the_receivers_own_parameters(route, weights):
    y, message, model, twin = send_network(route, weights=weights)
    before = [(item.data_ptr(), item._version) for item in twin.parameters()]
    loaded = gw.loads(message, model=twin)
    assert all(found is twin.get_parameter(name) for name, found in gw.leaves(loaded).items())
    backpropagate(loaded)
    backpropagate(y)
    assert_bit_equal(gradients_of(twin), gradients_of(model))
    assert [(item.data_ptr(), item._version) for item in twin.parameters()] == before


@both_routes
@both_weights
def test_names_bind_as_a_model_does(route, weights):
    w = nn.Parameter(torch.randn(3))
    mine = copy.deepcopy(w)
    _, message = send(route, w.sin, names={"w": w}, weights=weights)
    gw.loads(message, names={"w": mine}).sum().backward()
    assert_bit_equal(mine.grad, w.cos())


@both_routes
@both_weights
@pytest.mark.parametrize("own", [None, 10.0])
def test_a_bound_tensor_keeps_its_own_gradient(route, weights, own):
    w = nn.Parameter(torch.ones(3))
    mine = copy.deepcopy(w)
    w.grad = torch.full((3,), 500.0)
    mine.grad = own and torch.full((3,), own)
    loaded = gw.loads(
        send(route, lambda: w * 2, names={"w": w}, weights=weights)[1], names={"w": mine}
    )
    assert_bit_equal(mine.grad, own and torch.full((3,), own))
    loaded.sum().backward()
    assert_bit_equal(mine.grad, torch.full((3,), 2 + (own or 0.0)))


CHANGES = {
    "step": lambda layer: layer.weight.detach().add_(1e-3),
    "data_write": lambda layer: layer.weight.data[2, 7].neg_(),
    "swapped_rows": lambda layer: layer.weight.data.copy_(layer.weight.data.flip(0)),
    "dtype": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.double())),
    "shape": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.view(8, 3))),
    "missing": lambda layer: delattr(layer, "weight"),
}


@both_routes
@both_weights
@pytest.mark.parametrize("change", CHANGES)
def test_a_missing_or_different_weight_is_named(route, weights, change):
    _, message, _, twin = send_network(route, weights=weights)
    gw.loads(message, model=twin)  # A comparison that is remembered must not hide the change.
    CHANGES[change](twin[4])
    before = copy.deepcopy(twin.state_dict())
    with pytest.raises(gw.GraphError, match=r"4\.weight"):
        gw.loads(message, model=twin)
    assert_bit_equal(twin.state_dict(), before)


@both_routes
def test_a_digest_is_of_the_senders_current_bytes(route):
    layer = nn.Linear(3, 3)
    stale = copy.deepcopy(layer)
    send(route, lambda: layer(leaf(1, 3)), model=layer, weights="ref")
    layer.weight.data.mul_(2)
    _, message = send(route, lambda: layer(leaf(1, 3)), model=layer, weights="ref")
    with pytest.raises(gw.GraphError, match="weight"):
        gw.loads(message, model=stale)


@both_routes
def test_references_need_a_model_to_load(route):
    with pytest.raises(gw.GraphError, match=r"weight|bias"):
        gw.loads(send_network(route, weights="ref")[1])


@both_routes
@pytest.mark.parametrize("frozen", [False, True])
def test_a_reference_replaces_the_weight_and_its_gradient(route, frozen):
    layer, x = nn.Linear(300, 300), leaf(1, 300)
    layer(x).sum().backward()
    layer.requires_grad_(not frozen)
    y, message = send(route, lambda: layer(x), model=layer, weights="ref")
    assert len(message) < 10_000
    assert_bit_equal(gw.loads(message, model=copy.deepcopy(layer)), y)


@both_routes
@both_weights
def test_changed_buffers_travel_and_are_not_bound(route, weights):
    y, message, model, twin = send_network(route, weights=weights)
    twin(torch.randn(6, 4) + 5)
    before = copy.deepcopy(twin.state_dict())
    backpropagate(gw.loads(message, model=twin))
    backpropagate(y)
    assert_bit_equal(gradients_of(twin), gradients_of(model))
    assert_bit_equal(twin.state_dict(), before)


@both_routes
@both_weights
def test_tied_weights_bind_once(route, weights):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    twin = copy.deepcopy(model)
    y, message = send(route, lambda: model(torch.ones(2, 3)), model=model, weights=weights)
    backpropagate(gw.loads(message, model=twin))
    backpropagate(y)
    assert_bit_equal(gradients_of(twin), gradients_of(model))


@both_routes
@both_weights
def test_a_parameter_in_the_object_arrives_as_the_receivers_own(route, weights):
    layer = nn.Linear(2, 2)
    twin = copy.deepcopy(layer)
    _, message = send(route, lambda: [layer.weight, layer.weight.t()], model=layer, weights=weights)
    weight, view = gw.loads(message, model=twin)
    assert weight is twin.weight
    assert_bit_equal(view, twin.weight.t())


@both_routes
def test_hooks_on_the_receivers_parameters_run(route):
    w = nn.Parameter(torch.ones(2))
    mine = copy.deepcopy(w)
    mine.register_hook(lambda gradient: gradient * 10)
    gw.loads(send(route, lambda: w * 2, names={"w": w})[1], names={"w": mine}).sum().backward()
    assert mine.grad.tolist() == [20, 20]


@both_routes
@both_weights
def test_changing_a_bound_weight_before_backward_is_never_silent(route, weights):
    w = nn.Parameter(torch.randn(3))
    mine = copy.deepcopy(w)
    loaded = gw.loads(send(route, w.sin, names={"w": w}, weights=weights)[1], names={"w": mine})
    with torch.no_grad():
        mine.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loaded.sum().backward()


def test_a_forward_that_writes_to_a_weight_does_not_write_to_the_receivers():
    table, tokens = nn.Embedding(5, 4, max_norm=0.5), torch.tensor([1, 3])
    twin = copy.deepcopy(table)
    _, message = send("recorded", lambda: table(tokens).sin(), model=table)
    for candidate in twin, copy.deepcopy(table):
        before = candidate.weight.detach().clone()
        with contextlib.suppress(gw.GraphError):
            gw.loads(message, model=candidate)
        assert_bit_equal(candidate.weight, before)
