"""Runs on several real ranks stop and resume, on as many ranks or on others."""

import contextlib
import datetime
import json
import os
import shutil
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradwire as gw
from gradwire._checkpoints import background
from gradwire._cli import main
from support.compare import assert_bit_equal, gradients_of
from support.links import join_group, strike_self
from support.processes import unpack
from support.ranks import on_ranks, started

pytestmark = pytest.mark.unsanitized


def network():
    with torch.random.fork_rng():
        torch.manual_seed(7)
        layers = [nn.Linear(4, 9), nn.BatchNorm1d(9), nn.Dropout(0.3)]
        layers += [nn.Linear(9, 9), nn.Linear(9, 9), nn.Linear(9, 1)]
    layers[4].weight = layers[3].weight
    return nn.Sequential(*layers)


def fsdp(model):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model[0])
    return fully_shard(model)


def zero(parameters):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=0.01)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def ddp(model):
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


class Factored(torch.optim.SGD):
    """Its state has another shape than its parameter."""

    @torch.no_grad()
    def step(self):
        for each in (x for x in self.param_groups[0]["params"] if x.dim() == 2):
            rows = each.grad.square().sum(1, keepdim=True)
            self.state[each]["rows"] = rows = rows + self.state[each].get("rows", 1)
            each -= 0.01 * each.grad / rows


KINDS = {
    "plain": (lambda model: model, adam),
    "DDP": (ddp, adam),
    "ZeRO": (ddp, zero),
    "FSDP2": (fsdp, adam),
    "FSDP2 with factored state": (fsdp, Factored),
}


class Run:
    """A step has two micro-batches, of which the first is not synchronized under DDP."""

    def __init__(self, kind):
        wrap, make_optimizer = KINDS[kind]
        self.model = wrap(network())
        self.optimizer = make_optimizer(self.model.parameters())
        self.state = {"scheduler": torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.9)}

    def go(self, start, stop, pause=lambda: None):
        for number in range(start, stop):
            skips = number % 2 == 0 and hasattr(self.model, "no_sync")
            with self.model.no_sync() if skips else contextlib.nullcontext():
                self.model(torch.randn(5, 4)).square().mean().backward()
                if number == stop - 1:
                    pause()
            if number % 2:
                self.optimizer.step()
                self.state["scheduler"].step()
                self.optimizer.zero_grad()
        return self

    def call(self, function, path, **options):
        options = {"state": self.state, "group": dist.group.WORLD} | options
        return function(path, self.model, self.optimizer, **options)

    def whole(self):
        """Weights, gradients and optimizer state, by names that no wrapper has changed."""

        def full(value):
            return (
                (value.full_tensor() if hasattr(value, "full_tensor") else value).detach().clone()
            )

        model = getattr(self.model, "module", self.model)
        state = getattr(self.optimizer, "optim", self.optimizer).state
        named = dict(model.named_parameters())
        return {
            "weights": {name: full(each) for name, each in model.state_dict().items()},
            "grads": {name: None if x.grad is None else full(x.grad) for name, x in named.items()},
            "state": {
                name: {key: full(each) for key, each in state[parameter].items()}
                for name, parameter in named.items()
                if parameter in state
            },
            "lr": self.optimizer.param_groups[0]["lr"],
        }


def stop_and_resume(kind, path, blocking):
    def save():
        extra, key = {"rank": dist.get_rank()}, b"a secret"
        futures.append(
            first.call(gw.save_checkpoint, path, extra=extra, blocking=blocking, key=key)
        )

    first, futures = Run(kind), []
    expected = first.go(0, 3, save).go(3, 6).whole()
    assert blocking or futures[0].result(60) is None
    torch.manual_seed(99)
    second = Run(kind)
    assert second.call(gw.load_checkpoint, path, key=b"a secret") == {"rank": dist.get_rank()}
    assert_bit_equal(second.go(3, 6).whole(), expected)
    first.call(gw.load_checkpoint, path)
    assert_bit_equal(first.go(3, 6).whole(), expected)


