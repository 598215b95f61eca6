"""What three ranks stored with release 2.0 loads for ever, on three ranks and in one process."""

import contextlib
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from support.ranks import on_ranks
from support.stored import FOLDER, ramp, with_ramps, write_missing

pytestmark = pytest.mark.unsanitized

RANKS = 3
KINDS = ["zero", "fsdp"]


class Run:
    """A step has two micro-batches. Under ZeRO, the first is not synchronized."""

    def __init__(self, kind):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = with_ramps(nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 3)))
        self.model = fully_shard(model) if kind == "fsdp" else model
        self.holder = Holder()
        settings = {"lr": 0.125, "momentum": 0.5}
        self.optimizer = torch.optim.SGD(model.parameters(), **settings)
        if kind == "zero":
            self.model = nn.parallel.DistributedDataParallel(model)
            parameters = model.parameters()
            self.optimizer = ZeroRedundancyOptimizer(parameters, torch.optim.SGD, **settings)

    def go(self, start, stop, ranks=None):
        """A plain model is given the `ranks` whose batches it averages."""
        for number in range(start, stop):
            batch = torch.cat(
                [ramp(2, 2, start=number + 5 * x) for x in ranks or [dist.get_rank()]]
            )
            skips = number % 2 == 0 and hasattr(self.model, "no_sync")
            with self.model.no_sync() if skips else contextlib.nullcontext():
                self.model(batch).square().mean().backward()
            if number % 2:
                self.optimizer.step()
                self.optimizer.zero_grad()
        return self

    def call(self, function, path, **options):
        return function(path, self.model, self.optimizer, state={"own": self.holder}, **options)

    def weights(self):
        found = [each.detach() for each in self.model.parameters()]
        return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]


def plain_run(stop):
    return Run("plain").go(0, stop, range(RANKS))


class Holder(dict):
    """A member of `state` that is no module, so that a sharded tensor in it stays in its rank's
    file."""

    state_dict, load_state_dict = dict.copy, dict.update


def save_run(path):
    """Inside the second step, when the optimizer has state and the buckets are final."""
    run, extra = Run(path.name).go(0, 3), {"rank": dist.get_rank()}
    run.holder["average"] = shard().detach()
    torch.manual_seed(dist.get_rank())
    run.call(gw.save_checkpoint, path, extra=extra, group=dist.group.WORLD)


def shard():
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    mesh = DeviceMesh("cpu", list(range(RANKS)))
    weight = distribute_tensor(ramp(5, 2).requires_grad_(), mesh, [Shard(0)])
    weight.square().sum().backward()
    return weight


def save_shards(path):
    path.mkdir(exist_ok=True)
    gw.save(shard(), path / f"{dist.get_rank()}.gw")


def load_everything():
    rank = dist.get_rank()
    for kind in KINDS:
        run = Run(kind)
        extra = run.call(gw.load_checkpoint, FOLDER / kind, group=dist.group.WORLD)
        assert_close(run.holder["average"].full_tensor(), ramp(5, 2))
        assert extra == {"rank": rank}
        assert_close(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(rank)))
        assert_close(run.go(3, 6).weights(), plain_run(6).weights())
    found, expected = gw.load(FOLDER / "shards" / f"{rank}.gw"), shard()
    assert (found.placements, found.device_mesh) == (expected.placements, expected.device_mesh)
    assert_close(*([x.full_tensor(), x.grad.full_tensor()] for x in (found, expected)))


def test_each_rank_gets_its_own_back(tmp_path):
    _, said = on_ranks(RANKS, tmp_path, load_everything)
    assert "checkpoint" not in said


@pytest.mark.parametrize("kind", KINDS)
def test_one_process_goes_on_from_a_folder(kind):
    found, expected = Run("plain"), plain_run(3)
    with pytest.raises(gw.GraphError, match="cannot be resharded"):
        found.call(gw.load_checkpoint, FOLDER / kind)
    with pytest.warns(UserWarning, match="saved by 3 ranks"):
        found.call(
            gw.load_checkpoint, FOLDER / kind, only=["weights", "grads", "optimizer", "random"]
        )
    if kind == "zero":  # Gradients that differed between the ranks are dropped.
        expected.optimizer.zero_grad()
    assert_close(*(each.go(3, 6, range(RANKS)).weights() for each in (found, expected)))


def test_one_process_gets_the_local_part_of_each_shard_with_a_warning():
    with pytest.warns(UserWarning, match=r"only rank \d's part of a DTensor of shape \[5, 2\]"):
        parts = [gw.load(FOLDER / "shards" / f"{rank}.gw") for rank in range(RANKS)]
    assert_close(torch.cat(parts), ramp(5, 2))


def writer(save):
    def write(path):
        with tempfile.TemporaryDirectory() as folder:
            on_ranks(RANKS, Path(folder), save, path)

    return write


if __name__ == "__main__":
    write_missing(dict.fromkeys(KINDS, writer(save_run)) | {"shards": writer(save_shards)})
