"""What a description says is wrong with a network's values, and what it must let pass."""

import json

import pytest
import torch
from torch import nn

import gradwire as gw
from support.oracles import Running


def findings_of(model, x, kind):
    with gw.record(model, values=True) as record:
        output = model(x)
    output.sum().backward()
    description = gw.describe(record)
    json.dumps(description.to_dict(), allow_nan=False)
    found = [finding for finding in description.findings if finding.kind == kind]
    assert all(finding.text in str(description) for finding in found)
    return found


class Logarithm(nn.Module):
    def forward(self, x):
        return x.log()


def test_the_first_nan_and_the_first_infinity():
    model = nn.Sequential(nn.Tanh(), Logarithm(), nn.Linear(3, 3))
    x = torch.tensor([[1.0, -1.0, -2.0], [1.0, 0.0, 1.0]])
    (nan,), (infinity,) = findings_of(model, x, "nan"), findings_of(model, x, "infinity")
    assert nan.text == "The first NaN is in the output of log (op 1) in 1: 2 of 6 values."
    assert (infinity.op.name, infinity.op.call.path) == ("log", "1")


def test_a_gradient_that_stops_being_finite():
    class Root(nn.Module):
        def forward(self, x):
            return x.abs().sqrt() * 2

    (finding,) = findings_of(Root(), torch.zeros(2, requires_grad=True), "non-finite gradient")
    assert finding.op.name == "sqrt"


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(3, 6), (64, 3)),
        (lambda: nn.Linear(3, 6), (8, 8, 3)),
        (lambda: nn.Conv1d(3, 6, 1), (8, 3, 8)),
        (lambda: nn.Conv2d(3, 6, 1), (4, 3, 4, 4)),
    ],
)
def test_dead_units(layer, shape):
    model = nn.Sequential(layer(), nn.ReLU())
    nn.init.zeros_(model[0].bias)
    assert findings_of(model, torch.randn(shape), "dead units") == []
    model[0].bias.data[:2] = -100
    (finding,) = findings_of(model, torch.randn(shape), "dead units")
    assert finding.text.startswith("2 of 6 units of relu")


@pytest.mark.parametrize(("layers", "count"), [(2, 0), (20, 1)])
def test_vanishing_gradients(layers, count):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Sigmoid()) for _ in range(layers)))
    assert len(findings_of(model, torch.randn(4, 8), "vanishing gradient")) == count


def test_a_gradient_is_blamed_on_the_op_that_spoiled_it():
    model = Running(lambda x: (x * 0).sqrt() + x.sin())
    (finding,) = findings_of(model, torch.ones(2, requires_grad=True), "non-finite gradient")
    assert "comes from sqrt (op 1)" in finding.text


def test_a_gradient_that_arrives_spoiled_is_not_blamed_on_a_layer():
    model = nn.Linear(2, 2)
    with gw.record(model, values=True) as record:
        output = model(torch.ones(1, 2))
    (output * torch.nan).sum().backward()
    description = gw.describe(record)
    (finding,) = description.findings
    assert finding.value is description[""].outputs[0]
    assert "from outside" in finding.text
    assert " nan\n" in str(description)


CAUSAL = nn.Transformer.generate_square_subsequent_mask(4)
SLOPED = CAUSAL + torch.arange(4.0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + SLOPED).softmax(-1),
        lambda x: (x + torch.ones(4, 4).tril().log()).log_softmax(-1),
        lambda x: x.masked_fill(CAUSAL < 0, -torch.inf).amax(-1),
        lambda x: torch.where(CAUSAL < 0, -torch.inf, x).softmax(-1),
        lambda x: nn.functional.scaled_dot_product_attention(x, x, x, SLOPED),
        lambda x: nn.functional.scaled_dot_product_attention(x, x, x, None, 0.1, True),
    ],
)
def test_a_mask_is_no_finding(function):
    model = nn.Sequential(nn.Linear(4, 4), Running(function))
    x = torch.randn(1, 2, 4, 4)
    with gw.record(model, values=True) as record:
        output = model(x)
    assert gw.describe(record).findings == gw.describe(output).findings == []


@pytest.mark.parametrize("sign", [1, -1])
def test_an_infinite_input_is_no_mask(sign):
    model = nn.Sequential(nn.Linear(2, 2), nn.Softmax(1))
    model[0].weight.data = torch.tensor([[1.0, 1.0], [-1.0, 1.0]])
    (finding,) = findings_of(model, torch.tensor([[sign * torch.inf, 1.0]]), "infinity")
    assert finding.value.role == "input"


def test_dead_units_of_relu6():
    x = torch.rand(8, 3, requires_grad=True) * torch.tensor([1, -1, 1])
    (finding,) = findings_of(nn.ReLU6(), x, "dead units")
    assert finding.text.startswith("1 of 3 units")


def test_a_faint_side_branch_is_no_vanishing_gradient():
    model = nn.Sequential(nn.Linear(4, 4), Running(lambda x: x + x.sin() * 1e-9))
    assert findings_of(model, torch.randn(2, 4), "vanishing gradient") == []
