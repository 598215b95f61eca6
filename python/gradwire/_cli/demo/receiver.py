"""The second process of the demo. It has AlexNet's classifier, and no code for the first half."""

import sys
from pathlib import Path

import torch
from torch import nn

import gradwire as gw

CLASSES = 10


def classifier() -> nn.Module:
    """AlexNet's second half, with the same weights in every process."""
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Linear(256 * 6 * 6, 4096),
        nn.ReLU(inplace=True),
        nn.Linear(4096, 4096),
        nn.ReLU(inplace=True),
        nn.Linear(4096, CLASSES),
    ).requires_grad_(False)


def answer(message: Path, back: nn.Module) -> None:
    """Backpropagates through a message's graph, and writes what it found beside the message."""
    received = gw.load(message)
    activation = received["activation"]
    node = type(activation.grad_fn).__name__
    nn.functional.cross_entropy(back(activation), received["labels"]).backward()
    gradients = {name: leaf.grad for name, leaf in gw.leaves(received).items()}
    gw.save({"grad_fn": node, "gradients": gradients}, message.with_suffix(".reply"))


if __name__ == "__main__":
    threads, *messages = sys.argv[1:]
    torch.set_num_threads(int(threads))
    second_half = classifier()
    for path in messages:
        answer(Path(path), second_half)
