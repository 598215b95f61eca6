"""A stage beside torch.export's file, and beside the module that it was made from."""

import functools
import tempfile
from pathlib import Path

import torch
from torch import nn

import gradwire as gw
from benchmarks.harness import best_times, print_times
from tests.support.models import resnet18, transformer_encoder


def small_layers() -> nn.Module:
    return nn.Sequential(*(layer for _ in range(50) for layer in (nn.Linear(16, 16), nn.Tanh())))


def train_step(module: nn.Module, x: torch.Tensor) -> None:
    module(x).sum().backward()


@torch.no_grad()
def infer(module: nn.Module, x: torch.Tensor) -> None:
    module(x)


def compare(name: str, module: nn.Module, x: torch.Tensor, calls: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "stage.gw"), Path(folder, "program.pt2")
        gw.save(gw.stage(module, (x,)), ours)
        free = ({0: torch.export.Dim.AUTO},)
        torch.export.save(torch.export.export(module, (x,), dynamic_shapes=free), theirs)
        loaders = {
            "gw.load": lambda: gw.load(ours),
            "torch.export.load": lambda: torch.export.load(theirs),
            "torch.export.load, .module()": lambda: torch.export.load(theirs).module(),
        }
        print_times(f"{name}: load", best_times(loaders, rounds=7), baseline="gw.load")
        modules = {"eager": module, "stage": gw.load(ours)}
    for title, run, mode in [("forward and backward", train_step, True), ("eval", infer, False)]:
        runs = {key: functools.partial(run, each.train(mode), x) for key, each in modules.items()}
        print_times(f"{name}: {title}", best_times(runs, rounds=30, calls=calls), baseline="eager")


if __name__ == "__main__":
    compare("ResNet-18, 2 images", resnet18(), torch.randn(2, 3, 224, 224), calls=1)
    compare("Transformer, 4 layers of 128", transformer_encoder(128, 4), torch.randn(4, 32, 128), 2)
    compare("100 small layers", small_layers(), torch.randn(4, 16), calls=10)
