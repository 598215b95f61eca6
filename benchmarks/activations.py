"""The codecs on a real Transformer's activations: lossless ones by size, lossy ones by error."""

from functools import partial
from time import thread_time

import blosc2
import torch
from torch import Tensor

import gradwire as gw
from benchmarks.distilgpt2 import CutModel, token_rows
from benchmarks.harness import best_times, print_table


def lossless_row(hidden: Tensor) -> list[str]:
    raw = hidden.view(torch.uint8).numpy().tobytes()
    # Level 1 is gradwire's too, and blosc2's fastest.
    options = {"codec": blosc2.Codec.ZSTD, "clevel": 1, "filters": [blosc2.Filter.SHUFFLE]}
    pack = partial(blosc2.compress2, raw, typesize=hidden.itemsize, nthreads=1, **options)
    dump = partial(gw.dumps, hidden, codec="zstd")
    packed, blob = pack(), dump()
    contenders = {
        "pack": pack,
        "dump": dump,
        "unpack": partial(blosc2.decompress2, packed, nthreads=1),
        "load": partial(gw.loads, blob),
    }
    times = best_times(contenders, clock=thread_time)
    return [
        str(hidden.dtype).removeprefix("torch."),
        f"{len(blob) / len(raw):.3f}",
        f"{len(packed) / len(raw):.3f}",
        f"{times['pack'] / times['dump']:.2f}",
        f"{times['unpack'] / times['load']:.2f}",
    ]


def gradient_errors(model: CutModel, tokens: Tensor) -> dict[str, float]:
    exact = model.backpropagate(tokens, None, None)
    return {
        codec: ((model.backpropagate(tokens, codec, codec) - exact).norm() / exact.norm()).item()
        for codec in ("bf16", "int8", "rot8", "rot4")
    }


def main() -> None:
    model, rows = CutModel(), token_rows(128)
    with torch.no_grad():
        hidden = model.front(rows[:16])
    print_table(
        "`zstd` on 2048 tokens' activations, beside blosc2 with its shuffle and zstd",
        ["", "size", "blosc2's size", "encode, speed / blosc2", "decode, speed / blosc2"],
        [lossless_row(hidden), lossless_row(hidden.bfloat16())],
    )
    errors = gradient_errors(model, rows[:4])
    print_table(
        "The gradient at the cut for 512 tokens, with activations and gradients coded",
        ["Codec", "the error's norm / the gradient's", "error / `int8`'s"],
        [
            [f"`{codec}`", f"{error:.2%}", f"{error / errors['int8']:.2f}"]
            for codec, error in errors.items()
        ],
    )


if __name__ == "__main__":
    main()
