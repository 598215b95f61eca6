"""Masks as bits, against NumPy's packing."""

import numpy
import pytest
import torch

from gradwire._format import masks


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.float16, torch.float32, torch.float64, torch.complex128]
)
@pytest.mark.parametrize("count", [0, 1, 7, 8, 255, 256, 4097, 10_003])
@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_a_mask_comes_back_from_its_bits(dtype, count, share):
    bits = torch.rand(count) < share
    packed = masks.pack(bits.to(dtype))
    assert packed.tolist() == numpy.packbits(bits.numpy(), bitorder="little").tolist()
    assert torch.equal(masks.unpack(packed, (count,), dtype), bits.to(dtype))
