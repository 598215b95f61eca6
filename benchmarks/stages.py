"""Making stages, and a stage beside torch.export's file and beside its own module."""

import functools
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn

import gradwire as gw
from benchmarks.harness import (
    best_times,
    in_new_process,
    print_table,
    print_times,
    with_peak_memory,
)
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


def split_distilgpt2(free: tuple[int, ...]) -> list[str]:
    """The architecture with random weights, which cost what trained ones do."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=6))
    tokens = torch.randint(model.config.vocab_size, (2, 16))
    weights = sum(each.nbytes for each in model.parameters())
    options = {"use_cache": False}
    start = time.process_time()
    shapes = (dict.fromkeys(free, torch.export.Dim.AUTO), None)
    torch.export.export(model, (tokens,), options, dynamic_shapes=shapes)
    exporting = time.process_time() - start
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):  # Its embedding is tied across the cut.
        _, peak = with_peak_memory(
            lambda: gw.split(model, (tokens,), options, after=["transformer.h.2"], free=free)
        )
    seconds = time.process_time() - start
    return [f"{seconds:.1f}", f"{seconds / exporting:.1f}", f"{peak / weights:.2f}"]


if __name__ == "__main__":
    print_table(
        "DistilGPT-2, 2 x 16 tokens: split in two",
        ["Free sizes", "CPU seconds", "time / one torch.export", "extra memory / weights"],
        [
            [name, *in_new_process(split_distilgpt2, free)]
            for name, free in [("batch", (0,)), ("batch and length", (0, 1))]
        ],
    )
    compare("ResNet-18, 2 images", resnet18(), torch.randn(2, 3, 224, 224), calls=1)
    compare("Transformer, 4 layers of 128", transformer_encoder(128, 4), torch.randn(4, 32, 128), 2)
    compare("100 small layers", small_layers(), torch.randn(4, 16), calls=10)
