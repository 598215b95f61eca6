"""What format 1.1 has added to graphs and stages loads for ever, with PyTorch's gradients."""

import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from support.compare import backpropagate, gradients_of
from support.stages import one_step
from support.stored import FOLDER, ramp, with_ramps, write_missing


def writes_to_views():
    """Its in-place ops save nothing, the view as it was, and the view as it is."""
    x, w = ramp(3, 4).requires_grad_(), ramp(4, 4, start=1).requires_grad_()
    out = torch.zeros(4, 4)
    out[1, ::2] = x[0, 1:3]
    out[2:].addmm_(x[1:], w, alpha=0.5)
    out[3] *= w[0]
    out[:, 1].sigmoid_()
    return [out, out[1:].t()], {"x": x, "w": w}


def unaligned_weight():
    memory = torch.empty(64, dtype=torch.uint8).numpy()
    w = torch.frombuffer(memory, dtype=torch.float32, offset=3, count=12).view(3, 4)
    w.copy_(ramp(3, 4)).requires_grad_()
    return [(w @ ramp(4)).tanh()], {"w": w}


def tagged_leaves():
    wide, free = (ramp(3, start=at).bfloat16().requires_grad_() for at in range(2))
    wide.grad_dtype, free.grad_dtype = torch.float32, None
    wide.no_decay, free.groups = True, ["bias", 2]
    out = wide.float().sin() * free.float()
    out.layer = 3
    return [out], {"wide": wide, "free": free}


GRAPHS = {
    "slices.gw": writes_to_views,
    "unaligned.gw": unaligned_weight,
    "attributes.gw": tagged_leaves,
}


def write_graph(make, path):
    outputs, leaves = make()
    gw.save(outputs, path, names=leaves)


def properties(tensor):
    if not tensor.is_leaf:
        return vars(tensor)
    return vars(tensor), tensor.grad_dtype, tensor.data_ptr() % 64


@pytest.mark.parametrize("name", GRAPHS)
def test_a_stored_graph_is_as_the_one_that_pytorch_makes(name):
    found, (expected, leaves) = gw.load(FOLDER / name), GRAPHS[name]()
    assert_close(found, expected)
    assert [*map(properties, found)] == [*map(properties, expected)]
    for key, leaf in leaves.items():
        assert properties(gw.leaves(found)[key]) == properties(leaf)
    backpropagate(found), backpropagate(expected)
    assert_close(gradients_of(gw.leaves(found)), gradients_of(leaves))


def test_the_stored_slices_are_no_traces():
    message = (FOLDER / "slices.gw").read_bytes()
    assert b"gw::copy_slices" in message
    assert b"gw::traced" not in message


def half_precision_layer():
    layer = with_ramps(nn.Linear(4, 2).bfloat16())
    layer.weight.grad_dtype = torch.float32
    return layer


def write_stage(path):
    gw.save(gw.stage(half_precision_layer(), ramp(2, 4).bfloat16()), path)


def test_a_stored_stage_has_its_grad_dtype():
    arguments = [ramp(3, 4).bfloat16()]
    found = one_step(gw.load(FOLDER / "stage.gw"), arguments)
    assert found["gradients"]["weight"].dtype == torch.float32
    assert_close(found, one_step(half_precision_layer(), arguments), rtol=1e-2, atol=1e-2)


if __name__ == "__main__":
    write_missing({name: functools.partial(write_graph, make) for name, make in GRAPHS.items()})
    write_missing({"stage.gw": write_stage})
