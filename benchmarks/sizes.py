"""The size of a message by each route, and the memory that recording takes."""

import torch
from torch import nn

import gradwire as gw
from benchmarks.harness import print_table
from tests.support import models
from tests.support.costs import peak_step_memory, size_budget


def workloads() -> dict[str, tuple[nn.Module, torch.Tensor]]:
    images = torch.randn(8, 3, 224, 224)
    return {
        "AlexNet's first half": (models.alexnet_front(), images),
        "ResNet-18": (models.resnet18(), images),
        "Transformer encoder": (models.transformer_encoder(256), torch.randn(8, 128, 256)),
        "LSTM": (models.Lstm(256), torch.randn(8, 128, 256)),
    }


def mebibytes(size: float) -> str:
    return f"{size / 2**20:.2f}"


def message_sizes(model: nn.Module, x: torch.Tensor) -> list[str]:
    with gw.record(model) as record:
        y = model(x)
    routes = [{}, {"record": record}, {"record": record, "weights": "ref"}, {"graph": False}]
    sizes = [len(gw.dumps(y, model=model, grads=False, **options)) for options in routes]
    return [*map(mebibytes, sizes), f"{sizes[2] / size_budget(model, x):.3f}"]


def peaks(model: nn.Module, x: torch.Tensor) -> list[str]:
    eager, recording = (peak_step_memory(model, x, record=record) for record in (False, True))
    return [mebibytes(eager), mebibytes(recording), f"{recording / eager:.3f}"]


def main() -> None:
    cases = workloads()
    print_table(
        "Message size in MiB, batch 8",
        ["", "no record", "record", 'record, `weights="ref"`', "cut", '`"ref"` / budget'],
        [[name, *message_sizes(*case)] for name, case in cases.items()],
    )
    print_table(
        "Peak tensor memory of a training step in MiB, batch 8",
        ["", "eager", "recording", "ratio"],
        [[name, *peaks(*case)] for name, case in cases.items()],
    )


if __name__ == "__main__":
    main()
