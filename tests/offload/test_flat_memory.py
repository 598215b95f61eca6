"""Memory is flat on both sides over a long run, and the client's falls by what it moves."""

import gc

import pytest
import torch
from torch import nn

from gradwire._remote_tensors import batches
from support.architectures import llama
from support.processes import in_fresh_process
from support.workers import WorkerProcess, discarding, offload_to, resident_bytes

pytestmark = pytest.mark.unsanitized


def long_run(address, worker_process, tokens, steps):
    """How far each side's memory, and the client's count of objects, rise after a warm-up."""
    # Adam's constants change at each step, so each step adds an op record to those that the worker
    # keeps. That cache is bounded, and with this bound the warm-up fills it.
    batches._MOST_KEPT_BYTES = 64 << 10
    model, ids = llama(max_position_embeddings=4096), torch.ones(1, 8, dtype=torch.int64)
    optimizer = torch.optim.AdamW(model.parameters())

    def measure():
        gc.collect()
        return torch.tensor([resident_bytes(), resident_bytes(worker_process)])

    def run(tokens, steps):
        model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens)
        for _ in range(steps):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    with discarding(offload_to(address, model.model.layers[1:3])):
        run(300, 30)
        before = measure()
        run(tokens, steps)
        return (measure() - before).tolist()


@pytest.mark.parametrize(
    ("tokens", "steps"), [(300, 60), pytest.param(2000, 500, marks=pytest.mark.slow)]
)
def test_memory_is_flat(tokens, steps):
    with WorkerProcess() as worker:
        rises = in_fresh_process(long_run, worker.address, worker.process.pid, tokens, steps)
    print(rises)
    assert max(rises) < 4 << 20


def freed_share(address, path):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(64)))
    if path:
        torch.save(model.state_dict(), path)
        model.load_state_dict(torch.load(path, mmap=True), assign=True)
    with discarding(offload_to(address, warm_up := nn.Linear(1024, 1024))):
        warm_up(torch.ones(1024))
    model(torch.ones(512))
    moved, before = sum(each.nbytes for each in model[1:-1].parameters()), resident_bytes()
    with discarding(offload_to(address, model[1:-1])):
        return (before - resident_bytes()) / moved


@pytest.mark.parametrize("is_mapped", [False, True])
def test_the_client_s_memory_falls(worker, tmp_path, is_mapped):
    assert in_fresh_process(freed_share, worker.address, is_mapped and tmp_path / "model.pt") > 0.9
