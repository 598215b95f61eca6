"""A CUDA tensor to bytes and back, beside the peers and beside the bus itself."""

import os
from collections.abc import Callable
from functools import partial

import safetensors.torch
import torch

import gradwire as gw
from benchmarks.harness import best_times, milliseconds, print_table
from benchmarks.serialization import FORMATS


def waited(call: Callable[[], object], staged_by_torch: bool = False) -> Callable[[], object]:
    def run() -> object:
        os.environ["GRADWIRE_CUDA"] = "0" if staged_by_torch else "1"
        result = call()
        torch.accelerator.synchronize()
        return result

    return run


def compare(device: torch.device, size: int, rounds: int = 15) -> None:
    x = torch.randn(size // 4, device=device).relu()
    pinned = torch.empty(x.shape, pin_memory=True)
    formats = {
        f"gradwire, `{codec}`": (partial(gw.dumps, graph=False, codec=codec), gw.loads)
        for codec in (None, "sparse", "bf16", "int8")
    }
    formats["torch.save"] = FORMATS["torch.save"]
    formats["safetensors"] = (
        safetensors.torch.save,
        lambda data: safetensors.torch.load(data)["x"].to(device),
    )
    pairs = {
        name: (partial(dump, {"x": x}), partial(load, dump({"x": x})))
        for name, (dump, load) in formats.items()
    }
    pairs["a bare copy to pinned memory"] = partial(pinned.copy_, x), partial(x.copy_, pinned)
    columns = []
    for side in 0, 1:
        contenders = {name: waited(pair[side]) for name, pair in pairs.items()}
        for name in "gradwire, `None`", "gradwire, `int8`":
            contenders[f"{name}, `GRADWIRE_CUDA=0`"] = waited(pairs[name][side], True)
        columns.append(best_times(contenders, rounds=rounds))
    print_table(
        f"{size >> 20} MiB of float32 after a ReLU",
        ["", "dump, ms", "load, ms"],
        [[name, *(milliseconds(times[name]) for times in columns)] for name in columns[0]],
    )


def main() -> None:
    if not torch.cuda.is_available():
        print("Not measured: this machine has no GPU.")
        return
    print(torch.cuda.get_device_name())
    for size in 1 << 20, 64 << 20:
        compare(torch.device("cuda"), size)


if __name__ == "__main__":
    main()
