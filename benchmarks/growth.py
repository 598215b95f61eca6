"""Time and memory for a message of a usual size, and for one ten times as large."""

import time
from collections.abc import Callable

import torch

import gradwire as gw
from benchmarks.harness import (
    best_times,
    in_new_process,
    milliseconds,
    print_table,
    with_peak_memory,
)
from tests.support.models import tiny_ops

Trip = Callable[[], object]


def round_trip(obj: object, **options: object) -> Trip:
    return lambda: gw.loads(gw.dumps(obj, **options))


def recorded_chain(count: int) -> Trip:
    with gw.record() as record:
        y = tiny_ops(torch.ones(4, requires_grad=True), count)
    return round_trip(y, record=record)


# For each thing that can grow: its usual amount, and what sends a given amount of it.
KINDS: dict[str, tuple[int, Callable[[int], Trip]]] = {
    "MiB in one tensor": (64, lambda size: round_trip(torch.ones(size << 18))),
    "MiB, with zstd": (64, lambda size: round_trip(torch.ones(size << 18), codec="zstd")),
    "tensors": (10_000, lambda count: round_trip([torch.ones(4) for _ in range(count)])),
    "views of one tensor": (10_000, lambda count: round_trip(list(torch.ones(count, 4)))),
    "plain values": (100_000, lambda count: round_trip({str(key): key for key in range(count)})),
    "ops, no record": (
        10_000,
        lambda count: round_trip(tiny_ops(torch.ones(4, requires_grad=True), count)),
    ),
    "ops, record": (10_000, recorded_chain),
}


def measure(kind: str, amount: int) -> tuple[float, int]:
    make = KINDS[kind][1]
    make(2)()
    trip = make(amount)
    peak = with_peak_memory(trip)[1]
    return best_times({kind: trip}, rounds=3, clock=time.process_time)[kind], peak


def main() -> None:
    rows = []
    for kind, (usual, _) in KINDS.items():
        seconds, peak = in_new_process(measure, kind, usual)
        more_seconds, higher_peak = in_new_process(measure, kind, 10 * usual)
        times = [milliseconds(seconds), f"{more_seconds / seconds:.1f}"]
        peaks = [f"{peak / 2**20:.1f}", f"{higher_peak / peak:.1f}"]
        rows.append([f"{usual:,} {kind}", *times, *peaks])
    header = ["", "ms", "at ten times the size", "peak MiB", "at ten times the size"]
    print_table("`dumps` and `loads`", header, rows)


if __name__ == "__main__":
    main()
