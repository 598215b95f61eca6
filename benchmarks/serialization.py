"""Tensors to bytes and back, in memory. Only gradwire checks what it reads."""

import io
import pickle
import time
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch

import gradwire as gw
from benchmarks.harness import best_times, milliseconds, print_table
from tests.support.models import resnet18

Tensors = dict[str, torch.Tensor]


def torch_dumps(tensors: Tensors) -> bytes:
    file = io.BytesIO()
    torch.save(tensors, file)
    return file.getvalue()


FORMATS: dict[str, tuple[Callable[[Tensors], bytes], Callable[[bytes], Any]]] = {
    "gradwire": (gw.dumps, gw.loads),
    "safetensors": (safetensors.torch.save, safetensors.torch.load),
    "torch.save": (torch_dumps, lambda data: torch.load(io.BytesIO(data))),
    "pickle 5": (lambda tensors: pickle.dumps(tensors, 5), pickle.loads),
}


def compare(title: str, tensors: Tensors, calls: int = 1) -> None:
    writers, readers = {}, {}
    for name, (dumps, loads) in FORMATS.items():
        data = dumps(tensors)
        torch.testing.assert_close(dict(loads(data)), tensors, rtol=0, atol=0)
        writers[name] = lambda dumps=dumps: dumps(tensors)
        readers[name] = lambda loads=loads, data=data: loads(data)
    writing, reading = (
        best_times(contenders, rounds=10, calls=calls, clock=time.process_time)
        for contenders in (writers, readers)
    )
    rows = [
        (
            name,
            milliseconds(writing[name]),
            f"{writing[name] / writing['gradwire']:.2f}",
            milliseconds(reading[name]),
            f"{reading[name] / reading['gradwire']:.2f}",
        )
        for name in FORMATS
    ]
    print_table(title, ["", "dump, ms", "/ gradwire", "load, ms", "/ gradwire"], rows)


def main() -> None:
    torch.set_num_threads(1)  # The peers use one.
    compare("One tensor of 4 KiB", {"x": torch.randn(2**10)}, calls=100)
    compare("One tensor of 64 MiB", {"x": torch.randn(2**24)})
    compare("ResNet-18's state dict: 122 tensors, 45 MiB", dict(resnet18().state_dict()))


if __name__ == "__main__":
    main()