@pytest.mark.parametrize(
    ("kind", "blocking"),
    [
        ("DDP", True),
        ("DDP", False),
        ("ZeRO", True),
        ("FSDP2", True),
        ("FSDP2 with factored state", False),
    ],
)
def test_a_run_stopped_inside_an_accumulation_resumes_bit_equal(kind, blocking, tmp_path):
    _, said = on_ranks(2, tmp_path, stop_and_resume, kind, tmp_path / "a run", blocking)
    assert "checkpoint" not in said


class Experts(nn.ModuleList):
    def forward(self, x, chosen):
        return self[chosen](x)


def resume_with_unused_parameters(path):
    def start():
        torch.manual_seed(7)
        experts = Experts(nn.Linear(4, 1) for _ in range(4))
        return nn.parallel.DistributedDataParallel(experts, find_unused_parameters=True)

    def finish(model):
        model(x, 2).sum().backward()
        return gradients_of(model)

    x, first, options = torch.randn(5, 4), start(), {"group": dist.group.WORLD}
    with first.no_sync():  # Each rank uses an expert that nothing else does. None uses the last.
        first(x, dist.get_rank()).sum().backward()
    gw.save_checkpoint(path, first, **options)
    expected = finish(first)
    awaiting_backward = start()
    awaiting_backward(x, 2)
    for model in (start(), awaiting_backward):
        gw.load_checkpoint(path, model, **options)
        assert_bit_equal(finish(model), expected)


def test_gradients_that_only_the_micro_batches_before_a_resume_made_are_averaged(tmp_path):
    on_ranks(2, tmp_path, resume_with_unused_parameters, tmp_path / "run")


def save_then_resume_after(micro_batches, path):
    first = Run("DDP").go(0, micro_batches)
    first.call(gw.save_checkpoint, path)
    expected = first.go(micro_batches, 7).whole()
    # The first is now in the middle of an accumulation, and cannot get its first buckets back.
    for run in (Run("DDP"), first) if micro_batches > 1 else [Run("DDP")]:
        run.call(gw.load_checkpoint, path)
        assert_bit_equal(run.go(micro_batches, 7).whole(), expected)


def resume_at_each_point(path):
    for micro_batches in range(1, 5):
        save_then_resume_after(micro_batches, path)


def test_three_ranks_add_their_gradients_in_the_order_of_the_run_that_saved(tmp_path):
    on_ranks(3, tmp_path, resume_at_each_point, tmp_path / "run")


def save_behind_and_leave(folder):
    rank, may_write = dist.get_rank(), threading.Event()
    dist.new_group([0])  # The ranks are now in different numbers of groups.
    run, gather = Run("FSDP2").go(0, 2), dist.gather_object
    expected = run.whole()["weights"]
    dist.gather_object = lambda *args, **kwargs: may_write.wait(60) and gather(*args, **kwargs)
    future = run.call(gw.save_checkpoint, folder / "run", blocking=False)
    run.go(2, 4)
    dist.destroy_process_group()
    may_write.set()
    future.result(60)
    join_group(rank, 2, folder / "another store")
    return expected


def test_a_save_behind_the_training_outlives_the_process_group(tmp_path):
    (expected, _), _ = on_ranks(2, tmp_path, save_behind_and_leave, tmp_path)
    with pytest.warns(UserWarning, match="running_mean"):
        gw.load_checkpoint(tmp_path / "run", model := network(), only=["weights"])
    assert_bit_equal(dict(model.state_dict()), expected)


def save_after(kind, micro_batches, path):
    run = Run(kind).go(0, micro_batches)
    run.call(gw.save_checkpoint, path)
    return run.whole()


def load_and_go(kind, path, **options):
    run = Run(kind)
    run.call(gw.load_checkpoint, path, **options)
    found = run.whole()
    run.go(3, 4)
    return found


def merged(results):
    return results[0] | {"state": {key: x for each in results for key, x in each["state"].items()}}


