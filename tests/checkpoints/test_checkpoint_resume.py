"""A run that stops at a checkpoint and resumes in a new process ends as if it had not stopped."""

import collections
import copy
import dataclasses
import random
import runpy
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal, gradients_of
from support.models import small_network
from support.processes import in_fresh_process

KFAC_EXAMPLE = Path(__file__).parents[2] / "examples" / "kfac.py"


class AdamRun:
    """Accumulates three micro-batches a step, and uses every kind of state."""

    def __init__(self):
        self.model = small_network()
        self.temperature = nn.Parameter(torch.rand(()) + 1)  # Trained, but outside the model.
        groups = [{"params": self.model.parameters()}, {"params": [self.temperature], "lr": 0.1}]
        self.optimizer = torch.optim.Adam(groups, lr=0.01)
        self.state = {
            "scheduler": torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3, 4]),
            "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
            "average": torch.optim.swa_utils.AveragedModel(self.model),
            "data": torch.Generator().manual_seed(torch.seed()),
        }

    def train(self, start, stop):
        scheduler, scaler, average, data = self.state.values()
        for number in range(start, stop):
            x = torch.randn(6, 4, generator=data) + random.random() + numpy.random.randn()
            scaler.scale((self.model(x) / self.temperature).square().mean()).backward()
            if number % 3 == 2:
                scaler.step(self.optimizer)
                scaler.update()
                scheduler.step()
                average.update_parameters(self.model)
                self.optimizer.zero_grad()
        return [self.temperature, average.state_dict(), scaler.get_scale()]


class KfacRun:
    def __init__(self):
        self.example = runpy.run_path(KFAC_EXAMPLE)
        self.model = self.example["network"]()
        self.optimizer = self.example["KFAC"](self.model)
        self.state = None

    def train(self, start, stop):
        loss = self.example["train"](self.model, self.optimizer, start, stop)
        assert [group["layer"] for group in self.optimizer.param_groups] == [
            self.model[index] for index in (0, 4, 6)
        ]
        return loss


class LbfgsRun:
    """Its state is lists of tensors and None, and it holds its group's list as an attribute."""

    def __init__(self):
        self.model = nn.Linear(4, 2)
        self.optimizer = torch.optim.LBFGS(self.model.parameters(), lr=0.1, max_iter=2)
        self.state = None

    def train(self, start, stop):
        def closure():
            self.optimizer.zero_grad()
            loss = (self.model(torch.randn(64, 4)) - 1).square().mean()
            loss.backward()
            return loss

        return [self.optimizer.step(closure).item() for _ in range(start, stop)]


