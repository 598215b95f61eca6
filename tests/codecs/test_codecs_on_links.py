import pytest
import torch

import gradwire as gw
from gradwire._format import codecs
from support.compare import assert_bit_equal
from support.links import linked, serving


def coded(x, codec):
    return gw.loads(gw.dumps(x.detach(), graph=False, codec=codec))


@pytest.mark.parametrize("codec", codecs.NAMES[1:])
@pytest.mark.parametrize("count", [1000, 400_000])
def test_a_remote_codes_all_four_crossings(codec, count):
    x = torch.randn(count).relu().requires_grad_()
    gradient = torch.randn(count)
    with serving(lambda h: h * 3, codec=codec) as address:
        y = gw.Remote(address, codec=codec)(x)
        y.backward(gradient)
    assert_bit_equal(y, coded(coded(x, codec) * 3, codec))
    assert_bit_equal(x.grad, coded(coded(gradient, codec) * 3, codec))


@pytest.mark.parametrize("codec", ["int8", "rot8", "rot4"])
def test_an_overflow_comes_back_to_the_loss_scaler(codec):
    x = torch.randn(1000, requires_grad=True)
    with linked(codec=codec) as (near, far):
        ticket = near.send(x * 2)
        far.recv().mul(1e30).sum().mul(1e30).backward()
        ticket.backward()
    assert x.grad.isposinf().all()


def test_each_direction_has_the_codec_of_its_sender():
    x, gradient = torch.randn(1000, requires_grad=True), torch.randn(1000)
    with serving(lambda h: h * 3, codec="rot8") as address:
        y = gw.Remote(address, codec="rot4")(x)
        y.backward(gradient)
    assert_bit_equal(y, coded(coded(x, "rot4") * 3, "rot8"))
    assert_bit_equal(x.grad, coded(coded(gradient, "rot4") * 3, "rot8"))


def test_a_graph_and_its_gradients_stay_exact():
    x = torch.randn(1000, requires_grad=True)
    with linked(codec="int8", accept_graph=True) as (near, far):
        ticket = near.send(x.sin(), graph=True)
        far.recv().sum().backward()
        ticket.backward()
    assert_bit_equal(x.grad, x.cos())