@pytest.mark.parametrize(
    ("kind", "loads"),
    [
        ("FSDP2", [("FSDP2", 1), ("FSDP2", 3), ("plain", 0)]),
        ("FSDP2 with factored state", [("FSDP2 with factored state", 1)]),
        ("ZeRO", [("ZeRO", 3), ("plain", 0)]),
        ("DDP", [("FSDP2", 1)]),
    ],
)
def test_another_number_of_ranks(kind, loads, tmp_path):
    path = tmp_path / "run"
    expected = merged(on_ranks(2, tmp_path, save_after, kind, 3, path)[0])
    if "FSDP2" not in kind:
        expected["grads"] = dict.fromkeys(expected["grads"])
    for other, size in loads:
        if size:
            results, said = on_ranks(size, tmp_path, load_and_go, other, path)
        else:
            with pytest.warns(UserWarning, match="saved by 2 ranks") as caught:
                results = [load_and_go(other, path, group=None)]
            said = " ".join(str(each.message) for each in caught)
        assert_bit_equal(merged(results), expected)
        assert "random states cannot carry over" in said
        assert "1.running_mean" in said
        assert ("gradients of model differed" in said) == ("FSDP2" not in kind)


def save_replicas(path):
    model = ddp(nn.Linear(512, 512))
    optimizer = adam(model.parameters())
    model(torch.randn(2, 512)).sum().backward()
    optimizer.step()
    gw.save_checkpoint(path, model, optimizer, group=dist.group.WORLD)


def test_what_ranks_hold_alike_is_written_once(tmp_path):
    on_ranks(2, tmp_path, save_replicas, tmp_path / "run")
    sizes = [each.stat().st_size / (1 << 20) for each in (tmp_path / "run").glob("*/data-*")]
    assert [round(each) for each in sizes] == [2, 2]


