"""A training step across a ReLU cut on a slow link, with each codec.

The link is loopback through a relay that paces each direction. The network is a small CNN for
32 by 32 images, cut after its first ReLU, and both parts train.
"""

import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import gradwire as gw
from benchmarks.harness import best_times, milliseconds, plot_times, print_plot, print_table
from benchmarks.relays import Throttle
from benchmarks.servers import running, serve_module

CODECS = [None, "sparse", "zstd", "bf16", "int8"]


class Step(NamedTuple):
    seconds: float
    size: int
    """Bytes on the wire, both ways together."""


def make_front() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU())


def make_back() -> nn.Module:
    layers = (
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, 2, 1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(4096, 10),
    )
    return nn.Sequential(*layers)


def make_optimizer(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, 0.01)


def make_step(remote: gw.Remote, batch: int) -> Callable[[], None]:
    images, labels = torch.randn(batch, 3, 32, 32), torch.randint(10, (batch,))
    model = nn.Sequential(make_front(), remote)
    optimizer = make_optimizer(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


def time_steps(bits_per_second: float, batch: int, rounds: int) -> dict[str, Step]:
    codecs = {str(codec): codec for codec in CODECS}
    far_sides = {
        name: partial(serve_module, make_back, make_optimizer, codec=codec)
        for name, codec in codecs.items()
    }
    with running(far_sides) as servers, contextlib.ExitStack() as stack:
        throttles, steps = {}, {}
        for name, codec in codecs.items():
            throttles[name] = Throttle(servers[name].address, bits_per_second)
            remote = stack.enter_context(gw.Remote(throttles[name].address, codec=codec))
            torch.manual_seed(0)  # Every codec gets the same activations.
            steps[name] = make_step(remote, batch)
        times = best_times(steps, rounds=rounds)
    return {name: Step(times[name], throttles[name].size // (rounds + 1)) for name in codecs}


def main() -> None:
    steps = time_steps(100e6, batch=32, rounds=8)
    print_table(
        "One step at 100 Mbit/s, with 4 MiB of activations",
        ["Codec", "MiB on the wire", "ms", "speed-up"],
        [
            [
                f"`{codec}`",
                f"{size / 2**20:.2f}",
                milliseconds(seconds),
                f"{steps['None'].seconds / seconds:.2f}",
            ]
            for codec, (seconds, size) in steps.items()
        ],
    )
    times = {codec: step.seconds for codec, step in steps.items()}
    print_plot("slow_link", lambda: plot_times("A step at 100 Mbit/s", {"Codec": times}))


if __name__ == "__main__":
    main()
