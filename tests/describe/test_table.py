"""The table fits a terminal, and folds what repeats."""

from collections import OrderedDict

import pytest
import torch
import transformers
from torch import nn

import gradwire as gw
from support.oracles import DESCRIBED, Running


def vit():
    config = transformers.ViTConfig(
        hidden_size=8, num_attention_heads=2, intermediate_size=16, image_size=32
    )
    return transformers.ViTForImageClassification(config).eval(), torch.randn(8, 3, 32, 32)


def long_names():
    layer = type("Very" * 40, (nn.Linear,), {})(4, 4)
    return nn.Sequential(OrderedDict({"x" * 200: layer, "last": nn.ReLU()})), torch.ones(8, 4)


@pytest.mark.parametrize("values", [False, True])
@pytest.mark.parametrize("name", ["vit", "long names", *DESCRIBED])
def test_no_line_is_wider_than_a_terminal(name, values):
    special = {"vit": vit, "long names": long_names}
    model, x = special[name]() if name in special else (make() for make in DESCRIBED[name])
    next(model.parameters()).requires_grad_(False)
    with gw.record(model, values=values) as record:
        output = model(x)
    getattr(output, "logits", output).sum().backward()
    description = gw.describe(record)
    for table in (str(description), description.to_table(ops=True)):
        assert max(map(len, table.splitlines())) <= 120
        assert ("Grad norm" in table) == values
    assert all(call.class_name in description.to_table(full=True) for call in description.modules)


def test_a_transformer_s_layers_are_shown_once():
    model, x = vit()
    description = gw.describe(model, x)
    layer = next(call for call in description.modules if call.class_name == "ViTLayer")
    table, full = str(description), description.to_table(full=True)
    assert (table.count("ViTLayer "), full.count("ViTLayer ")) == (1, 12)
    assert len(table.splitlines()) < 50 < 200 < len(full.splitlines())
    (folded,) = (line for line in table.splitlines() if "(11 more)" in line)
    assert "1 to 11" in folded
    assert f"{11 * layer.parameter_count:,}" in folded


def test_layers_that_know_their_numbers_fold():
    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=4, vocab_size=9)
    assert "h.1 to 3" in str(gw.describe(transformers.GPT2Model(config), torch.ones(1, 3).long()))


def stack(count=10):
    return nn.Sequential(*(each for _ in range(count) for each in (nn.Linear(4, 4), nn.Tanh())))


def names(description):
    lines = str(description).partition("\n\n")[0].splitlines()[2:]
    return [line.strip().split("  ")[0] for line in lines]


def test_a_pattern_of_layers_folds_and_one_that_differs_stands_out():
    model, x = stack(), torch.ones(2, 4)
    assert names(gw.describe(model, x)) == ["0", "1", "2 to 19"]
    model[10].requires_grad_(False)
    assert names(gw.describe(model, x)) == ["0", "1", "2 to 9", "10", "11", "12", "13 to 18", "19"]


def test_the_layer_with_the_first_nan_is_not_folded_away():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), Running(abs)) for _ in range(12)))
    model[5][0].weight.data[0, 0] = torch.nan
    shown = names(gw.describe(model, torch.ones(2, 4), values=True))
    assert shown[3:5] == ["1 to 4", "5"]
    assert len(shown) < 14


def test_an_infinite_layer_says_so():
    table = str(gw.describe(Running(lambda x: 1 / x), torch.arange(3.0), values=True))
    assert table.splitlines()[1].split()[-1] == "inf"
