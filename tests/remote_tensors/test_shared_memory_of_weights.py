"""Memory that is shared in one process stays shared or is refused, and other memory stays apart."""

import copy
import gc

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import sgd
from support.workers import assert_same_as_at_home, discarding, is_far, train


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4))


@pytest.mark.parametrize("trains_there", [False, True])
def test_weights_with_equal_bytes_train_apart(worker, trains_there):
    """The worker keeps one copy of both norms' weights, and of both clients'."""
    model = layers()
    twin, neighbour, untrained = (copy.deepcopy(model) for _ in range(3))
    with worker.offload(neighbour):
        with worker.offload(model):
            for each in (model, twin):
                train(each, sgd(each), int(trains_there))
        for each in (model, twin):
            train(each, sgd(each), 2)
    assert_bit_equal(model.state_dict(), twin.state_dict())
    assert_bit_equal(neighbour.state_dict(), untrained.state_dict())


def test_gradients_in_a_flat_buffer_stay_in_it(worker):
    def program(model, offload):
        flat = torch.zeros(sum(each.numel() for each in model.parameters()))
        parts = flat.split([each.numel() for each in model.parameters()])
        for parameter, part in zip(model.parameters(), parts, strict=True):
            parameter.grad = part.view(parameter.shape)
        offload(model)
        optimizer = sgd(model)
        for _ in range(2):
            flat.zero_()
            model(torch.eye(4)).sin().sum().backward()
            flat.clamp_(-0.5, 0.5)
            optimizer.step()
        return flat, model.state_dict()

    model = layers()
    expected = program(copy.deepcopy(model), lambda model: None)
    assert_bit_equal(program(model, worker.offload), expected)


@pytest.mark.parametrize("is_frozen", [False, True], ids=["plain", "after gc.freeze"])
@pytest.mark.parametrize("kind", ["parameter", "buffer"])
def test_a_weight_that_shares_memory_with_one_that_stays_is_refused(worker, kind, is_frozen):
    model = layers()
    if kind == "parameter":
        model[0].weight.data = model[2].weight.data.t()
    else:
        model[0].register_buffer("row", model[2].weight.data[1])
    if is_frozen:
        gc.freeze()
    try:
        with pytest.raises(gw.GraphError, match=f"shares memory with a {kind} that stays local"):
            worker.offload(model[2:])
    finally:
        gc.unfreeze()
    assert not any(map(is_far, model.parameters()))


def test_a_view_from_before_offload_cannot_miss_a_write(worker):
    layer = nn.Linear(4, 4).requires_grad_(False)
    row, expected = layer.weight[0], layer.weight + 1
    with discarding(worker.offload(layer)):
        with pytest.raises(gw.GraphError, match="weight was offloaded"):
            layer.weight.add_(1)
        row.zero_()
        with pytest.raises(gw.GraphError, match="a local tensor has changed"):
            layer(torch.ones(4))
        del row
        assert_bit_equal(layer.weight.add_(1), expected)


def test_a_parameter_that_is_used_on_both_sides_stays_one(worker):
    model = layers()
    model[0].weight = model[2].weight
    assert_same_as_at_home(worker, model, lambda x: x[2:], lambda x: train(x, sgd(x), 2))
