"""What a message and a recording cost in bytes."""

import pytest
import torch
from torch import nn

import gradwire as gw
from support.costs import peak_step_memory, size_budget
from support.models import MODELS, resnet18, tiny_ops, transformer_encoder
from support.routes import leaf


@pytest.mark.parametrize("name", MODELS)
def test_a_record_by_reference_costs_its_inputs_outputs_and_draws(name):
    build, make_input = MODELS[name]
    model, x = build(), make_input()
    with gw.record(model) as record:
        y = model(x)
    message = gw.dumps(y, record=record, model=model, weights="ref")
    # BatchNorm's statistics are inputs of the record: they travel as they were before the forward.
    statistics = sum(buffer.nbytes for name, buffer in model.named_buffers() if "running" in name)
    assert len(message) <= size_budget(model, x) + statistics


def test_at_full_image_size_the_statistics_fit_the_budget_too():
    model, x = resnet18(), torch.randn(1, 3, 224, 224)
    with gw.record(model) as record:
        y = model(x)
    assert len(gw.dumps(y, record=record, model=model, weights="ref")) <= size_budget(model, x)


def test_an_op_costs_under_200_bytes():
    x = leaf(4)
    with gw.record() as record:
        y = tiny_ops(x)
    assert len(gw.dumps(y, record=record)) <= size_budget(tiny_ops, x)


def test_a_dropout_mask_costs_one_bit_an_element():
    x = leaf(100_000)
    with gw.record() as record:
        y = nn.functional.dropout(x).sum()
    assert len(gw.dumps(y, record=record)) < x.nbytes + x.numel() / 8 + 2000


def test_ops_that_the_message_does_not_need_are_dropped():
    x, unrelated = leaf(4), leaf(10_000)
    with gw.record() as record:
        y = x.exp()
        tiny_ops(unrelated * x.sum(), 200)
    assert len(gw.dumps(y, record=record)) < 1500


@pytest.mark.parametrize(
    ("build", "shape"),
    [(lambda: resnet18(10, width=8), (8, 3, 96, 96)), (transformer_encoder, (8, 64, 32))],
    ids=["resnet", "transformer"],
)
def test_recording_raises_peak_memory_by_under_a_tenth(build, shape):
    model, x = build(), torch.randn(shape)
    assert peak_step_memory(model, x, record=True) < 1.1 * peak_step_memory(model, x, record=False)
