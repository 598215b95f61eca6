"""The cut that `plan` chooses, against every block's, on pretrained models through a paced relay.

One image is classified. The server is a process with one thread. The device is another, which
sleeps after its work so as to be SLOWDOWN times slower. `plan` is told the server's speed as a user
would find it: the model's FLOPs over its time.
"""

import contextlib
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import gradwire as gw
from benchmarks.harness import best_times, milliseconds, print_plot, print_table
from benchmarks.relays import Throttle
from benchmarks.servers import Ready, running

SLOWDOWN = 5
MODELS = {"ResNet-50": "microsoft/resnet-50", "ViT": "google/vit-base-patch16-224"}
BLOCK = re.compile(r"\w+\.(embedder|embeddings|pooler|layernorm)|.*\.layers?\.\d+")
SEND, HOME = "send the input", "stay at home"


class Tail(nn.Module):
    """The stages from any one on, so that one server stands behind every cut."""

    def __init__(self, stages: Sequence[nn.Module]) -> None:
        super().__init__()
        self.stages = nn.Sequential(*stages)

    def forward(self, x: Any, start: int) -> Any:
        return self.stages[start:](x)["logits"]


def serve_tail(file: Path, ready: Ready) -> None:
    gw.serve(Tail(gw.load(file)).eval(), 0, ready=ready, shared_memory=False)


def classifier(
    front: nn.Sequential, remote: gw.Remote | None, image: torch.Tensor
) -> Callable[[], Any]:
    @torch.no_grad()
    def classify() -> Any:
        start = time.perf_counter()
        x = front(image)
        time.sleep((SLOWDOWN - 1) * (time.perf_counter() - start))
        return x if remote is None else remote(x, len(front))

    return classify


def name_of(option: Any) -> str:
    return option.after[0] if option.after else HOME if option.tiers == [0] else SEND


def measure(
    model: nn.Module, image: torch.Tensor, cuts: list[str], rates: Sequence[float], rounds: int
) -> dict[float, dict[str, float]]:
    stages = nn.Sequential(*gw.split(model, (image,), after=cuts, free=()))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        gw.save(list(stages), file := Path(folder, "stages.gw"))
        (server,) = stack.enter_context(running({"tail": partial(serve_tail, file)})).values()
        times = {}
        for rate in rates:
            with gw.Remote(
                Throttle(server.address, rate * 1e6).address, shared_memory=False
            ) as remote:
                ways = {
                    name: classifier(stages[:at], remote, image)
                    for at, name in enumerate([SEND, *cuts])
                }
                times[rate] = best_times(
                    ways | {HOME: classifier(stages, None, image)}, rounds=rounds
                )
    return times


def row_of(options: list[Any], times: dict[str, float]) -> list[str]:
    planned, best = name_of(options[0]), min(times, key=times.__getitem__)
    return [
        planned,
        milliseconds(options[0].seconds),
        milliseconds(times[planned]),
        best,
        f"{times[planned] / times[best]:.2f}",
    ]


def compare(
    model: nn.Module, image: torch.Tensor, rates: Sequence[float], rounds: int
) -> dict[float, tuple[gw.Plan, dict[str, float]]]:
    description = gw.describe(model, (image,))
    with torch.no_grad():
        speed = description.flops / best_times({"": lambda: model(image)}, rounds=5)[""]
    plans = {
        rate: gw.plan(model, (image,), flops=[speed / SLOWDOWN, speed], mbit=rate) for rate in rates
    }
    chosen = {
        name_of(next(way for way in plan.alternatives if way.after)) for plan in plans.values()
    }
    offered = {name_of(way) for plan in plans.values() for way in plan.alternatives}
    # A plan names each place by its outermost module, so a stage's last block goes by the stage's
    # name.
    ends = {
        description[name].end
        for name in description.cuts
        if BLOCK.fullmatch(name) or name in chosen
    }
    cuts = [name for name in description.cuts if name in offered and description[name].end in ends]
    times = measure(model, image, cuts, rates, rounds)
    return {rate: (plans[rate], times[rate]) for rate in rates}


def report(results: dict[str, dict[float, tuple[gw.Plan, dict[str, float]]]]) -> None:
    header = [
        "Model",
        "Mbit/s",
        "Planned",
        "Predicted ms",
        "Measured ms",
        "Quickest when measured",
        "time / the best's",
    ]
    any_way, true_cuts, errors = [], [], []
    for name, by_rate in results.items():
        for rate, (plan, times) in by_rate.items():
            any_way.append([name, rate, *row_of(plan.alternatives, times)])
            inner = {cut: seconds for cut, seconds in times.items() if cut not in (SEND, HOME)}
            true_cuts.append(
                [name, rate, *row_of([way for way in plan.alternatives if way.after], inner)]
            )
            errors += [
                abs(way.seconds / times[name_of(way)] - 1)
                for way in plan.alternatives
                if name_of(way) in times
            ]
    print_table("All plans: each cut, sending the input, or running on the device", header, any_way)
    print_table("Only cuts that lie inside the model", header, true_cuts)
    errors.sort()
    print(
        f"\nOver all {len(errors)} measured ways, the prediction is off by "
        f"{errors[len(errors) // 2]:.0%} at the median, and by {errors[-1]:.0%} at the most."
    )


def main(rates: Sequence[float] = (10, 100, 1000), rounds: int = 2) -> None:
    from transformers import AutoModelForImageClassification

    image, results = torch.randn(1, 3, 224, 224), {}
    for name, path in MODELS.items():
        model = AutoModelForImageClassification.from_pretrained(path)
        results[name] = compare(model, image, rates, rounds)
    report(results)
    rate = rates[len(rates) // 2]
    title = f"ResNet-50 at {rate} Mbit/s: predicted time against cut"
    print_plot("planning", results["ResNet-50"][rate][0].plot, title)


if __name__ == "__main__":
    main()
