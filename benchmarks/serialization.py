"""Tensors to bytes and files, and back. Only gradwire checks what it reads."""

import io
import os
import pickle
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import thread_time
from typing import Any

import safetensors.torch
import torch

import gradwire as gw
from benchmarks.harness import (
    Contender,
    Prepared,
    best_times,
    in_new_process,
    milliseconds,
    plot_times,
    print_plot,
    print_table,
    print_times,
    with_peak_memory,
)
from benchmarks.workloads import Tensors, huge_page_copy, one_tensor, resnet50_weights, size_of

Times = dict[str, float]

LARGE = {"64 MiB": partial(one_tensor, 64 << 20), "ResNet-50's weights": resnet50_weights}


def torch_dumps(tensors: Tensors) -> bytes:
    file = io.BytesIO()
    torch.save(tensors, file)
    return file.getvalue()


FORMATS: dict[str, tuple[Callable[[Tensors], bytes], Callable[[bytes], Any]]] = {
    "gradwire": (gw.dumps, gw.loads),
    "safetensors": (safetensors.torch.save, safetensors.torch.load),
    "torch.save": (torch_dumps, lambda data: torch.load(io.BytesIO(data))),
    "pickle 5": (partial(pickle.dumps, protocol=5), pickle.loads),
}


def time_in_memory(tensors: Tensors, rounds: int = 9) -> tuple[Times, Times]:
    """The times to write and to read."""
    writers, readers = {}, {}
    for name, (dumps, loads) in FORMATS.items():
        data = dumps(tensors)
        torch.testing.assert_close(dict(loads(data)), tensors, rtol=0, atol=0)
        writers[name], readers[name] = partial(dumps, tensors), partial(loads, data)
    is_large = size_of(tensors) >= 4 << 20
    if is_large:
        flat = torch.ones(size_of(tensors), dtype=torch.uint8)
        writers["huge-page memcpy"] = readers["huge-page memcpy"] = partial(huge_page_copy, flat)
    timed = partial(best_times, rounds=rounds, calls=1 if is_large else 200, clock=thread_time)
    return timed(writers), timed(readers)


def time_threads(call: Callable[[], object]) -> Times:
    def with_threads(count: int) -> Contender:
        return Prepared(partial(torch.set_num_threads, count), lambda _: call())

    times = best_times({"one": with_threads(1), "two": with_threads(2)}, rounds=40)
    torch.set_num_threads(1)
    return times


def read_every_byte(tensors: Tensors) -> Tensors:
    for tensor in tensors.values():
        tensor.sum()
    return tensors


def time_files(tensors: Tensors, folder: Path, rounds: int = 9) -> dict[str, Times]:
    ours, theirs = folder / "x.gw", folder / "x.safetensors"

    def saving(save: Callable[[Tensors, Path], None], path: Path) -> Contender:
        """Deleting the old file costs both the same, and is left out."""
        return Prepared(partial(path.unlink, missing_ok=True), lambda _: save(tensors, path))

    tasks = {
        "save, without `fsync`": (
            saving(gw.save, ours),
            saving(safetensors.torch.save_file, theirs),
        ),
        "load into own memory": (
            lambda: gw.load(ours),
            lambda: {name: x.clone() for name, x in safetensors.torch.load_file(theirs).items()},
        ),
        "map, with every byte read once": (
            lambda: gw.load(ours, mmap=True),
            lambda: read_every_byte(safetensors.torch.load_file(theirs)),
        ),
        "map, then sum each tensor": (
            lambda: read_every_byte(gw.load(ours, mmap=True)),
            lambda: read_every_byte(safetensors.torch.load_file(theirs)),
        ),
    }
    return {
        task: best_times(
            dict(zip(("gradwire", "safetensors"), pair, strict=True)),
            rounds=rounds,
            clock=thread_time,
        )
        for task, pair in tasks.items()
    }


def time_without_copy(tensors: Tensors) -> Times:
    data = bytearray(gw.dumps(tensors))
    readers = {
        "`loads`": partial(gw.loads, data),
        "`loads(copy=False)`": partial(gw.loads, data, copy=False),
    }
    return best_times(readers, clock=thread_time)


def time_one_entry(folder: Path, elements: int) -> dict[str, Times]:
    ours, theirs, key = folder / "many.gw", folder / "many.safetensors", "layer17"
    tensors = {f"layer{number}": torch.randn(elements) for number in range(32)}
    gw.save(tensors, ours)
    safetensors.torch.save_file(tensors, theirs)
    assert torch.equal(gw.load(ours, only=[key])[key], tensors[key])

    def mapped_by_safetensors() -> torch.Tensor:
        with safetensors.safe_open(theirs, "pt") as file:
            return file.get_tensor(key)

    tasks = {
        "load into own memory": (
            lambda: gw.load(ours, only=[key]),
            lambda: mapped_by_safetensors().clone(),
        ),
        "map, with every byte read once": (
            lambda: gw.load(ours, only=[key], mmap=True),
            lambda: read_every_byte({key: mapped_by_safetensors()}),
        ),
    }
    return {
        task: best_times(
            dict(zip(("gradwire", "safetensors"), pair, strict=True)),
            rounds=30,
            calls=4,
            clock=thread_time,
        )
        for task, pair in tasks.items()
    }


