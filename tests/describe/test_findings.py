"""What a description says is wrong with a network's values, and what it must let pass."""

import json
import linecache
import os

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
    assert all(finding.text in " ".join(str(description).split()) for finding in found)
    assert all(f"{os.path.basename(each.file)}:{each.line}." in each.text for each in found)
    return found


def source_of(finding):
    return linecache.getline(finding.file, finding.line).strip()


class Logarithm(nn.Module):
    def forward(self, x):
        return x.log()


def test_the_first_nan_and_the_first_infinity():
    model = nn.Sequential(nn.Tanh(), Logarithm(), nn.Linear(3, 3))
    x = torch.tensor([[1.0, -1.0, -2.0], [1.0, 0.0, 1.0]])
    (nan,), (infinity,) = findings_of(model, x, "nan"), findings_of(model, x, "infinity")
    assert nan.text.startswith(
        "The first NaN is in the output of log (op 1) in module 1: 2 of 6 values"
    )
    assert source_of(nan) == "return x.log()"
    assert (infinity.op.name, infinity.op.call.path) == ("log", "1")


def test_a_gradient_that_stops_being_finite():
    class Root(nn.Module):
        def forward(self, x):
            return x.abs().sqrt() * 2

    (finding,) = findings_of(Root(), torch.zeros(2, requires_grad=True), "non-finite gradient")
    assert (finding.op.name, source_of(finding)) == ("sqrt", "return x.abs().sqrt() * 2")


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
    loss, finding = description.findings
    assert loss.value.role == "loss"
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


def test_dead_units_of_many_layers_are_one_finding():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.ReLU()) for _ in range(4)))
    for (layer, _), dead in zip(model, (1, 0, 3, 2), strict=True):
        layer.bias.data = torch.tensor([-1e6] * dead + [1e3] * (6 - dead))
        layer.weight.data *= 1e-3
    (finding,) = findings_of(model, torch.randn(8, 6), "dead units")
    assert finding.text.startswith("6 of 24 units are zero for the whole batch, in 3 of 4")
    assert (finding.op.call.path, finding.op.dead_units) == ("2.1", 3)


def recorded(model, x):
    """Its output, and a function that describes it both by its record and by its graph."""
    with gw.record(model, values=True) as record:
        output = model(x)
    return output, lambda: [gw.describe(record), gw.describe(output)]


@pytest.mark.parametrize("way", ["backward", "grad", "list"])
def test_a_nan_loss_outside_the_record_is_found_though_its_gradient_is_finite(way):
    model = nn.Linear(4, 8)
    output, descriptions = recorded(model, torch.randn(8, 4))
    assert [each.findings for each in descriptions()] == [[], []]
    loss = output.log().sum()
    if way == "backward":
        loss.backward(retain_graph=True)
    elif way == "grad":
        torch.autograd.grad(loss, model.weight, retain_graph=True)
    else:
        torch.autograd.backward([output.sum(), loss], retain_graph=True)
    for description in descriptions():
        (finding,) = description.findings
        assert (finding.kind, finding.op) == ("nan", None)
        assert "the loss, which was computed outside the record" in finding.text
        assert "retain_graph=True" in source_of(finding)
        assert finding.text in description.to_html()


def test_a_loss_of_minus_infinity_is_no_mask():
    output, descriptions = recorded(nn.Linear(4, 8), torch.randn(8, 4))
    (output.sum() - torch.inf).backward()
    for description in descriptions():
        (finding,) = description.findings
        assert (finding.kind, finding.value.role) == ("infinity", "loss")


def test_a_backward_from_a_masked_output_is_no_finding():
    model = nn.Sequential(nn.Linear(4, 4), Running(lambda x: x.masked_fill(CAUSAL < 0, -torch.inf)))
    output, descriptions = recorded(model, torch.randn(4, 4))
    output.backward(torch.ones(4, 4))
    assert [each.findings for each in descriptions()] == [[], []]


def test_a_nan_loss_inside_the_record_is_blamed_on_its_op():
    with gw.record(values=True) as record:
        loss = (-torch.ones(2, requires_grad=True)).log().sum()
    loss.backward()
    assert [finding.op.name for finding in gw.describe(record).findings] == ["log"]


@pytest.mark.parametrize("change", ["step", "data", "another pass", "input"])
def test_what_changed_after_the_pass_is_not_blamed(change):
    model, x = nn.Linear(4, 8), torch.randn(8, 4, requires_grad=True)
    output, descriptions = recorded(model, x)
    output.sum().backward()
    if change == "step":
        torch.optim.SGD(model.parameters(), torch.inf).step()
    elif change == "another pass":
        (model(x) * torch.nan).sum().backward()
    else:
        (x if change == "input" else model.weight).data.fill_(torch.nan)
    by_record, by_graph = descriptions()
    assert by_record.findings == by_graph.findings == []
    assert "Not finite now" in by_graph.notes[0]


def test_a_gradient_that_was_spoiled_before_the_pass_is_not_blamed_on_it():
    model = nn.Linear(4, 8)
    model.weight.grad = torch.full((8, 4), torch.nan)
    output, descriptions = recorded(model, torch.randn(8, 4))
    output.sum().backward()
    for description in descriptions():
        assert description.findings == []
        assert "the .grad of weight" in description.notes[0]


def test_a_weight_that_was_spoiled_is_blamed_though_it_has_been_mended():
    model = nn.Linear(4, 8)
    model.weight.data[0, 0] = torch.nan
    _, descriptions = recorded(model, torch.randn(8, 4))
    model.reset_parameters()
    for description in descriptions():
        (finding,) = description.findings
        assert (finding.value.name, source_of(finding)) == ("weight", "output = model(x)")


def test_a_weight_s_spoiled_gradient_is_found_after_zero_grad():
    model = nn.Linear(1, 1)
    output, descriptions = recorded(model, torch.full((1, 1), 1e30))
    output.backward(torch.full((1, 1), 1e30))
    model.zero_grad()
    for description in descriptions():
        assert [finding.kind for finding in description.findings] == ["non-finite gradient"]


def test_an_update_is_not_blamed_for_the_nan_in_a_gradient():
    model = nn.Linear(2, 2, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    with gw.record(model, values=True) as record:
        model(torch.zeros(1, 2)).sqrt().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    blamed = {each.kind: each.op and each.op.name for each in gw.describe(record).findings}
    assert blamed == {"nan": None, "non-finite gradient": "sqrt"}


def test_one_image_shows_only_a_layer_that_is_dead_as_a_whole():
    model, image = nn.Sequential(nn.Conv2d(3, 6, 1), nn.ReLU()), torch.randn(1, 3, 8, 8)
    model[0].bias.data[:5] = -100
    assert findings_of(model, image, "dead units") == []
    model[0].bias.data[5] = -100
    (finding,) = findings_of(model, image, "dead units")
    assert finding.text.startswith("6 of 6 units")


@pytest.mark.pretrained
def test_a_trained_resnet_has_no_finding_for_one_image():
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    assert gw.describe(model, (torch.randn(1, 3, 224, 224),), values=True).findings == []
