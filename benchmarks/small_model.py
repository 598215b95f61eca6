"""A split model that computes so little that waiting and bookkeeping show."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

WIDTH = 64
# 16 KiB of activations at the cut.
BATCH = 64


def make_half() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))


def make_optimizer(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


def make_batch() -> Tensor:
    return torch.randn(BATCH, WIDTH)


def loss_of(output: Tensor) -> Tensor:
    return (output - 1).square().mean()
