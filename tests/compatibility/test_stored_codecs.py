"""The codecs of format 1.1 decode for ever. As a program, this writes the file if it is missing.

The file is a stream of messages: for each codec, a coded one and then a digest of what it gave.
"""

import hashlib
import math
from pathlib import Path

import torch

import gradwire as gw

FILE = Path(__file__).parent / "version1.1" / "codecs.gw"
CODECS = ["rot8", "rot4", "zstd"]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def make(codec):
    if codec == "zstd":
        # The last has two chunks of planes, and compresses well enough to keep.
        ramp = (torch.arange(66_000, dtype=torch.int32) // 4 + 0x3F800000).view(torch.float32)
        return [*(torch.randn(700).to(dtype) for dtype in DTYPES[1:]), ramp]
    x = torch.cat([torch.randn(128) ** 3, torch.rand(128), torch.randn(40)])
    x[-3:] = torch.tensor([math.inf, -math.inf, math.nan])
    return [x.to(dtype, copy=True) for dtype in DTYPES]


def digests(tensors):
    return [hashlib.sha256(x.view(torch.uint8).numpy()).hexdigest() for x in tensors]


def test_the_stored_blocks_give_what_they_gave():
    with FILE.open("rb") as file:
        for _ in CODECS:
            assert digests(gw.load(file)) == gw.load(file)
        assert not file.read()


if __name__ == "__main__":
    torch.manual_seed(0)
    with FILE.open("xb") as file:
        for codec in CODECS:
            message = gw.dumps(make(codec), graph=False, codec=codec)
            file.write(message + gw.dumps(digests(gw.loads(message))))
