"""A checkpoint of 1 GiB, beside torch.distributed.checkpoint's own files and torch.save."""

import os
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import gradwire as gw
from benchmarks.harness import (
    Prepared,
    best_times,
    in_new_process,
    print_table,
    print_times,
    with_peak_memory,
)

FILE, FOLDER = "gradwire", "gradwire, with `group=`"
DCP, TORCH = "torch.distributed.checkpoint", "torch.save"


class Run:
    """Weights, gradients and Adam's two moments, in a job of one rank."""

    def __init__(self, folder: str, width: int) -> None:
        self.folder = Path(folder)
        store = dist.FileStore(tempfile.mkstemp(dir=folder)[1], 1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        self.model = nn.Sequential(*(nn.Linear(width, width) for _ in range(64)))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        for parameter in self.model.parameters():
            parameter.grad = torch.rand_like(parameter)
        self.optimizer.step()

    def state(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "gradients": {name: each.grad for name, each in self.model.named_parameters()},
            "optimizer": self.optimizer.state_dict(),
            "random": torch.get_rng_state(),
        }

    def copy(self) -> list[torch.Tensor]:
        moments = (each for state in self.optimizer.state.values() for each in state.values())
        pairs = (each for x in self.model.parameters() for each in (x.detach(), x.grad))
        return [each.clone() for each in (*pairs, *moments)]

    def ours(self, function: Callable[..., Any], **options: Any) -> dict[str, Callable[[], Any]]:
        arguments = self.model, self.optimizer
        return {
            FILE: partial(function, self.folder / "run.gw", *arguments, **options),
            FOLDER: partial(
                function, self.folder / "run", *arguments, group=dist.group.WORLD, **options
            ),
        }

    def savers(self) -> dict[str, Callable[[], Any]]:
        return self.ours(gw.save_checkpoint) | {
            DCP: self.save_with_dcp,
            TORCH: self.save_with_torch,
        }

    def loaders(self) -> dict[str, Callable[[], Any]]:
        return self.ours(gw.load_checkpoint) | {
            DCP: self.load_with_dcp,
            TORCH: self.load_with_torch,
        }

    def save_with_dcp(self) -> None:
        """It syncs its files too, but overwrites the last checkpoint in place."""
        dcp.save(
            self.state(), storage_writer=dcp.FileSystemWriter(self.folder / "dcp", sync_files=True)
        )

    def load_with_dcp(self) -> None:
        dcp.load(self.state(), checkpoint_id=self.folder / "dcp")

    def save_with_torch(self) -> None:
        with (self.folder / "partial.pt").open("wb") as file:
            torch.save(self.state(), file)
            file.flush()
            os.fsync(file.fileno())
        (self.folder / "partial.pt").replace(self.folder / "run.pt")

    def load_with_torch(self) -> None:
        state = torch.load(self.folder / "run.pt")
        self.model.load_state_dict(state["model"])
        for name, parameter in self.model.named_parameters():
            parameter.grad = state["gradients"][name]
        self.optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["random"])


def extra_memory(folder: str, width: int, name: str) -> list[int]:
    """To load and to save, before any freed memory is there to be used again."""
    warnings.simplefilter("ignore")
    run = Run(folder, width)
    return [with_peak_memory(calls[name])[1] for calls in (run.loaders(), run.savers())]


def measure_stalls(run: Run, rounds: int) -> dict[str, float]:
    """Each contender starts once the last one's writing has ended."""
    futures: list[Any] = []

    def settle() -> None:
        while futures:
            futures.pop().result()

    behind = run.ours(gw.save_checkpoint, blocking=False)
    behind[f"{DCP}'s async_save"] = lambda: dcp.async_save(
        run.state(), checkpoint_id=run.folder / "dcp"
    )
    contenders = {"a copy of the state": Prepared(settle, lambda _: run.copy())} | {
        name: Prepared(settle, lambda _, save=save: futures.append(save()))
        for name, save in behind.items()
    }
    times = best_times(contenders, rounds=rounds)
    settle()
    return times


def main(width: int = 1024, rounds: int = 3) -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        run = Run(folder, width)
        print_times("Saving, synced", best_times(run.savers(), rounds=rounds), baseline=FILE)
        print_times("Loading", best_times(run.loaders(), rounds=rounds), baseline=FILE)
        stalls = measure_stalls(run, rounds)
        print_times("The stall of `blocking=False`", stalls, baseline="a copy of the state")
        size = Path(folder, "run.gw").stat().st_size
        rows = [
            (name, *(f"{x / size:.1%}" for x in in_new_process(extra_memory, folder, width, name)))
            for name in run.savers()
        ]
        print_table("Peak extra memory, as a share of the state", ["", "Loading", "Saving"], rows)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