def die_at_a_call(path, victim, count):
    """The victim is killed at the `count`th call that changes the disk or waits for the others."""
    calls = iter(range(count - 1, -99, -1))

    def deadly(function):
        def call(*args, **kwargs):
            if next(calls) == 0:
                signal.raise_signal(signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    run = Run("DDP").go(0, 1)
    shutil.rmtree(path, ignore_errors=True) if dist.get_rank() == 0 else None
    run.call(gw.save_checkpoint, path, extra="old")
    with torch.no_grad():
        run.model.module[0].bias.fill_(5)
    if dist.get_rank() == victim:
        for owner, name in [
            (os, "mkdir"),
            (os, "replace"),
            (shutil, "rmtree"),
            (dist, "all_gather_object"),
            (dist, "gather_object"),
            (dist, "scatter_object_list"),
        ]:
            setattr(owner, name, deadly(getattr(owner, name)))
    run.call(gw.save_checkpoint, path, extra="new")


@pytest.mark.parametrize(
    ("victim", "counts"),
    [
        (0, (6, 11, 14, 15)),
        (1, (9,)),
        pytest.param(0, range(1, 17), marks=pytest.mark.slow),
        pytest.param(1, range(1, 11), marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_is_killed_at_any_phase_leaves_a_whole_checkpoint(victim, counts, tmp_path):
    path, outcomes = tmp_path / "run", []
    for count in counts:
        with started(2, tmp_path, die_at_a_call, path, victim, count) as peers:
            assert peers[victim].exit_status() == -signal.SIGKILL
            assert isinstance(unpack(peers[1 - victim].hear())[0], gw.LinkError)
        model = network()
        outcomes.append(gw.load_checkpoint(path, model, only=["weights"]))
        assert bool((model[0].bias == 5).all()) == (outcomes[-1] == "new")
    assert outcomes[0] == "old"
    assert outcomes[-1] == ("old" if victim else "new")
    on_ranks(2, tmp_path, save_after, "DDP", 1, path)
    assert len(list(path.rglob("*"))) == 6


def lose_a_rank_behind_the_training(path, fate):
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    if dist.get_rank() == 1:
        background.start = lambda _: strike_self(fate)
    dist.barrier()
    return gw.save_checkpoint(path, nn.Linear(2, 2), group=group, blocking=False).exception(20)


@pytest.mark.parametrize("fate", ["killed", pytest.param("frozen", marks=pytest.mark.slow)])
def test_a_rank_that_is_lost_behind_the_training_is_a_link_error(fate, tmp_path):
    with started(2, tmp_path, lose_a_rank_behind_the_training, tmp_path / "run", fate) as peers:
        error, _ = unpack(peers[0].hear())
    assert isinstance(error, gw.LinkError)
    assert "a rank was lost" in str(error)


def fail_on_one_rank(path):
    rank, run = dist.get_rank(), Run("DDP").go(0, 2)
    run.call(gw.save_checkpoint, path)
    before = run.go(2, 4).whole()
    with pytest.raises(gw.GraphError, match="cannot travel"):
        run.call(gw.save_checkpoint, path, extra=rank and object())
    with pytest.raises(gw.GraphError, match="missing from the file"):
        run.call(gw.load_checkpoint, path, state=run.state | ({"more": nn.ReLU()} if rank else {}))
    with pytest.raises(TypeError, match="has no state_dict"):
        run.call(gw.load_checkpoint, path, state={"count": 1} if rank else run.state)
    run.call(gw.save_checkpoint, other := path.with_name("other"))
    with pytest.raises(gw.FormatError, match="different saves"):
        run.call(gw.load_checkpoint, other if rank else path)
    with pytest.raises(NotADirectoryError):
        run.call(gw.save_checkpoint, path / "checkpoint.gw" / "inside")
    for file in sorted(path.rglob("*.gw")):
        whole = file.read_bytes()
        dist.barrier()
        if rank == 0:
            file.write_bytes(whole[:-70] + bytes([whole[-70] ^ 1]) + whole[-69:])
        dist.barrier()
        with pytest.raises(gw.FormatError):
            run.call(gw.load_checkpoint, path)
        if rank == 0:
            file.write_bytes(whole)
    assert_bit_equal(run.whole(), before)


def test_what_fails_on_one_rank_fails_on_all_and_changes_nothing(tmp_path):
    on_ranks(2, tmp_path, fail_on_one_rank, tmp_path / "run")


def call_without_numpy(path):
    run = Run("plain")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "numpy", None)
        for function in (gw.save_checkpoint, gw.load_checkpoint):
            with pytest.raises(ImportError, match="pip install numpy"):
                run.call(function, path)


def test_a_missing_numpy_is_named(tmp_path):
    on_ranks(1, tmp_path, call_without_numpy, tmp_path / "run")


def load_rank_0_s_file(path):
    found = []
    for is_synchronized in (False, True):
        run = Run("DDP")
        with contextlib.nullcontext() if is_synchronized else run.model.no_sync():
            run.model(torch.randn(5, 4)).sum().backward()
        if dist.get_rank() == 0:
            gw.save_checkpoint(path, run.model.module, run.optimizer)
        dist.barrier()
        other = Run("DDP")
        gw.load_checkpoint(path, other.model, other.optimizer)
        dist.barrier()
        found.append((gradients_of(run.model), gradients_of(other.model), torch.rand(3)))
    return found


def test_rank_0_s_file_gives_others_neither_its_draws_nor_its_own_gradients(tmp_path):
    (first, second), said = on_ranks(2, tmp_path, load_rank_0_s_file, tmp_path / "run.gw")
    for saved, loaded, _ in (*first, second[1]):
        assert_bit_equal(loaded, saved)
    assert set(second[0][1].values()) == {None}
    assert not first[0][2].equal(second[0][2])
    assert "rank 1 does not get the gradients" in said
    assert "group=" in said


def save_what_could_not_load(folder):
    for kind in ("ZeRO", "FSDP2"):
        with pytest.raises(gw.GraphError, match="pass group="):
            Run(kind).go(0, 2).call(gw.save_checkpoint, folder / "run.gw", group=None)
    run = Run("FSDP2")
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(gw.GraphError, match="not in the group"):
        run.call(gw.save_checkpoint, folder / f"run-{dist.get_rank()}", group=alone)
    run.model[0].requires_grad_(False)
    state = {"count": 1} if dist.get_rank() else {}
    # Digests are collectives, which the other rank does not join.
    with pytest.raises(TypeError, match="has no state_dict"):
        run.call(gw.save_checkpoint, folder / "run", frozen=False, state=state)
    if dist.get_rank() == 0:
        with pytest.raises(gw.GraphError, match="pass group="):
            run.call(gw.save_checkpoint, folder / "run.gw", group=None, frozen=False)
    run.model.set_requires_gradient_sync(False)
    with pytest.raises(gw.GraphError, match="has not reduced"):
        run.go(0, 1).call(gw.save_checkpoint, folder / "run")


def test_a_checkpoint_that_could_not_be_loaded_is_refused(tmp_path):
    on_ranks(2, tmp_path, save_what_could_not_load, tmp_path)
    assert not list(tmp_path.glob("run*"))


def save_a_shard_as_extra(path):
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    extra = distribute_tensor(torch.arange(4.0), DeviceMesh("cpu", [0, 1]), [Shard(0)])
    gw.save_checkpoint(path, network(), extra=extra, group=dist.group.WORLD)
    return gw.load_checkpoint(path, network(), group=dist.group.WORLD).full_tensor().tolist()


def test_a_shard_in_extra_does_not_pass_for_the_whole(tmp_path):
    assert on_ranks(2, tmp_path, save_a_shard_as_extra, tmp_path / "run")[0] == [[0, 1, 2, 3]] * 2
    with pytest.raises(gw.GraphError, match="extra holds a DTensor"):
        gw.load_checkpoint(tmp_path / "run", network())
    assert main(["convert", str(tmp_path / "run"), str(tmp_path / "weights.pt")]) == 0


def save_a_frozen_shard(path):
    runs = [Run("FSDP2") for _ in range(2)]
    for run in runs:
        run.model[0].requires_grad_(False)
    runs[0].go(0, 2).call(gw.save_checkpoint, path, frozen=False)
    runs[1].call(gw.load_checkpoint, path)
    assert_bit_equal(runs[1].whole(), runs[0].whole())


def test_a_digest_does_not_depend_on_sharding(tmp_path):
    on_ranks(2, tmp_path, save_a_frozen_shard, tmp_path / "run")
    gw.load_checkpoint(tmp_path / "run", model := network(), only=["weights"])
    model[0].bias.data += 1
    with pytest.raises(gw.GraphError, match=r"0\.bias was frozen"):
        gw.load_checkpoint(tmp_path / "run", model, only=["weights"])


def go_back_from_held_gradients(path):
    run = Run("FSDP2").go(0, 2)
    run.call(gw.save_checkpoint, path)
    expected = run.go(2, 4).whole()
    run.model.set_requires_gradient_sync(False)
    run.go(4, 5).model.set_requires_gradient_sync(True)
    with torch.no_grad():
        run.model(torch.randn(5, 4))  # This leaves the root's weights gathered.
    run.call(gw.load_checkpoint, path)
    assert_bit_equal(run.go(2, 4).whole(), expected)


def test_a_sharded_run_that_goes_back_keeps_no_gradient_that_it_held(tmp_path):
    on_ranks(2, tmp_path, go_back_from_held_gradients, tmp_path / "run")


def shard_what_was_not_synchronized(path):
    Run("DDP").go(0, 3).call(gw.save_checkpoint, path)
    (run := Run("FSDP2")).call(gw.load_checkpoint, path)
    return run.whole()["grads"]


def test_a_rank_s_own_gradients_do_not_become_shards(tmp_path):
    (found, _), said = on_ranks(2, tmp_path, shard_what_was_not_synchronized, tmp_path / "run")
    assert set(found.values()) == {None}
    assert "inside no_sync" in said


# Commands, given a folder.


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    results, _ = on_ranks(2, folder, save_after, "FSDP2", 3, folder / "run")
    return folder / "run", results[0]


@pytest.fixture
def saved(sharded, tmp_path, monkeypatch):
    """What rank 0 had when the ranks saved ./run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GRADWIRE_KEY", raising=False)
    shutil.copytree(sharded[0], "run")
    return sharded[1]


@pytest.mark.parametrize("source", ["run", "run/checkpoint.gw"])
@pytest.mark.parametrize(("target", "read"), [("a.pt", torch.load), ("a.gw", gw.load)])
def test_convert_gives_the_whole_state_dict(saved, source, target, read, capsys):
    assert main(["convert", source, target]) == 0
    assert "1.running_mean, 1.running_var differed" in capsys.readouterr().err
    found = read(target)
    assert_bit_equal(dict(found), saved["weights"])
    assert found["3.weight"].is_set_to(found["4.weight"])
    assert found._metadata == network().state_dict()._metadata


def test_convert_selects_from_a_folder(saved):
    assert main(["convert", "run", "a.pt", "--select", "model.0"]) == 0
    assert_bit_equal(torch.load("a.pt")["weight"], saved["weights"]["0.weight"])


def save_a_pipeline(path):
    gw.save_checkpoint(path, nn.Linear(2, 2), group=dist.group.WORLD)


def test_convert_does_not_pass_one_rank_s_weights_for_all(tmp_path, capsys):
    on_ranks(2, tmp_path, save_a_pipeline, tmp_path / "run")
    assert main(["convert", str(tmp_path / "run"), str(tmp_path / "a.pt")]) == 1
    assert "the ranks had other values" in capsys.readouterr().err


def test_a_folder_or_a_part_of_one_is_not_taken_for_a_file(saved, tmp_path, capsys):
    with pytest.raises(IsADirectoryError, match="load_checkpoint"):
        gw.load("run")
    for part in tmp_path.glob("run/*/*.gw"):
        with pytest.raises(gw.FormatError, match="only a part"):
            gw.load_checkpoint(part, network())
        assert main(["convert", str(part), "a.pt"]) == 1
        assert main(["inspect", str(part)]) == 0
        assert all("only a part" in text for text in capsys.readouterr())


@pytest.mark.parametrize("source", ["run", "run/checkpoint.gw"])
def test_verify_checks_every_file_of_the_save_that_counts(saved, source, tmp_path, capsys):
    files = sorted(tmp_path.glob("run/**/*.gw"))
    (tmp_path / "run" / f"save-{'0' * 16}").mkdir()
    (tmp_path / "run" / f"save-{'0' * 16}" / "data-0.gw").write_bytes(b"of a killed save")
    assert len(files) == 5
    assert main(["verify", source]) == 0
    for file, other in zip(files, files[1:] + files[-2:-1], strict=True):
        whole = file.read_bytes()
        file.write_bytes(whole[:-70] + bytes([whole[-70] ^ 1]) + whole[-69:])
        assert main(["verify", source]) == 1
        assert file.name in capsys.readouterr().err
        file.write_bytes(other.read_bytes())
        assert main(["verify", "run"]) == 1
        file.unlink()
        assert main(["verify", source]) == 1
        file.write_bytes(whole)


def test_inspect_gives_a_folder_s_bytes_their_roles(saved, tmp_path, capsys):
    assert main(["inspect", "run", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    weights = sum(each.nbytes for each in network().parameters())
    moments = sum(x.nbytes for state in saved["state"].values() for x in state.values())
    sizes = summary["bytes"]
    assert (sizes["weight"], sizes["gradient"], sizes["optimizer"]) == (weights, weights, moments)
    assert sum(sizes.values()) == sum(x.stat().st_size for x in tmp_path.glob("run/**/*.gw"))
    assert main(["inspect", "run"]) == 0
    assert "a checkpoint of model, optimizer, state.scheduler" in capsys.readouterr().out
