"""What it costs to describe a network, beside TorchLens, and to inspect a large file."""

import functools
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn

import gradwire as gw
from benchmarks.harness import best_times, milliseconds, print_table
from tests.support.models import resnet18

cpu_times = functools.partial(best_times, clock=time.process_time)

# It reports what the command read from the file, and whether it imported torch.
COUNTED_COMMAND = """
import contextlib, io, sys
from gradwire._cli import main, reading
counts, read = [], reading.Source.readinto
reading.Source.readinto = lambda *arguments: counts.append(read(*arguments)) or counts[-1]
with contextlib.redirect_stdout(io.StringIO()):
    assert main(sys.argv[1:]) == 0
print(sum(counts), "torch" in sys.modules)
"""


def described(model: nn.Module, x: torch.Tensor, values: bool = False) -> "gw.Description":
    with gw.record(model, values=values) as record:
        model(x)
    return gw.describe(record)


def beside_torchlens(batches: list[int]) -> None:
    model = resnet18()
    inputs = {batch: torch.randn(batch, 3, 224, 224) for batch in batches}
    times = {}
    for batch, x in inputs.items():
        contenders = {
            "forward": lambda x=x: model(x),
            "gradwire, structure": lambda x=x: described(model, x),
            "gradwire, activations": lambda x=x: described(model, x, True),
            "gradwire, activations and statistics": lambda x=x: described(model, x, True).to_dict(),
        }
        times[batch] = cpu_times(contenders, rounds=15)

    # TorchLens leaves torch's functions wrapped, which would slow the others, so it goes last.
    import torchlens

    warnings.filterwarnings("ignore", module="torchlens")
    for batch, x in inputs.items():
        contenders = {
            f"TorchLens, {work}": functools.partial(
                torchlens.trace,
                model,
                x,
                capture=torchlens.options.CaptureOptions(layers_to_save=kept),
            )
            for work, kept in [("structure", "none"), ("activations", "all")]
        }
        found = times[batch] | cpu_times(contenders, rounds=5)
        rows = []
        for name, seconds in found.items():
            peer = found.get(name.replace("gradwire", "TorchLens")) if "gradwire" in name else None
            ratios = f"{seconds / found['forward']:.2f}", f"{peer / seconds:.1f}" if peer else ""
            rows.append([name, milliseconds(seconds), *ratios])
        print_table(
            f"Recording and describing ResNet-18, batch {batch}; TorchLens {torchlens.__version__}",
            ["", "ms", "time / forward", "TorchLens / time"],
            rows,
        )


def microseconds_per_op(count: int) -> dict[str, float]:
    """A block makes three ops: a transpose, a product and a tanh."""
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(count // 3)]
    model, x = nn.Sequential(*blocks), torch.randn(2, 4)
    with gw.record(model) as record:
        output = model(x)
    message = gw.dumps(output, record=record, model=model)
    description = gw.describe(record)
    contenders = {
        "a record": lambda: gw.describe(record),
        "a tensor": lambda: gw.describe(output),
        "a message": lambda: gw.describe(message),
        "`to_dict()`": description.to_dict,
        "`str()`": description.to_table,
    }
    times = cpu_times(contenders, rounds=2 if count > 10_000 else 7)
    return {name: seconds / len(description.ops) * 1e6 for name, seconds in times.items()}


def scaling() -> None:
    costs = {count: microseconds_per_op(count) for count in (1000, 10_000, 100_000)}
    print_table(
        "Describing, and showing the description: µs for each op, with a module call for each",
        ["ops", *costs[1000]],
        [[f"{count:,}", *(f"{cost:.1f}" for cost in row.values())] for count, row in costs.items()],
    )


def command_row(name: str, path: Path) -> list[str]:
    command = [sys.executable, "-c", COUNTED_COMMAND, name, str(path)]
    run = functools.partial(subprocess.check_output, command, text=True)
    count, has_torch = run().split()
    seconds = best_times({name: run}, rounds=5)[name]
    size = f"{path.stat().st_size / 2**20:,.0f}"
    return [f"`gradwire {name}`", size, milliseconds(seconds), f"{int(count):,}", has_torch]


def commands() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights.gw")
        for size in 1 << 20, 1 << 30:
            gw.save({f"weight{at}": torch.ones(size // 1024) for at in range(256)}, path)
            rows += [command_row(name, path) for name in ("inspect", "verify")]
    print_table(
        "A file of 256 tensors, by the wall clock and with the interpreter's start",
        ["", "file, MiB", "ms", "bytes read", "imports torch"],
        rows,
    )


def main() -> None:
    torch.set_num_threads(1)
    scaling()
    commands()
    beside_torchlens([1, 8])


if __name__ == "__main__":
    main()
