"""A checkpoint of offloaded layers takes a few round trips, however many tensors it has."""

import copy

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._checkpoints import downloads
from support.compare import assert_bit_equal, gradients_of
from support.workers import WorkerProcess


@pytest.fixture(scope="module")
def worker():
    with WorkerProcess() as process:
        yield process


def make_run(seed, layers):
    """With a tied weight, frozen weights and non-persistent buffers."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
    model[1].weight = model[0].weight
    for layer in model:
        layer.register_buffer("table", torch.randn(3, 5).t(), persistent=False)
        nn.init.constant_(layer.bias.requires_grad_(False), 0.25)
    return model, torch.optim.Adam(model.parameters())


def step(model, optimizer):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()


def snapshot(model, optimizer):
    buffers = dict(model.named_buffers())
    state = [model.state_dict(), buffers, gradients_of(model), optimizer.state_dict()["state"]]
    return copy.deepcopy(state)


@pytest.mark.parametrize("options", [{}, {"frozen": False}, {"blocking": False}], ids=str)
def test_round_trips_do_not_grow_with_the_layers(worker, tmp_path, options):
    expected, saved, loaded = make_run(0, 100), make_run(0, 100), make_run(1, 100)
    step(*expected)
    with worker.offload(saved[0]) as far:
        step(*saved)
        before = far.round_trips
        gw.save_checkpoint(tmp_path / "run.gw", *saved, **options)
        assert far.round_trips - before <= 2
    with worker.offload(loaded[0]) as far:
        before = far.round_trips
        gw.load_checkpoint(tmp_path / "run.gw", *loaded)
        assert far.round_trips - before <= 4
    assert_bit_equal(snapshot(*loaded), snapshot(*expected))


def test_many_bytes_come_in_batches_and_wait_in_a_file(worker, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "_BATCH_BYTES", 1000)
    monkeypatch.setattr(downloads, "_MOST_BYTES_IN_MEMORY", 2000)
    sizes, fetch = [], downloads.fetch

    def measured_fetch(batch):
        sizes.append(sum(each.nbytes for each in batch))
        return fetch(batch)

    monkeypatch.setattr(downloads, "fetch", measured_fetch)
    expected, saved, loaded = make_run(0, 20), make_run(0, 20), make_run(1, 20)
    step(*expected)
    with worker.offload(saved[0]):
        step(*saved)
        with torch.inference_mode():
            gw.save_checkpoint(tmp_path / "run.gw", *saved)
    assert len(sizes) > 5
    assert 900 < min(sizes[:-1]) <= max(sizes) <= 1000
    gw.load_checkpoint(tmp_path / "run.gw", *loaded)
    assert_bit_equal(snapshot(*loaded), snapshot(*expected))
