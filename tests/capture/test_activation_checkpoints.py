"""Both kinds of activation checkpointing, and other hooks on saved tensors."""

import pytest
import torch
from torch import nn
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import gradwire as gw
from support.models import small_network
from support.routes import assert_crosses, both_routes, case_of, each_program, leaf, send


def under_autocast(model, x, **options):
    with torch.autocast("cpu"):
        return checkpoint(model, x, **options)


def nested(model, x, **options):
    return checkpoint(lambda h: checkpoint(model[2:], model[:2](h), **options).sin(), x, **options)


def several_results(model, x, **options):
    def block(h, scale, mask):
        y = model(h)
        return y * scale, y.argmax(1), y.exp() * mask

    return checkpoint(block, x * 2, 3, torch.ones(3), **options)


def assignment_inside(model, x, **options):
    def block(h):
        y = model(h)
        y[:2] = y[2:4].exp()
        return y

    return checkpoint(block, x, **options)


@both_routes
@pytest.mark.parametrize("reentrant", [False, True])
@each_program(
    {
        "dropout_and_batch_norm": checkpoint,
        "in_the_middle": lambda model, x, **options: checkpoint(model, x.exp(), **options).sin(),
        "twice": lambda model, x, **options: [checkpoint(model, h, **options) for h in (x, x * 2)],
        "also_used_outside": lambda model, x, **options: checkpoint(model, x, **options) * model(x),
        "sequential": lambda model, x, **options: checkpoint_sequential(model, 2, x, **options),
        "autocast": under_autocast,
        "nested": nested,
        "several_results": several_results,
        "assignment_inside": assignment_inside,
    }
)
def test_a_checkpointed_block_crosses(route, reentrant, program):
    def case():
        model, x = small_network(), leaf(6, 4)
        leaves = {"x": x, **dict(model.named_parameters())}
        return lambda: program(model, x, use_reentrant=reentrant), leaves

    assert_crosses(route, case)


class PrivateNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(3)

    def forward(self, x):
        return x * torch.rand(4, generator=self.generator)


class ReplacedBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(4))

    def forward(self, x):
        self.scale = self.scale * 0.9 + x.detach().abs().mean(0)
        return x / self.scale


class ReplacedData(ReplacedBuffer):
    def forward(self, x):
        self.scale.data = self.scale * 0.9 + x.detach().abs().mean(0)
        return x / self.scale.clone()


class ShrinkingWeight(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data * 0.5
        return super().forward(x)


@both_routes
@pytest.mark.parametrize("reentrant", [False, True])
@each_program(
    {
        "replaced_data": ReplacedData,
        "replaced_data_of_a_weight": lambda: ShrinkingWeight(4, 4),
        "private_generator": PrivateNoise,
        "replaced_buffer": ReplacedBuffer,
        "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    }
)
def test_a_block_that_recomputes_other_values_gives_the_gradient_of_those(
    route, reentrant, program
):
    def case():
        block, x = nn.Sequential(program(), nn.Tanh()), leaf(6, 4)
        leaves = {"x": x, **dict(block.named_parameters())}
        return lambda: checkpoint(block, x, use_reentrant=reentrant), leaves

    assert_crosses(route, case)


@both_routes
def test_a_checkpoint_that_keeps_no_random_state_gives_the_gradient_of_its_next_draw(route):
    def program(x):
        return checkpoint(nn.Dropout(), x, use_reentrant=False, preserve_rng_state=False)

    assert_crosses(route, case_of(program))


def test_dropout_and_batch_norm_in_a_checkpoint_keep_the_record(caplog):
    model = small_network()
    with caplog.at_level("INFO", "gradwire"):
        send("recorded", lambda: checkpoint(model, leaf(6, 4), use_reentrant=False))
    assert not caplog.records


@both_routes
def test_selective_checkpointing_crosses(route):
    def contexts():
        return checkpointing.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    def program(x, w):
        return checkpoint(lambda h: (h @ w).sin(), x, use_reentrant=False, context_fn=contexts)

    assert_crosses(route, case_of(program))


@pytest.mark.parametrize("reentrant", [False, True])
def test_reading_a_checkpoint_recomputes_it_once(reentrant):
    block, calls = nn.Sequential(*[nn.Linear(4, 4), nn.Tanh()] * 5), []
    y = checkpoint(lambda h: (calls.append(1), block(h))[1], leaf(2, 4), use_reentrant=reentrant)
    calls.clear()
    gw.dumps(y)
    assert len(calls) == 1


@both_routes
def test_saved_tensors_that_were_compressed_give_the_compressed_gradient(route):
    def program(x, w):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
            return (x @ w).sin()

    assert_crosses(route, case_of(program))


@both_routes
def test_offloaded_saved_tensors_cross(route):
    def program(x, w):
        with torch.autograd.graph.save_on_cpu():
            return (x @ w).tanh()

    assert_crosses(route, case_of(program))
