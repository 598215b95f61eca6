"""What it costs to record a forward, to send a graph and to run a loaded one."""

import functools
import io
import time
import warnings
from collections.abc import Callable

import torch
from torch import nn

import gradwire as gw
from benchmarks.harness import Prepared, best_times, print_times
from tests.support.models import resnet18, tiny_ops

cpu_times = functools.partial(best_times, clock=time.process_time)


class TinyOps(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return tiny_ops(x, 1000)


def recorded(model: nn.Module, x: torch.Tensor) -> tuple[torch.Tensor, "gw.Record"]:
    with gw.record() as record:
        return model(x), record


def recording(title: str, model: nn.Module, x: torch.Tensor, rounds: int) -> None:
    def with_modules() -> object:
        with gw.record(model) as record:
            return model(x), record

    contenders = {
        "eager": lambda: model(x),
        "record()": lambda: recorded(model, x),
        "record(model)": with_modules,
    }
    print_times(f"Forward: {title}", cpu_times(contenders, rounds=rounds), baseline="eager")


def crossing(title: str, model: nn.Module, x: torch.Tensor, rounds: int) -> None:
    def by_record() -> object:
        y, record = recorded(model, x)
        return gw.loads(gw.dumps(y, record=record))

    def by_trace() -> object:
        file = io.BytesIO()
        torch.jit.save(torch.jit.trace(model, x, check_trace=False), file)
        file.seek(0)
        return torch.jit.load(file)

    contenders = {
        "gradwire, no record": lambda: gw.loads(gw.dumps(model(x))),
        "gradwire, record": by_record,
        "torch.jit": by_trace,
    }
    times = cpu_times(contenders, rounds=rounds)
    print_times(f"Forward, write and read: {title}", times, baseline="gradwire, no record")


def backward(title: str, model: nn.Module, x: torch.Tensor, rounds: int) -> None:
    y, record = recorded(model, x)
    gradient = torch.randn_like(y)
    saved, replayed = gw.dumps(y, grads=False), gw.dumps(y, record=record, grads=False)

    def original() -> torch.Tensor:
        # A loaded graph's leaves start without a gradient, so these do too.
        model.zero_grad()
        x.grad = None
        return model(x)

    def timed(prepare: Callable[[], torch.Tensor]) -> Prepared:
        return Prepared(prepare, lambda root: root.backward(gradient))

    contenders = {
        "original": timed(original),
        "loaded, no record": timed(lambda: gw.loads(saved)),
        "loaded, record": timed(lambda: gw.loads(replayed)),
    }
    print_times(f"Backward: {title}", cpu_times(contenders, rounds=rounds), baseline="original")


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", message=".*torch.jit.*deprecated")
    for measure in recording, crossing, backward:
        measure("1000 tiny ops", TinyOps(), torch.randn(4, requires_grad=True), rounds=30)
        measure("ResNet-18, batch 2", resnet18(), torch.randn(2, 3, 224, 224), rounds=15)


if __name__ == "__main__":
    main()
