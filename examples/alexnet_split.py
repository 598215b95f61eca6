"""AlexNet as a client and a server: the convolutions here, the classifier there.

    python examples/alexnet_split.py                    both, in two processes
    python examples/alexnet_split.py --serve ADDRESS    or each on its own machine,
    python examples/alexnet_split.py --connect ADDRESS  with the same GRADWIRE_TOKEN

The images and the labels never leave the client.
"""

import argparse
import multiprocessing
import os
from collections.abc import Callable

import torch
from torch import nn

import gradwire as gw

CLASSES = 10
TOKEN = os.environ.get("GRADWIRE_TOKEN")


def features() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 11, stride=4, padding=2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(64, 192, 5, padding=2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(192, 384, 3, padding=1), nn.ReLU(inplace=True)),
        *(nn.Conv2d(384, 256, 3, padding=1), nn.ReLU(inplace=True)),
        *(nn.Conv2d(256, 256, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2)),
    )


def classifier() -> nn.Module:
    return nn.Sequential(
        *(nn.AdaptiveAvgPool2d(6), nn.Flatten()),
        *(nn.Dropout(), nn.Linear(256 * 6 * 6, 4096), nn.ReLU(inplace=True)),
        *(nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU(inplace=True)),
        nn.Linear(4096, CLASSES),
    )


def run_server(address: str, ready: Callable[[str], object]) -> None:
    torch.manual_seed(0)
    back = classifier()
    optimizer = torch.optim.SGD(back.parameters(), lr=0.01, momentum=0.9)
    gw.serve(back, address, optimizer=optimizer, token=TOKEN, ready=ready)


def run_client(address: str, steps: int) -> None:
    torch.manual_seed(1)
    model = nn.Sequential(features(), gw.Remote(address, token=TOKEN))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images, labels = torch.randn(4, 3, 224, 224), torch.randint(CLASSES, (4,))
    for step in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="AlexNet as a client and a server.")
    role = parser.add_mutually_exclusive_group()
    role.add_argument("--serve", metavar="ADDRESS")
    role.add_argument("--connect", metavar="ADDRESS")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    if arguments.serve:
        run_server(arguments.serve, lambda address: print(f"serving on {address}"))
    elif arguments.connect:
        run_client(arguments.connect, arguments.steps)
    else:
        processes = multiprocessing.get_context("spawn")
        listening, tell = processes.Pipe(duplex=False)
        server = processes.Process(target=run_server, args=(":0", tell.send), daemon=True)
        server.start()
        tell.close()
        run_client(listening.recv(), arguments.steps)


if __name__ == "__main__":
    main()
