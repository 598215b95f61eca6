"""`map_location`. The meta device stands in for a second one: it runs every check but no kernel."""

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.models import Lstm, small_network, transformer_encoder
from support.routes import both_routes, both_routes_and_cut, leaf, observe, send


@both_routes
@pytest.mark.parametrize("location", ["cpu", torch.device("cpu"), {"cuda:0": "cpu"}], ids=repr)
def test_staying_on_the_device_changes_nothing(route, location):
    model = Lstm()
    y, message = send(route, lambda: model(torch.randn(2, 3, 16)), model=model)
    loaded = gw.loads(message, map_location=location)
    assert_bit_equal(observe(loaded, gw.leaves(loaded)), observe(y, model))


@both_routes_and_cut
@pytest.mark.parametrize("location", ["meta", torch.device("meta"), {"cpu": "meta"}], ids=repr)
def test_values_and_gradients_move(route, location):
    x = leaf(3)
    x.grad = torch.ones(3)
    loaded = gw.loads(send(route, lambda: [x, x * 2, torch.arange(3)])[1], map_location=location)
    assert all(tensor.is_meta for tensor in [*loaded, loaded[0].grad])
    assert loaded[0].is_leaf
    assert loaded[1].grad_fn is not None


class Factories(nn.Linear):
    def forward(self, x):
        shift = torch.arange(4, device="cpu") + torch.ones(4)
        return (super().forward(x) * shift).to("cpu", torch.float64)


@both_routes
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (small_network, (6, 4)),
        (lambda: Factories(4, 4), (6, 4)),
        (Lstm, (2, 3, 16)),
        (lambda: transformer_encoder(layers=1).eval(), (2, 3, 32)),
    ],
    ids=["batch_norm_and_dropout", "factories", "lstm", "fused_attention"],
)
def test_a_graph_moves_whole(route, build, shape):
    model = build()
    _, message = send(route, lambda: model(torch.randn(shape)), model=model)
    loaded = gw.loads(message, map_location="meta")
    loaded.sum().backward()
    moved = {name: (item.grad.is_meta, item.grad.shape) for name, item in gw.leaves(loaded).items()}
    assert moved == {name: (True, item.shape) for name, item in model.named_parameters()}


@pytest.mark.parametrize("location", ["cuda:99", "nowhere"])
def test_a_device_that_is_not_there_is_named(location):
    with pytest.raises((gw.GraphError, ValueError), match=location):
        gw.loads(gw.dumps(torch.ones(2)), map_location=location)
