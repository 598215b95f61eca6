"""Checkpoints that release 2.0 stored resume for ever, and end as a run that never stopped."""

import contextlib
import dataclasses
import enum
import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from support.compare import gradients_of
from support.links import serving
from support.stored import FOLDER, ramp, with_ramps, write_missing

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def network(start=0):
    back = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 2))
    return with_ramps(nn.Sequential(nn.Linear(2, 3), back), start)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.125, momentum=0.5)


def backward(model, batch):
    model(ramp(4, 2, start=batch)).square().mean().backward()


def train(model, optimizer, *batches):
    for batch in batches:
        backward(model, batch)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


# What lies beside the state dicts


class Phase(enum.Enum):
    WARMING = 1
    STEADY = 2


@dataclasses.dataclass
class Average:
    value: torch.Tensor


Phase.__module__ = Average.__module__ = "stored_checkpoints"


class Run:
    """Its first layer is frozen, its second is wrapped, and one parameter is outside the model."""

    def __init__(self):
        front, back = network()
        self.model = nn.Sequential(front.requires_grad_(False), nn.DataParallel(back))
        self.scale, self.head = nn.Parameter(torch.ones(())), back[3]
        self.optimizer = torch.optim.SGD([*back.parameters(), self.scale], lr=0.125, momentum=0.5)
        self.optimizer.phase, self.optimizer.activation = Phase.WARMING, nn.Tanh
        self.optimizer.watched = None
        self.head.updates = 0

    def go(self, batch):
        """It never zeroes the gradients, so the next step needs those of the checkpoint."""
        backward(lambda x: self.model(x) * self.scale, batch)
        self.optimizer.step()
        for each in self.head.weight, self.scale:
            each.main_grad = getattr(each, "main_grad", 0) + each.grad.double()
            each.count = getattr(each, "count", 0) + 1
        self.optimizer.state[self.head.bias]["mean"] = Average(self.head.bias.grad / 2)
        self.optimizer.phase, self.optimizer.watched = Phase.STEADY, self.model[1]
        return self

    def numbers(self):
        state = self.optimizer.state_dict()["state"].values()
        return {
            "weights": [self.model.state_dict(), self.scale],
            "gradients": [x.grad for x in self.optimizer.param_groups[0]["params"]],
            "attributes": [vars(self.head.weight), vars(self.scale)],
            "momenta": [each["momentum_buffer"] for each in state],
            "mean": self.optimizer.state[self.head.bias]["mean"].value,
        }


def write_contents(path):
    run = Run().go(0)
    gw.save_checkpoint(path, run.model, run.optimizer, extra={"step": 1}, frozen=False)


def load_contents(run):
    return gw.load_checkpoint(FOLDER / "checkpoint.gw", run.model, run.optimizer, allow=[Average])


def test_attributes_classes_and_wrappers_resume():
    found, expected = Run(), Run().go(0)
    assert load_contents(found) == {"step": 1}
    assert (found.optimizer.phase, found.optimizer.activation) == (Phase.STEADY, nn.Tanh)
    assert found.optimizer.watched is found.model[1]
    assert_close(found.numbers(), expected.numbers())
    assert_close(found.go(1).numbers(), expected.go(1).numbers())


def test_the_digest_of_a_frozen_weight_still_tells_another():
    (run := Run()).model[0].weight[0, 0] += 1
    with pytest.raises(gw.GraphError, match=r"0\.weight was frozen, and has other"):
        load_contents(run)


def test_a_plain_number_that_differs_is_still_named():
    (run := Run()).head.updates = 5
    with pytest.warns(UserWarning, match="updates is 5 here and 0 in the file"):
        load_contents(run)


# Split models


@contextlib.contextmanager
def split(whole, **options):
    with serving(whole[1], **options) as address, gw.Remote(address) as remote:
        yield nn.Sequential(whole[0], remote)


def write_trainable(path):
    with split(network(), trainable=True) as model:
        train(model, optimizer := sgd(model), 0)
        backward(model, 1)
        gw.save_checkpoint(path, model, optimizer)


def test_a_run_with_a_trainable_server_resumes_inside_an_accumulation():
    train(expected := network(), other := sgd(expected), 0)
    backward(expected, 1)
    with split(whole := network(start=5), trainable=True) as model:
        gw.load_checkpoint(FOLDER / "split-trainable.gw", model, optimizer := sgd(model))
        assert_close({x: y.cpu() for x, y in gradients_of(model).items()}, gradients_of(expected))
        train(model, optimizer, 2, 3)
    train(expected, other, 2, 3)
    assert_close(whole.state_dict(), expected.state_dict())


def write_one_side(side, path):
    whole = network()
    with split(whole, optimizer=(far := sgd(whole[1]))) as model:
        train(model, optimizer := sgd(model), 0, 1)
        if side == "client":
            gw.save_checkpoint(path, model, optimizer)
    if side == "server":
        gw.save_checkpoint(path, whole[1], far)


def test_a_client_and_a_server_with_its_own_optimizer_resume():
    whole = network(start=5)
    gw.load_checkpoint(FOLDER / "split-server.gw", whole[1], far := sgd(whole[1]))
    with split(whole, optimizer=far) as model:
        gw.load_checkpoint(FOLDER / "split-client.gw", model, optimizer := sgd(model))
        train(model, optimizer, 2, 3)
    train(expected := network(), sgd(expected), 0, 1, 2, 3)
    assert_close(whole.state_dict(), expected.state_dict())


def test_that_client_still_tells_a_server_at_another_step():
    whole = network()
    with (
        split(whole, optimizer=sgd(whole[1])) as model,
        pytest.raises(gw.GraphError, match=r"made \[2\] steps, and that has made \[0\]"),
    ):
        gw.load_checkpoint(FOLDER / "split-client.gw", model, sgd(model))


if __name__ == "__main__":
    write_missing(
        {
            "checkpoint.gw": write_contents,
            "split-trainable.gw": write_trainable,
            "split-client.gw": functools.partial(write_one_side, "client"),
            "split-server.gw": functools.partial(write_one_side, "server"),
        }
    )