def peak_memory(workload: str, folder: Path) -> dict[str, float]:
    """How far each call raises the process's resident memory, as a share of the tensors' size."""
    gw.save(gw.loads(gw.dumps(one_tensor(4096))), folder / "x.gw")
    tensors, results, peaks = LARGE[workload](), {}, {}
    calls = {
        "dumps": lambda: gw.dumps(tensors),
        "loads": lambda: gw.loads(results["dumps"]),
        "save": lambda: gw.save(tensors, folder / "x.gw"),
        "load": lambda: gw.load(folder / "x.gw"),
    }
    for name, call in calls.items():
        # The result is kept, so that the next call cannot reuse its memory.
        results[name], peak = with_peak_memory(call)
        peaks[name] = peak / size_of(tensors)
    return peaks


def time_torch_load_with_huge_pages(workload: str) -> Times:
    assert os.environ["THP_MEM_ALLOC_ENABLE"] == "1"
    tensors = LARGE[workload]()
    chosen = {name: FORMATS[name] for name in ("gradwire", "torch.save")}
    return best_times(
        {name: partial(load, dump(tensors)) for name, (dump, load) in chosen.items()},
        clock=thread_time,
    )


def with_ratio(times: Times, name: str) -> list[str]:
    return [milliseconds(times[name]), f"{times[name] / times['gradwire']:.2f}"]


def report_in_memory() -> None:
    plotted = {}
    for label, make in {"4 KiB": partial(one_tensor, 4 << 10), **LARGE}.items():
        writing, reading = time_in_memory(make())
        print_table(
            f"In memory: {label}",
            ["", "dump, ms", "/ gradwire", "load, ms", "/ gradwire"],
            [[name, *with_ratio(writing, name), *with_ratio(reading, name)] for name in writing],
        )
        plotted |= {f"dump {label}": writing, f"load {label}": reading}
    print_plot("serialization", lambda: plot_times("To bytes and back", plotted))


def report_threads() -> None:
    rows = []
    for label, make in LARGE.items():
        tensors = make()
        calls = {"dumps": partial(gw.dumps, tensors), "loads": partial(gw.loads, gw.dumps(tensors))}
        for name, call in calls.items():
            one, two = time_threads(call).values()
            rows.append(
                [label, f"`{name}`", milliseconds(one), milliseconds(two), f"{one / two:.2f}"]
            )
    print_table("Threads, by the wall clock", ["", "", "one, ms", "two, ms", "speed-up"], rows)


def report_files(folder: Path) -> None:
    print_table(
        "Files in the page cache",
        ["", "", "gradwire, ms", "safetensors, ms", "/ gradwire"],
        [
            [label, task, milliseconds(times["gradwire"]), *with_ratio(times, "safetensors")]
            for label, make in LARGE.items()
            for task, times in time_files(make(), folder).items()
        ],
    )


def report_parts(folder: Path) -> None:
    print_times("64 MiB without a copy", time_without_copy(LARGE["64 MiB"]()), baseline="`loads`")
    sizes = {"4 MiB": 1 << 20, "4 MB, across the checksums' chunks": 1_000_000}
    print_table(
        "One tensor of 32, from a file in the page cache",
        ["", "", "safetensors, ms", "gradwire, ms", "/ safetensors"],
        [
            [
                label,
                task,
                *(milliseconds(times[name]) for name in ("safetensors", "gradwire")),
                f"{times['gradwire'] / times['safetensors']:.2f}",
            ]
            for label, elements in sizes.items()
            for task, times in time_one_entry(folder, elements).items()
        ],
    )


def report_peaks(folder: Path) -> None:
    peaks = {label: in_new_process(peak_memory, label, folder) for label in LARGE}
    print_table(
        "Peak memory, as a share of the tensors' size",
        ["", "`dumps`", "`loads`", "`save`", "`load`"],
        [[label, *(f"{share:.3f}" for share in each.values())] for label, each in peaks.items()],
    )


def report_huge_page_torch() -> None:
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
    found = {label: in_new_process(time_torch_load_with_huge_pages, label) for label in LARGE}
    print_table(
        "Loading from memory with `THP_MEM_ALLOC_ENABLE=1`",
        ["", "gradwire, ms", "torch.load, ms", "/ gradwire"],
        [
            [label, milliseconds(times["gradwire"]), *with_ratio(times, "torch.save")]
            for label, times in found.items()
        ],
    )


def main() -> None:
    report_in_memory()
    with tempfile.TemporaryDirectory() as folder:
        report_files(Path(folder))
        report_parts(Path(folder))
        report_peaks(Path(folder))
    report_huge_page_torch()
    report_threads()


if __name__ == "__main__":
    main()
