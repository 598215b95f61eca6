"""Opening stored activations and reading them shuffled, beside safetensors, h5py and memmap."""

import contextlib
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import gradwire as gw
from benchmarks.harness import (
    Prepared,
    best_times,
    in_new_process,
    milliseconds,
    print_table,
    with_peak_memory,
)

SAMPLE = (8, 768)  # 24 KiB of float32.
MESSAGES = 300
Read = Callable[[int], torch.Tensor]


def open_gradwire(path: Path) -> Read:
    return gw.open(path)["features"].__getitem__


def open_safetensors(path: Path) -> Read:
    """It gives a view of the mapped file, whose pages it has not read."""
    return safe_open(path, "pt").get_slice("features").__getitem__


def open_safetensors_to_copy(path: Path) -> Read:
    read = open_safetensors(path)
    return lambda index: read(index).clone()


def open_hdf5(path: Path) -> Read:
    rows = h5py.File(path)["features"]
    return lambda index: torch.from_numpy(rows[index])


def open_memmap(path: Path) -> Read:
    rows = np.load(path, mmap_mode="r")
    return lambda index: torch.from_numpy(np.array(rows[index]))


def write_appended(path: Path, features: torch.Tensor, messages: int) -> None:
    with path.open("wb") as file:
        for batch in features.tensor_split(messages):
            gw.save({"features": batch}, file)


@contextlib.contextmanager
def stored(count: int, messages: int, peers: bool) -> Iterator[dict[str, Callable[[], Read]]]:
    """Writes the samples in each format, and yields a function that opens each file."""
    features = torch.rand(count, *SAMPLE)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_appended(folder / "one.gw", features, 1)
        write_appended(folder / "many.gw", features, messages)
        openers = {
            "gradwire, one message": partial(open_gradwire, folder / "one.gw"),
            "gradwire, appended messages": partial(open_gradwire, folder / "many.gw"),
        }
        if peers:
            save_file({"features": features}, mapped := folder / "f.safetensors")
            with h5py.File(folder / "f.h5", "w") as file:
                file["features"] = features.numpy()
            np.save(folder / "f.npy", features.numpy())
            openers["safetensors"] = partial(open_safetensors, mapped)
            openers["safetensors, copied"] = partial(open_safetensors_to_copy, mapped)
            openers["h5py"] = partial(open_hdf5, folder / "f.h5")
            openers["NumPy's memmap"] = partial(open_memmap, folder / "f.npy")
        for opener in openers.values():
            assert torch.equal(opener()(count - 1), features[-1])
        del features
        yield openers


def epoch(order: list[int], read: Read) -> Read:
    for index in order:
        read(index)
    return read


def epoch_memory(opener: Callable[[], Read], order: list[int]) -> int:
    gw.open  # noqa: B018  Importing is no part of it.
    return with_peak_memory(lambda: epoch(order, opener()))[1]


def measure(count: int, messages: int, rounds: int, peers: bool) -> dict[str, list[float]]:
    """For each format: the times to open, of a first epoch and of a later one, and the memory."""
    order = random.Random(0).sample(range(count), count)
    timed: Any = partial(best_times, rounds=rounds, clock=time.process_time)
    with stored(count, messages, peers) as openers:
        run = partial(epoch, order)
        opening = timed(openers)
        first = timed({name: Prepared(opener, run) for name, opener in openers.items()})
        later = timed({name: partial(run, opener()) for name, opener in openers.items()})
        memory = {name: in_new_process(epoch_memory, each, order) for name, each in openers.items()}
    return {name: [opening[name], first[name], later[name], memory[name]] for name in openers}


def main(count: int = 10_000, messages: int = MESSAGES, rounds: int = 7) -> None:
    usual = measure(count, messages, rounds, peers=True)
    _, first_base, later_base, _ = usual["safetensors"]
    rows = [
        [
            name,
            milliseconds(opening),
            *(milliseconds(first), f"{first / first_base:.2f}"),
            *(milliseconds(later), f"{later / later_base:.2f}"),
            f"{memory / 2**20:.1f}",
        ]
        for name, (opening, first, later, memory) in usual.items()
    ]
    ratio = "time / safetensors"
    header = ["", "open, ms", "first epoch, ms", ratio, "later epoch, ms", ratio, "peak MiB"]
    print_table(f"{count:,} samples of 24 KiB, in one message or in {messages}", header, rows)
    larger = measure(10 * count, 10 * messages, min(rounds, 3), peers=False)
    rows = []
    for name, (*times, memory) in larger.items():
        growth = [f"{more / less:.1f}" for less, more in zip(usual[name][:3], times, strict=True)]
        rows.append([name, *growth, f"{memory / 2**20:.1f}"])
    header = ["", "open", "first epoch", "later epoch", "peak MiB"]
    print_table("Ten times the samples and the messages: time / the time above", header, rows)


if __name__ == "__main__":
    main()