class Combined(torch.optim.Optimizer):
    """Holds optimizers in a list and code beside data, and its hook holds on to its state."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"rate": lambda count: 1 / count})
        self.parts = [torch.optim.Adam([model.weight]), torch.optim.RMSprop([model.bias])]
        state = self.state[model] = {"sizes": []}
        sizes = state["sizes"]
        handle = model.register_forward_hook(lambda _, args, output: sizes.append(output.norm()))
        self.layers = {model: {"handle": handle, "steps": 0, "state": state}}

    def step(self):
        ((layer, notes),) = self.layers.items()
        group = self.param_groups[0]
        notes["steps"] += 1
        group["count"] = group.get("count", 0) + notes["steps"]
        notes["state"].setdefault("basis", torch.linalg.eigh(layer.weight.grad))
        scale = self.state[layer]["basis"].eigenvalues[0] / sum(self.state[layer]["sizes"])
        layer.bias.grad += scale.detach() * group["rate"](group["count"])
        for part in self.parts:
            part.step()


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    """Its state dict holds the scheduler that it defers to."""

    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def get_lr(self):
        return [1e-3 * self.last_epoch * self.after.last_epoch]


class CombinedRun:
    def __init__(self):
        self.model = nn.Linear(4, 4)
        self.optimizer = Combined(self.model)
        adam = self.optimizer.parts[0]
        after = torch.optim.lr_scheduler.StepLR(adam, 3)
        self.state = {"after": after, "warm": WarmUp(adam, after)}

    def train(self, start, stop):
        for number in range(start, stop):
            self.model(torch.randn(3, 4)).square().mean().backward()
            if number % 3 == 2:
                self.optimizer.step()
                self.optimizer.zero_grad()
                for scheduler in self.state.values():
                    scheduler.step()
        return type(self.optimizer.layers[self.model]["handle"]).__name__


def finish(run, start):
    return run.train(start, 23), run.model.state_dict(), gradients_of(run.model)


def resume(make, file):
    run = make()
    return finish(run, gw.load_checkpoint(file, run.model, run.optimizer, state=run.state))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [AdamRun, KfacRun, LbfgsRun, CombinedRun])
def test_a_run_stopped_during_accumulation_resumes_bit_equal(make, tmp_path):
    run = make()
    run.train(0, 10)
    assert all(parameter.grad is not None for parameter in run.model.parameters())
    gw.save_checkpoint(tmp_path / "run.gw", run.model, run.optimizer, state=run.state, extra=10)
    assert_bit_equal(in_fresh_process(resume, make, tmp_path / "run.gw"), finish(run, 10))


@pytest.mark.parametrize("make", [AdamRun, KfacRun, CombinedRun])
@pytest.mark.parametrize("stop", [0, 10])
def test_a_run_goes_back_to_an_earlier_checkpoint(make, stop, tmp_path):
    run = make()
    if stop:
        run.train(0, stop)
    gw.save_checkpoint(tmp_path / "run.gw", run.model, run.optimizer, state=run.state)
    endings = []
    for _ in range(3):
        endings.append(gw.loads(gw.dumps(finish(run, stop), graph=False)))
        gw.load_checkpoint(tmp_path / "run.gw", run.model, run.optimizer, state=run.state)
    assert_bit_equal(endings[1:], endings[:2])


def test_the_kfac_example_learns(capsys):
    runpy.run_path(KFAC_EXAMPLE, run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert float(lines[2].split()[-1]) < 0.35 < float(lines[0].split()[-1])
    assert lines[3] == "the weights are bit-equal"


def round_trip(tmp_path, saved, restored, **options):
    gw.save_checkpoint(tmp_path / "run.gw", *saved, **options)
    return gw.load_checkpoint(tmp_path / "run.gw", *restored)


def test_gradients_stay_none_or_sparse_and_tensors_stay_in_place(tmp_path):
    def make():
        model = nn.ModuleList([nn.Embedding(9, 4, sparse=True), nn.Linear(4, 9), nn.Linear(2, 2)])
        model.append(nn.Linear(4, 9))
        model[3].weight = model[1].weight
        model.register_buffer("cache", torch.rand(3), persistent=False)
        return model

    model, other = make(), make()
    model[1](model[0](torch.tensor([1, 1, 5]))).sum().backward()
    other[2](torch.ones(2)).sum().backward()
    addresses = [parameter.data_ptr() for parameter in other.parameters()]

    round_trip(tmp_path, [model], [other])

    assert_bit_equal(gradients_of(other), gradients_of(model))
    assert other[0].weight.grad.is_sparse
    assert other[2].weight.grad is None
    assert_bit_equal([other.state_dict(), other.cache], [model.state_dict(), model.cache])
    assert [parameter.data_ptr() for parameter in other.parameters()] == addresses


class Flat(torch.optim.Optimizer):
    """Keeps views of the weights, one buffer for all gradients, and state of a wider dtype."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.views = {model: model.weight.data[1]}
        self.bucket = torch.zeros(6, dtype=torch.bfloat16)
        model.weight.grad, model.bias.grad = self.bucket[:4].view(2, 2), self.bucket[4:]
        self.history = collections.defaultdict(lambda: collections.deque(maxlen=2))
        self.state[model.weight] = {"master": torch.rand(2, 2), "phase": "warm", "of": {model}}
        self.inner = torch.optim.SGD(self.param_groups, lr=random.random())


def test_an_optimizers_insides_come_back_as_they_were(tmp_path):
    model, other = (nn.Linear(2, 2, dtype=torch.bfloat16) for _ in range(2))
    optimizer, restored = Flat(model), Flat(other)
    optimizer.bucket.normal_()
    optimizer.history[model].extend([1, 2, 3])
    optimizer.inner.state[model.bias]["momentum_buffer"] = torch.rand(2)

    round_trip(tmp_path, [model, optimizer], [other, restored])

    assert restored.views[other].data_ptr() == other.weight[1].data_ptr()
    assert other.weight.grad.data_ptr() == restored.bucket.data_ptr()
    assert_bit_equal(restored.bucket, optimizer.bucket)
    assert (list(restored.history[other]), restored.history[other].maxlen) == ([2, 3], 2)
    assert restored.history["new"].maxlen == 2
    expected = optimizer.state[model.weight] | {"of": {other}}
    assert_bit_equal(restored.state[other.weight], expected)
    assert_bit_equal(restored.inner.state[other.bias], optimizer.inner.state[model.bias])
    assert restored.inner.param_groups[0] is restored.param_groups[0]
    assert restored.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]


def test_one_live_container_takes_two_that_have_parted(tmp_path):
    models = nn.Linear(2, 2), nn.Linear(2, 2)
    saved, restored = (torch.optim.SGD(model.parameters()) for model in models)
    saved.first, saved.second = [1], [2]
    restored.first = restored.second = []
    round_trip(tmp_path, [models[0], saved], [models[1], restored])
    assert (restored.first, restored.second) == ([1], [2])


class WithOwnStateDict(torch.optim.SGD):
    def __init__(self, model, rank):
        super().__init__([{"params": model.parameters(), "layer": model}], momentum=0.9)
        self.rank, self.count = rank, rank

    def state_dict(self):
        return {"base": super().state_dict(), "count": self.count}

    def load_state_dict(self, state):
        super().load_state_dict(state["base"])
        self.count = state["count"]


def test_an_optimizer_with_its_own_state_dict_decides_what_its_state_is(tmp_path):
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    optimizer, restored = WithOwnStateDict(model, 3), WithOwnStateDict(other, 5)
    optimizer.state[model]["x"] = model(torch.rand(2))
    round_trip(tmp_path, [model, optimizer], [other, restored])
    assert (restored.rank, restored.count) == (5, 3)
    assert restored.param_groups[0]["layer"] is other
    assert_bit_equal(restored.state[other], optimizer.state[model])


