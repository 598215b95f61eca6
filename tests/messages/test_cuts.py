"""`graph=False`, when writing and when reading."""

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.routes import both_routes, capture, each_program, leaf, send


def raw(tensor):
    return tensor.detach().numpy().tobytes()


@both_routes
def test_no_input_or_weight_leaves_the_machine(route):
    layer, x = nn.Linear(16, 16), leaf(4, 16)
    y, options = capture(route, lambda: layer(x).tanh())
    whole = gw.dumps(y, model=layer, **options)
    cut = gw.dumps(y, model=layer, **{**options, "graph": False})
    for secret in x[0], layer.weight[0]:
        assert raw(secret) in whole
        assert raw(secret) not in cut
    assert len(cut) < y.nbytes + 500
    assert_bit_equal(gw.loads(cut), y)


def test_the_rest_of_a_views_memory_stays_at_home():
    h = leaf(6, 8) * 2
    message = gw.dumps([h[:, :4], h[1, 2:4]], graph=False)
    assert not any(raw(row) in message for row in h[:, 4:])


def test_a_tensor_that_had_a_grad_fn_arrives_with_one():
    x = leaf(3)
    result, same_leaf, constant = gw.loads(gw.dumps([x * 2, x, x.detach() + 1], graph=False))
    assert result.grad_fn is not None
    assert same_leaf.is_leaf
    assert same_leaf.requires_grad
    assert not constant.requires_grad
    result.relu_().sum().backward()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        same_leaf.relu_()


def test_a_cut_leaves_hooks_at_home_where_they_run():
    x = leaf(2)
    middle = x * 2
    y = middle * 3
    x.register_hook(lambda gradient: gradient * 10)
    middle.register_hook(lambda gradient: gradient * 100)
    y.register_hook(lambda gradient: gradient * 1000)
    loaded = gw.loads(gw.dumps(y, graph=False))
    loaded.sum().backward()
    gw.backward(y, gw.dumps_grads(loaded))
    assert x.grad.tolist() == [6e6, 6e6]


def test_a_spent_graph_can_be_cut():
    loss = leaf(3).exp().sum()
    loss.backward()
    assert_bit_equal(gw.loads(gw.dumps(loss, graph=False)), loss)


@both_routes
@pytest.mark.parametrize("weights", ["embed", "ref"])
def test_reading_values_alone_runs_no_op_of_the_message(route, weights):
    layer, x = nn.Linear(4, 4), leaf(2, 4)
    sent, message = send(
        route, lambda: {"y": layer(x).erf().t()[1:], "step": 3}, model=layer, weights=weights
    )
    with torch.profiler.profile() as profile:
        loaded = gw.loads(message, graph=False)
    assert_bit_equal(loaded, sent)
    assert not {event.name for event in profile.events()} & {"aten::addmm", "aten::erf"}


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.ELU(), nn.Softplus(), nn.GELU()], ids=repr)
@each_program(
    {
        "gaps": lambda h: torch.cat([h, h.detach()], 1).sin().sum(),
        "gaps_between_elements": lambda h: torch.stack([h, h.detach()], 2).sin().sum(),
        "repeats": lambda h: h.sum(0).sin().sum(),
        "transposed": lambda h: h.t().contiguous().sin().sum(),
    }
)
def test_a_gradient_goes_home_in_the_layout_that_decides_its_rounding(activation, program):
    x = leaf(41, 67)
    (expected,) = torch.autograd.grad(program(activation(x)), x)
    h, message = send("cut", lambda: activation(x))
    loaded = gw.loads(message)
    program(loaded).backward()
    gw.backward(h, gw.dumps_grads(loaded))
    assert_bit_equal(x.grad, expected)
