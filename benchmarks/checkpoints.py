"""A ResNet-50 checkpoint with Adam's state, beside torch.save."""

import os
import tempfile
from pathlib import Path

import torch
from torch import nn
from transformers import ResNetConfig, ResNetForImageClassification

import gradwire as gw
from benchmarks.harness import Prepared, best_times, print_table, print_times, with_peak_memory


def save_with_torch(file: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """The same content, but not atomic and not flushed to the disk."""
    state = {
        "model": model.state_dict(),
        "gradients": [parameter.grad for parameter in model.parameters()],
        "optimizer": optimizer.state_dict(),
        "random": torch.get_rng_state(),
    }
    torch.save(state, file)


def save_safely_with_torch(file: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """With the guarantees that save_checkpoint gives when it replaces a file."""
    partial = file.with_suffix(".partial")
    save_with_torch(partial, model, optimizer)
    with partial.open("rb") as written:
        os.fsync(written.fileno())
    partial.replace(file)
    folder = os.open(file.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def load_with_torch(file: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    state = torch.load(file)
    model.load_state_dict(state["model"])
    for parameter, gradient in zip(model.parameters(), state["gradients"], strict=True):
        parameter.grad = gradient
    optimizer.load_state_dict(state["optimizer"])
    torch.set_rng_state(state["random"])


def main() -> None:
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 3, 64, 64)).logits.sum().backward()
    optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs, safe = (Path(folder, name) for name in ("run.gw", "run.pt", "safe.pt"))
        savers = {
            "save_checkpoint": lambda: gw.save_checkpoint(ours, model, optimizer),
            "torch.save, fsync, rename": lambda: save_safely_with_torch(safe, model, optimizer),
            "torch.save, in place and unsynced": lambda: save_with_torch(theirs, model, optimizer),
        }
        first_savers = {
            "save_checkpoint": Prepared(
                lambda: ours.unlink(missing_ok=True),
                lambda _: gw.save_checkpoint(ours, model, optimizer),
            ),
            "torch.save": Prepared(
                lambda: theirs.unlink(missing_ok=True),
                lambda _: save_with_torch(theirs, model, optimizer),
            ),
        }
        # The first save of the process, before any freed memory is there to be used again.
        peak = with_peak_memory(savers["save_checkpoint"])[1]
        size = ours.stat().st_size
        row = f"{size / 2**20:.0f}", f"{peak / 2**20:.1f}", f"{peak / size:.1%}"
        print_table("Saving: peak extra memory", ["file, MiB", "peak, MiB", "share"], [row])
        for title, contenders in [
            ("Saving a new file, which neither syncs", first_savers),
            ("Saving over the last file", savers),
        ]:
            print_times(title, best_times(contenders, rounds=7), baseline="save_checkpoint")
        loaders = {
            "load_checkpoint": lambda: gw.load_checkpoint(ours, model, optimizer),
            "torch.load": lambda: load_with_torch(theirs, model, optimizer),
        }
        print_times("Loading", best_times(loaders, rounds=7), baseline="load_checkpoint")


if __name__ == "__main__":
    main()
