"""A run that stops at a checkpoint and resumes in a new process ends as if it had not stopped."""

import collections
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


def finish(run, start):
    return run.train(start, 23), run.model.state_dict(), gradients_of(run.model)


def resume(make, file):
    run = make()
    return finish(run, gw.load_checkpoint(file, run.model, run.optimizer, state=run.state))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [AdamRun, KfacRun, LbfgsRun])
def test_a_run_stopped_during_accumulation_resumes_bit_equal(make, tmp_path):
    run = make()
    run.train(0, 10)
    assert all(parameter.grad is not None for parameter in run.model.parameters())
    gw.save_checkpoint(tmp_path / "run.gw", run.model, run.optimizer, state=run.state, extra=10)
    assert_bit_equal(in_fresh_process(resume, make, tmp_path / "run.gw"), finish(run, 10))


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
    optimizer.statistics = [object()]
    with pytest.warns(UserWarning, match=r"optimizer\.statistics\[0\] is a object"):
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


def test_a_lazy_module_takes_its_shape_from_the_file(tmp_path):
    model, other = nn.Linear(3, 2), nn.LazyLinear(2)
    model(torch.rand(3)).sum().backward()
    round_trip(tmp_path, [model], [other])
    assert_bit_equal(gradients_of(other), gradients_of(model))
