"""Release 1.0 stored the names of a model's wrappers, and ZeRO's consolidated state."""

from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal, gradients_of
from support.links import join_group
from support.processes import in_fresh_process

FOLDER = Path(__file__).parent / "version1-wrapped"


def make_run(is_wrapped, is_zero):
    """The files are of a wrapped run, after one `step`. Its numbers are exact on any machine."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    for each in model.parameters():
        nn.init.ones_(each)
    settings = {"lr": 0.125, "momentum": 0.5}
    optimizer = torch.optim.SGD(model.parameters(), **settings)
    if is_zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **settings)
    if not is_wrapped:
        return model, model, optimizer
    inner = nn.Sequential(model[0], torch.compile(model[1], backend="eager"))
    return model, nn.parallel.DistributedDataParallel(inner), optimizer


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2)).sum().backward()
    optimizer.step()


def resume(store):
    join_group(0, 1, store)
    for name, is_zero in (("ddp", False), ("zero", True)):
        for is_wrapped in (False, True):
            expected, _, other = make_run(False, False)
            step(expected, other)
            model, whole, optimizer = make_run(is_wrapped, is_zero)
            gw.load_checkpoint(FOLDER / f"{name}.gw", whole, optimizer)
            assert_bit_equal(gradients_of(model), gradients_of(expected))
            step(expected, other), step(model, optimizer)
            assert_bit_equal(model.state_dict(), expected.state_dict())


@pytest.mark.unsanitized
def test_they_resume_wrapped_or_not(tmp_path):
    in_fresh_process(resume, tmp_path / "store")
