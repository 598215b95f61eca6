"""The tensors that the benchmarks move, and the plain copy that bounds how fast they can."""

import ctypes
import mmap

import torch
from torch import Tensor, nn

Tensors = dict[str, Tensor]


def one_tensor(size: int) -> Tensors:
    return {"x": torch.randn(size // 4)}


def resnet50_weights() -> Tensors:
    """Random values in the shapes of ResNet-50's state dict: 320 tensors, 98 MiB."""

    def unit(inputs: int, outputs: int, size: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, size, bias=False), nn.BatchNorm2d(outputs)]

    layers, inputs = unit(3, 64, 7), 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            layers += unit(inputs, width, 1) + unit(width, width, 3) + unit(width, 4 * width, 1)
            layers += unit(inputs, 4 * width, 1) if block == 0 else []
            inputs = 4 * width
    return dict(nn.Sequential(*layers, nn.Linear(inputs, 1000)).state_dict())


def size_of(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def huge_page_copy(source: Tensor) -> mmap.mmap:
    """One `memcpy` into fresh huge pages: the least that making a large result can cost."""
    huge_page = 2 << 20
    memory = mmap.mmap(-1, source.nbytes + 2 * huge_page, access=mmap.ACCESS_COPY)
    memory.madvise(mmap.MADV_HUGEPAGE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    ctypes.memmove(start + -start % huge_page, source.data_ptr(), source.nbytes)
    return memory
