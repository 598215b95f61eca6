"""Each codec through `dumps` and `loads`, checksums included, beside a plain copy."""

from functools import partial
from time import thread_time
from typing import NamedTuple

import torch
from torch import Tensor

import gradwire as gw
from benchmarks.harness import best_times, print_table
from benchmarks.workloads import huge_page_copy

CODECS = [None, "sparse", "fp16", "bf16", "int8", "rot8", "rot4", "zstd"]


class Result(NamedTuple):
    """All as shares: of the tensor's size, of the copy's speed, and of the largest element."""

    size: float
    encoding: float
    decoding: float
    error: float


def measure(x: Tensor, codec: str | None, rounds: int = 15) -> Result:
    encode = partial(gw.dumps, x, graph=False, codec=codec)
    blob = encode()
    contenders = {
        "copy": partial(huge_page_copy, x),
        "encode": encode,
        "decode": partial(gw.loads, blob),
    }
    times = best_times(contenders, rounds=rounds, clock=thread_time)
    error = ((gw.loads(blob) - x).abs().max() / x.abs().max()).item()
    speeds = times["copy"] / times["encode"], times["copy"] / times["decode"]
    return Result(len(blob) / x.nbytes, *speeds, error)


def main() -> None:
    x = torch.randn(16 << 20).relu()
    results = {codec: measure(x, codec) for codec in CODECS}
    print_table(
        "64 MiB of float32 after a ReLU",
        [
            "Codec",
            "size / uncoded",
            "encode, speed / memcpy",
            "decode, speed / memcpy",
            "largest error / largest element",
        ],
        [
            [f"`{codec}`", f"{size:.3f}", f"{encoding:.2f}", f"{decoding:.2f}", f"{error:.2g}"]
            for codec, (size, encoding, decoding, error) in results.items()
        ],
    )


if __name__ == "__main__":
    main()
