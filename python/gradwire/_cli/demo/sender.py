"""The first process of the demo. It has AlexNet's convolutions, and checks the receiver's work."""

import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

import gradwire as gw
from gradwire._cli.demo import receiver

RECEIVER_TIMEOUT = 600


def first_half() -> nn.Module:
    def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
        layer = nn.Conv2d(inputs, outputs, size, stride, padding=min(size // 2, 2))
        return nn.Sequential(layer, nn.ReLU(inplace=True))

    return nn.Sequential(
        convolution(3, 64, 11, stride=4),
        nn.MaxPool2d(3, 2),
        convolution(64, 192, 5),
        nn.MaxPool2d(3, 2),
        convolution(192, 384, 3),
        convolution(384, 256, 3),
        convolution(256, 256, 3),
        nn.MaxPool2d(3, 2),
        nn.Flatten(),
        nn.Dropout(),
    )


def demonstrate(batch: int) -> bool:
    """Prints the demo, and returns whether both methods gave the one-process gradients."""
    front = first_half()
    images, labels = torch.randn(batch, 3, 224, 224), torch.randint(receiver.CLASSES, (batch,))
    with gw.record(front) as record:
        activation = front(images)
    print(
        f"AlexNet's first half made an activation of shape {list(activation.shape)}, "
        f"with grad_fn {type(activation.grad_fn).__name__}.\n"
        "A second process, with no code for that half, loads it and backpropagates.",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        saved, recorded = Path(folder, "saved.gw"), Path(folder, "recorded.gw")
        message = {"activation": activation, "labels": labels}
        gw.save(message, saved, model=front)
        gw.save(message, recorded, model=front, record=record)
        _run_receiver([saved, recorded])

        nn.functional.cross_entropy(receiver.classifier()(activation), labels).backward()
        expected = {name: parameter.grad for name, parameter in front.named_parameters()}
        verdicts = [
            _report("The graph with its saved tensors", saved, expected),
            _report("The recorded forward, which the receiver recomputes", recorded, expected),
        ]
    return all(verdicts)


def _run_receiver(messages: Iterable[Path]) -> None:
    # Sums, and so gradients, are bit-equal only at the same thread count.
    command = [sys.executable, "-m", receiver.__name__, str(torch.get_num_threads())]
    try:
        subprocess.run([*command, *map(str, messages)], check=True, timeout=RECEIVER_TIMEOUT)
    except subprocess.SubprocessError as error:
        raise gw.Error(f"the second process failed: {error}") from error


def _report(title: str, message: Path, expected: Mapping[str, Any]) -> bool:
    reply = gw.load(message.with_suffix(".reply"))
    found = reply["gradients"]
    different = [name for name in expected if not _bit_equal(found.get(name), expected[name])]
    verdict = f"all {len(expected)} are bit-equal to those of one process"
    if different:
        verdict = f"DIFFERENT from those of one process: {', '.join(different)}"
    print(
        f"\n{title}\n"
        f"  message size      {message.stat().st_size / 2**20:.1f} MiB\n"
        f"  received grad_fn  {reply['grad_fn']}\n"
        f"  gradients         {verdict}"
    )
    return not different


def _bit_equal(left: torch.Tensor | None, right: torch.Tensor) -> bool:
    return left is not None and torch.equal(left.view(torch.int32), right.view(torch.int32))
