"""What it costs to record a forward, to send a graph and to run a loaded one."""

import functools
import io
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradwire as gw
from benchmarks.harness import (
    Prepared,
    best_times,
    milliseconds,
    plot_times,
    print_plot,
    print_table,
    print_times,
)
from tests.support.models import resnet18, tiny_ops

cpu_times = functools.partial(best_times, clock=time.process_time)


class TinyOps(nn.Module):
    def __init__(self, count: int = 1000) -> None:
        super().__init__()
        self.count = count

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return tiny_ops(x, self.count)


class ScaledSines(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.full((4,), 1.01))

    def forward(self, y: torch.Tensor) -> torch.Tensor:
        w = self.w
        for _ in range(500):
            y = (y * w).sin()
        return y


def recorded(model: nn.Module, x: torch.Tensor) -> tuple[torch.Tensor, "gw.Record"]:
    with gw.record() as record:
        return model(x), record


class EmptyMode(TorchDispatchMode):
    """What PyTorch charges for showing ops to anyone."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op._op(*args, **(kwargs or {}))


def recording(title: str, model: nn.Module, x: torch.Tensor, rounds: int) -> None:
    def with_modules() -> object:
        with gw.record(model) as record:
            return model(x), record

    def in_empty_mode() -> object:
        with EmptyMode():
            return model(x)

    contenders = {
        "eager": lambda: model(x),
        "an empty dispatch mode": in_empty_mode,
        "record()": lambda: recorded(model, x),
        "record(model)": with_modules,
    }
    times = cpu_times(contenders, rounds=rounds)
    baselines = times["eager"], times["an empty dispatch mode"]
    print_table(
        f"Forward: {title}",
        ["", "ms", "time / eager", "time / an empty dispatch mode"],
        [
            [name, milliseconds(seconds), *(f"{seconds / base:.2f}" for base in baselines)]
            for name, seconds in times.items()
        ],
    )


def by_record(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    y, record = recorded(model, x)
    return gw.loads(gw.dumps(y, record=record))


def by_saved_tensors(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return gw.loads(gw.dumps(model(x)))


def by_trace(model: nn.Module, x: torch.Tensor) -> object:
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, x, check_trace=False), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def by_export(model: nn.Module, x: torch.Tensor) -> object:
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    return torch.export.load(io.BytesIO(file.getvalue()))


OUR_ROUTES = {"gradwire, record": by_record, "gradwire, no record": by_saved_tensors}


def time_beside_jit(model: nn.Module, x: torch.Tensor, rounds: int) -> dict[str, float]:
    routes = {**OUR_ROUTES, "torch.jit": by_trace}
    contenders = {name: functools.partial(route, model, x) for name, route in routes.items()}
    return cpu_times(contenders, rounds=rounds)


def time_crossing(model: nn.Module, x: torch.Tensor, rounds: int) -> dict[str, float]:
    times = time_beside_jit(model, x, rounds)
    # An export takes seconds, which a few rounds measure well enough.
    return times | cpu_times({"torch.export": lambda: by_export(model, x)}, rounds=2)


def crossing(title: str, model: nn.Module, x: torch.Tensor, rounds: int) -> None:
    times = time_crossing(model, x, rounds)
    print_times(f"Forward, write and read: {title}", times, baseline="gradwire, record")
    if isinstance(model, TinyOps):
        print_plot("graphs", lambda: plot_times("Forward, write and read", {title: times}))


def microseconds_per_op(count: int, rounds: int) -> dict[str, float]:
    model, x = TinyOps(count), torch.randn(4, requires_grad=True)
    routes = {"eager forward": TinyOps.forward, **OUR_ROUTES}
    contenders = {name: functools.partial(route, model, x) for name, route in routes.items()}
    times = cpu_times(contenders, rounds=rounds)
    return {name: seconds / count * 1e6 for name, seconds in times.items()}


def scaling() -> None:
    costs = {
        count: microseconds_per_op(count, 5 if count > 1000 else 30)
        for count in (1000, 10_000, 100_000)
    }
    print_table(
        "Forward, write and read: µs for each op of a chain",
        ["ops", *costs[1000]],
        [[f"{count:,}", *(f"{cost:.1f}" for cost in row.values())] for count, row in costs.items()],
    )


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


def scaled_sines() -> None:
    title, model, x = (
        "500 rounds of `(y * w).sin()`",
        ScaledSines(),
        torch.randn(4, requires_grad=True),
    )
    recording(title, model, x, rounds=30)
    times = time_beside_jit(model, x, rounds=12)
    print_times(f"Forward, write and read: {title}", times, baseline="gradwire, record")


def add_to_row(out: torch.Tensor, step: int, row: torch.Tensor) -> None:
    out[step] += row


def multiply_row(out: torch.Tensor, step: int, row: torch.Tensor) -> None:
    out[step] *= row


ROW_WRITES: dict[str, Callable[[torch.Tensor, int, torch.Tensor], object]] = {
    "`out[t] = row`": torch.Tensor.__setitem__,
    "`out[t] += row`": add_to_row,
    "`out[t] *= row`": multiply_row,
}


def time_row_writes(write: Callable[[torch.Tensor, int, torch.Tensor], object]) -> dict[str, float]:
    row = torch.randn(8, requires_grad=True)

    def forward() -> torch.Tensor:
        out = torch.ones(100, 8)
        for step in range(100):
            write(out, step, row)
        return out.sum()

    message = gw.dumps(forward())
    contenders = {
        "backward": Prepared(forward, torch.Tensor.backward),
        "dumps": Prepared(forward, gw.dumps),
        "loads": lambda: gw.loads(message),
    }
    return cpu_times(contenders, rounds=15)


def slice_assignments() -> None:
    rows = []
    for name, write in ROW_WRITES.items():
        times = time_row_writes(write)
        ratios = (f"{times[step] / times['backward']:.1f}" for step in ("dumps", "loads"))
        rows.append([name, milliseconds(times["backward"]), *ratios])
    print_table(
        "100 writes to rows of a tensor, with no record",
        ["", "backward, ms", "`dumps` / backward", "`loads` / backward"],
        rows,
    )


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", message=".*torch.jit.*deprecated")
    for measure in recording, crossing, backward:
        measure("1000 tiny ops", TinyOps(), torch.randn(4, requires_grad=True), rounds=30)
        measure("ResNet-18, batch 8", resnet18(), torch.randn(8, 3, 224, 224), rounds=12)
    scaled_sines()
    slice_assignments()
    scaling()


if __name__ == "__main__":
    main()
