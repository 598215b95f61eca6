"""Small training steps to record, for the tests of `replay` and `diff`."""

import contextlib
import warnings

import torch
from torch import nn

import gradwire as gw

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(1))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp(middle=torch.tanh, dtype=torch.float32):
    """The middle module's path is "1"."""
    torch.manual_seed(0)
    middle = middle if isinstance(middle, nn.Module) else Apply(middle)
    layers = nn.Linear(16, 16), middle, nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 4)
    return nn.Sequential(*layers).to(dtype)


def train(model, optimizer=None, x=X):
    torch.manual_seed(2)
    loss = model(x.to(next(model.parameters()).dtype)).square().mean()
    loss.backward()
    if optimizer is not None:
        optimizer.step()
    return loss


def recorded(model, optimizer=None, x=X, values=True):
    with gw.record(model, values=values) as record:
        train(model, optimizer, x)
    return record


def place_of(found):
    return found.kind, found.phase, found.module, found.op


@contextlib.contextmanager
def kernel(name, function):
    """Replaces the CPU's kernel of an ATen op."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        library.impl(name, function, "CPU", allow_override=True)
    try:
        yield
    finally:
        library._destroy()


def replayed_weights(record):
    """By name: what each weight is at the end of a record with values."""
    step = record._to_step()
    written = [(row.memory, value) for value, row in enumerate(step.values) if row.is_written]
    return {step.name_of(memory): step.stored[value] for memory, value in written}
