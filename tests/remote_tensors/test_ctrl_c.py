"""Ctrl-C at any point of `offload`, `recall` or a training step loses nothing.

Python runs a signal's handler when a function starts and when a C function returns. So each trial
raises KeyboardInterrupt from a profiler, at one such point in gradwire's code.
"""

import contextlib
import copy
import inspect
import os
import sys

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.workers import is_far

PACKAGE = os.path.dirname(gw.__file__)
BATCH = torch.arange(40.0).view(10, 4).cos()
# A finalizer's exception is printed and dropped, as Python does for any program.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@contextlib.contextmanager
def at_each_point(visit):
    def profile(frame, event, _):
        code = frame.f_code
        is_ours = code.co_filename.startswith(PACKAGE) and not code.co_flags & inspect.CO_GENERATOR
        if is_ours and event in ("call", "c_return"):
            visit((code.co_filename, frame.f_lineno, frame.f_lasti))

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


class Training:
    """A model that has gradients and optimizer state, and whose second half can be offloaded."""

    def __init__(self, worker):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
        self.worker, self.far = worker, None
        self.step()

    def offload(self):
        self.far = self.worker.offload(self.model[1], timeout=5)

    def recall(self):
        self.far.recall()

    def step(self):
        self.optimizer.zero_grad()
        self.model(BATCH).square().mean().backward()
        self.optimizer.step()

    def state(self):
        weights = list(self.model.parameters())
        gradients = [each.grad for each in weights]
        return copy.deepcopy((weights, gradients, self.optimizer.state_dict()))


@contextlib.contextmanager
def offloading(worker):
    run, twin = Training(worker), Training(None)
    yield run.offload
    assert_bit_equal(run.state(), twin.state())
    run.step(), twin.step()
    assert_bit_equal(run.state(), twin.state())


@contextlib.contextmanager
def recalling(worker):
    run, twin = Training(worker), Training(None)
    run.offload()
    run.step(), twin.step()
    yield run.recall
    run.recall()
    assert not any(map(is_far, run.model.parameters()))
    assert_bit_equal(run.state(), twin.state())
    run.step(), twin.step()
    assert_bit_equal(run.state(), twin.state())


@contextlib.contextmanager
def stepping(worker):
    """As in one process, the step may stop between two weights. Training goes on from there."""
    run, twin = Training(worker), Training(None)
    run.offload()
    run.step(), twin.step()
    before = twin.state()[0]
    twin.step()
    yield run.step
    weights, _, optimizer_state = run.state()
    for weight, old, new in zip(weights, before, twin.model.parameters(), strict=True):
        assert weight.equal(old) or weight.equal(new)
    twin.model.load_state_dict(dict(zip(twin.model.state_dict(), weights, strict=True)))
    twin.optimizer.load_state_dict(optimizer_state)
    run.step(), twin.step()
    run.recall()
    assert_bit_equal(run.state(), twin.state())


def interrupt(trial, point):
    """Returns whether the call reached that point."""
    interrupts = []

    def visit(here):
        if here == point:
            # A notebook keeps the traceback too, and with it the frames' variables.
            interrupts.append(KeyboardInterrupt())
            raise interrupts[0]

    with trial as call:
        with contextlib.suppress(KeyboardInterrupt), at_each_point(visit):
            call()
        torch.set_grad_enabled(True)
    return bool(interrupts)


@pytest.mark.parametrize("stride", [12, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("trial", [offloading, recalling, stepping])
def test_nothing_is_lost(worker, trial, stride):
    for _ in range(2):  # The first run fills caches, at points that no later run reaches.
        visited = []
        with trial(worker) as call, at_each_point(visited.append):
            call()
    points, reached = list(dict.fromkeys(visited))[::stride], 0
    for point in points:
        try:
            reached += interrupt(trial(worker), point)
        except Exception as error:
            error.add_note(f"This came after Ctrl-C at line {point[1]} of {point[0]}.")
            raise
    assert reached > 0.8 * len(points) > 100 / stride
