"""A state dict with its gradients, and what is said of a module or an optimizer itself."""

import io

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def model():
    layers = nn.Embedding(5, 4, sparse=True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
    model = nn.Sequential(*layers)
    model[3].weight = model[1].weight
    model[3].bias.requires_grad_(False)
    model(torch.tensor([1, 3, 3])).square().sum().backward()
    return model


@pytest.mark.parametrize("wrap", [lambda state: state, dict])
@pytest.mark.parametrize("graph", [False, True])
def test_a_state_dict_carries_its_model_s_gradients(model, wrap, graph):
    state = wrap(model.state_dict())
    loaded = gw.loads(gw.dumps({"model": state}, model=model, grads=True, graph=graph))["model"]
    assert_bit_equal(loaded, state)
    expected = {name: each.grad for name, each in model.state_dict(keep_vars=True).items()}
    assert_bit_equal({name: each.grad for name, each in loaded.items()}, expected)
    assert all(each.grad is None for each in state.values())
    model.load_state_dict(loaded)


def test_a_state_dict_discloses_no_gradient_unless_it_is_asked_to(model):
    loaded = gw.loads(gw.dumps(model.state_dict(), model=model))
    assert all(each.grad is None for each in loaded.values())


def test_gradients_that_cannot_be_found_are_not_left_out_in_silence(model):
    with pytest.warns(UserWarning, match="Pass its module as model=") as said:
        gw.dumps(model.state_dict(), grads=True)
    assert said[0].filename == __file__
    loaded = gw.loads(gw.dumps(model.state_dict(keep_vars=True), grads=True))
    assert_bit_equal(loaded["1.bias"].grad, model[1].bias.grad)


def test_a_module_or_an_optimizer_is_refused_with_the_call_that_saves_it(model):
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(gw.GraphError, match=r"gw\.stage.*gw\.save_checkpoint"):
        gw.save(model, io.BytesIO())
    optimizer.state[model[1].weight]["layer"] = model[1]
    for sent in optimizer, optimizer.state_dict():
        with pytest.raises(gw.GraphError, match=r"gw\.save_checkpoint"):
            gw.save({"optimizer": sent}, io.BytesIO())