def test_an_attribute_that_is_not_data_is_named(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.statistics = [nn.ReLU()]
    with pytest.warns(UserWarning, match=r"optimizer\.statistics\[0\] is a ReLU"):
        gw.save_checkpoint(tmp_path / "run.gw", model, optimizer)
    del optimizer.statistics
    optimizer.state[model]["helper"] = object()
    with pytest.raises(gw.GraphError, match=r"optimizer\.state\[Lin"):
        gw.save_checkpoint(tmp_path / "run.gw", model, optimizer)


@dataclasses.dataclass
class Progress:
    loss: torch.Tensor
    seen: set


def test_extra_keeps_values_and_never_graphs_or_hooks(tmp_path):
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    model.weight.register_hook(torch.neg)
    loss = model(torch.rand(2)).sum()
    loss.backward()
    lookalike = ("gradwire.reference", "module", "model", "")
    extra = {"progress": Progress(loss, {1, 2}), "layer": model, "tuple": lookalike}
    gw.save_checkpoint(tmp_path / "run.gw", model, extra=extra)

    loaded = gw.load_checkpoint(tmp_path / "run.gw", other, allow=[Progress])

    assert loaded == {"progress": Progress(loss, {1, 2}), "layer": other, "tuple": lookalike}
    assert not loaded["progress"].loss.requires_grad


def test_a_stage_and_its_module_share_checkpoints(tmp_path):
    model = small_network()
    stage = gw.stage(small_network(), torch.randn(3, 4))
    optimizer, restored = (torch.optim.Adam(each.parameters()) for each in (model, stage))
    model(torch.randn(3, 4)).sum().backward()
    optimizer.step()
    round_trip(tmp_path, [model, optimizer], [stage, restored])
    optimizer.step()
    restored.step()
    assert_bit_equal(stage.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_lazy_module_takes_its_shape_from_the_file(tmp_path):
    model, other = (nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()) for _ in range(2))
    model(torch.rand(4, 3)).square().sum().backward()
    round_trip(tmp_path, [model], [other])
    assert_bit_equal(gradients_of(other), gradients_of(model))
    assert_bit_equal(other.state_dict(), model.state_dict())


def test_a_fused_optimizer_resumes_in_another_memory_format(tmp_path):
    models = [nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)]
    runs = [(model, torch.optim.Adam(model.parameters(), fused=True)) for model in models]
    models[0](torch.randn(2, 3, 5, 5)).square().sum().backward()
    runs[0][1].step()
    round_trip(tmp_path, *runs)
    for _, optimizer in runs:
        optimizer.step()
    torch.testing.assert_close(models[1].weight, models[0].weight)


def test_a_scaler_is_saved_between_backward_and_step(tmp_path):
    file, models = tmp_path / "run.gw", [nn.Linear(2, 2), nn.Linear(2, 2)]
    runs = [(model, torch.optim.SGD(model.parameters())) for model in models]
    scalers = [torch.amp.GradScaler("cpu"), torch.amp.GradScaler("cpu", init_scale=1.0)]
    scalers[0].scale(models[0](torch.randn(2)).sum()).backward()
    gw.save_checkpoint(file, *runs[0], state={"scaler": scalers[0]})
    scalers[0].unscale_(runs[0][1])
    with pytest.raises(gw.GraphError, match=r"state\.scaler has unscaled the gradients"):
        gw.save_checkpoint(file, *runs[0], state={"scaler": scalers[0]})
    gw.load_checkpoint(file, *runs[1], state={"scaler": scalers[1]})
    for scaler, (_, optimizer) in zip(scalers, runs, strict=True):
        scaler.step(optimizer)
    assert_bit_equal(models[1].state_dict(), models[0].state_dict())


def test_a_run_goes_back_from_after_its_scaler_has_unscaled(tmp_path):
    model, scaler = nn.Linear(2, 2), torch.amp.GradScaler("cpu")
    plain, x = copy.deepcopy(model), torch.randn(2)
    optimizer = torch.optim.SGD(model.parameters())
    scaler.scale(model(x).sum()).backward()
    gw.save_checkpoint(tmp_path / "run.gw", model, optimizer, state={"scaler": scaler})
    scaler.unscale_(optimizer)
    gw.load_checkpoint(tmp_path / "run.gw", model, optimizer, state={"scaler": scaler})
    scaler.step(optimizer)
    plain(x).sum().backward()
    torch.optim.SGD(plain.parameters()).step()
    assert_bit_equal(model.state_dict(), plain.state_dict())


def test_a_deque_comes_back_with_the_bound_that_it_had(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.losses = collections.deque([1, 2, 3], maxlen=5)
    gw.save_checkpoint(tmp_path / "run.gw", model, optimizer)
    optimizer.losses = collections.deque(maxlen=2)
    gw.load_checkpoint(tmp_path / "run.gw", model, optimizer)
    assert (list(optimizer.losses), optimizer.losses.maxlen) == ([1, 2, 3], 5)
