"""Measures of size and memory, for the tests and the benchmarks."""

import contextlib
import itertools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradwire as gw


class _Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = self.drawn_bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        # Autograd detaches each result that it saves, which is no op of the program.
        self.ops += op is not torch.ops.aten.detach.default
        if op.overloadpacket in (torch.ops.aten.bernoulli_, torch.ops.aten.bernoulli):
            self.drawn_bytes += result.numel() / 8
        return result


def size_budget(forward, x):
    """1.05 times a forward's input, output and dropout masks (as bits), plus 200 bytes an op."""
    with _Counter() as counter:
        y = forward(x)
    return 1.05 * (x.nbytes + y.nbytes + counter.drawn_bytes) + 200 * counter.ops


def peak_memory(function):
    """The most bytes that torch's allocator holds at once for a call."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.nbytes()]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def peak_step_memory(model, x, *, record):
    """The peak of a forward and backward pass, with the record alive to the end.

    The weights and the input are not counted, so a ratio of two peaks is on the strict side.
    """

    def step():
        with gw.record(model) if record else contextlib.nullcontext() as kept:
            loss = model(x).square().mean()
        loss.backward()
        return kept

    model.zero_grad()
    return peak_memory(step)
