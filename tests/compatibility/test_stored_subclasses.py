"""Tensor subclasses that format 1.1 has stored load for ever, as leaves and across a cut."""

import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import gradwire as gw
from support.compare import assert_bit_equal
from support.stored import FOLDER, ramp, write_missing


def pair():
    weight = nn.Parameter(TwoTensor(ramp(3), ramp(3, start=1)))
    weight.square().sum().backward()
    return weight


def test_a_stored_parameter_has_its_parts_and_its_gradient():
    found, expected = gw.load(FOLDER / "subclass.gw", allow=[TwoTensor]), pair()
    assert (type(found), isinstance(found, nn.Parameter)) == (TwoTensor, True)
    assert (found.requires_grad, found.is_leaf) == (True, True)
    assert_bit_equal(*([x.a, x.b, x.grad.a, x.grad.b] for x in (found, expected)))


def jagged_activation():
    rows = [ramp(1, 2), ramp(3, 2, start=1)]
    return torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True) * 2


def test_a_stored_jagged_cut_is_answered_with_its_gradient():
    found, expected = gw.load(FOLDER / "jagged-cut.gw"), jagged_activation().detach()
    assert_bit_equal(found.detach().unbind(), expected.unbind())
    (found * found).values().sum().backward()
    (gradient,) = gw.loads(gw.dumps_grads(found))["gradients"].values()
    assert_bit_equal(gradient, 2 * expected.values())


if __name__ == "__main__":
    write_missing(
        {
            "subclass.gw": lambda path: gw.save(pair(), path),
            "jagged-cut.gw": lambda path: gw.save(jagged_activation(), path, graph=False),
        }
    )
