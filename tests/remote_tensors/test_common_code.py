"""Ordinary code gives the same on an offloaded layer, or raises a GraphError that names it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention

import gradwire as gw
from support.compare import gradients_of
from support.links import Calling, sgd
from support.workers import assert_same_as_at_home, discarding, middle, small_network, train


@pytest.fixture
def check(worker):
    """Compares `program(layer)` with the layer offloaded, and not."""

    def check(program, layer=None):
        layer = nn.Linear(4, 4) if layer is None else layer
        assert_same_as_at_home(worker, layer, lambda layer: layer, program)

    return check


def seeded():
    return torch.Generator().manual_seed(7)


DRAWS = {
    "init.normal_": nn.init.normal_,
    "a generator of one's own": lambda w: nn.init.normal_(w, generator=seeded()),
    "init.kaiming_uniform_": nn.init.kaiming_uniform_,
    "init.trunc_normal_": nn.init.trunc_normal_,
    "init.orthogonal_": nn.init.orthogonal_,
    "a view": lambda w: w.data.t()[1:].uniform_(),
    "randn_like": torch.randn_like,
    "randint_like": lambda w: torch.randint_like(w, 9),
    "bernoulli": lambda w: torch.bernoulli(w.data.sigmoid()),
    "bernoulli of a number": lambda w: torch.bernoulli(w.data, 0.3),
    "bernoulli_, as stochastic depth has it": lambda w: w.new_empty(16).bernoulli_(0.5),
    "multinomial": lambda w: w.softmax(1).multinomial(2, generator=seeded()),
    "normal": lambda w: torch.normal(w, 0.5),
    "gumbel_softmax": F.gumbel_softmax,
    "rrelu": lambda w: F.rrelu(w, training=True),
    "a distribution": lambda w: torch.distributions.Beta(w.exp(), 2.0).rsample(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_gives_the_cpu_s_numbers_and_leaves_its_state(check, name):
    check(lambda layer: (DRAWS[name](layer.weight), torch.rand(3)))


ITEMS = {
    "floats": lambda w: [w.norm(), w.sum()],
    "doubles": lambda w: [w.double().norm(), 0.1],
    "integers": lambda w: [w.argmax(), w.argmin()],
    "truth values": lambda w: [w.max() > 0, w.min() > 0],
    "complex numbers": lambda w: [torch.complex(w[0, 0], w[0, 1])],
    "rows": lambda w: [[w[0, 0], 1], (torch.tensor(2.0), w[1, :1])],
}


@pytest.mark.parametrize("name", ITEMS)
def test_a_list_of_remote_numbers_becomes_a_tensor(check, name):
    check(lambda layer: torch.tensor(ITEMS[name](layer.weight.detach())))


@pytest.mark.parametrize("is_computed_there", [False, True])
def test_a_parameter_is_replaced_by_another_of_its_type(worker, is_computed_there):
    def program(model):
        old = model[2].weight
        value = old.detach() * 2 if is_computed_there else torch.eye(8)
        model[2].weight = type(old)(value, requires_grad=True)
        assert isinstance(model[2].weight, nn.Parameter)
        return train(model, sgd(model), 2)

    assert_same_as_at_home(worker, small_network(), middle, program)


# Each takes a tensor of 2 by 4 by 3 that is not contiguous.
NORMS = {
    "batch": lambda: nn.BatchNorm1d(4),
    "batch, in eval mode": lambda: nn.BatchNorm1d(4).eval(),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True),
    "group": lambda: nn.GroupNorm(2, 4),
    "layer": lambda: nn.LayerNorm(3),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_of_a_transposed_input_can_be_viewed(check, name, mode):
    def forward(self, x):
        return self.norm(self.linear(x).transpose(1, 2)).view(2, 12)

    layer = Calling(forward, linear=nn.Linear(4, 4), norm=NORMS[name]())
    check(mode()(lambda layer: layer(torch.randn(2, 3, 4))), layer)


@pytest.mark.parametrize("casts_forward", [False, True])
def test_autocast_around_a_backward(worker, casts_forward):
    def program(model):
        with torch.autocast("cpu", enabled=casts_forward):
            loss = model(torch.randn(6, 4)).float().sin().sum()
        with torch.autocast("cpu"):
            loss.backward()
        return gradients_of(model)

    assert_same_as_at_home(worker, small_network(), middle, program)


HIGHER_ORDER = {
    "flex_attention": lambda x: flex_attention(*[x.repeat(1, 4)[None, None]] * 3),
}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", HIGHER_ORDER)
def test_a_higher_order_op_is_refused_by_name(worker, name):
    layer = Calling(lambda self, x: HIGHER_ORDER[name](self.inner(x)), inner=nn.Linear(4, 4))
    with discarding(worker.offload(layer)), torch.no_grad():
        with pytest.raises(gw.GraphError, match=f"higher-order.*{name}|{name}.*higher-order"):
            layer(torch.ones(4, 4))
        assert layer.inner(torch.ones(4)).isfinite().all()


@pytest.mark.parametrize("is_made_there", [False, True])
def test_a_jagged_tensor_is_refused_by_name(worker, is_made_there):
    layer, rows = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(5, 4)
    with discarding(worker.offload(layer)):
        rows = layer[0](rows) if is_made_there else rows
        with pytest.raises(gw.GraphError, match="jagged"):
            layer(torch.nested.as_nested_tensor([rows[:2], rows[2:]], layout=torch.jagged))
