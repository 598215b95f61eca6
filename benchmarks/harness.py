"""Times contenders against each other.

They take turns, so that a busy machine slows all of them, and each keeps its best time, since
noise only ever adds. Trust the ratios of one run, and not the times.
"""

import dataclasses
import gc
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A contender that uses up its input: `run(prepare())`, of which only `run` is timed."""

    prepare: Callable[[], Any]
    run: Callable[[Any], object]


Contender = Callable[[], object] | Prepared


def best_times(
    contenders: Mapping[str, Contender],
    *,
    rounds: int = 15,
    calls: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Each contender's best time for one call, in seconds, after a round of warming up.

    A turn is `calls` calls in a row: raise it for calls of a few microseconds. For work on one
    thread that never waits, `clock=time.process_time` leaves out the time of other processes.
    """
    names = list(contenders)
    for name in names:
        _time_turn(contenders[name], 1, clock)
    best = dict.fromkeys(names, float("inf"))
    for number in range(rounds):
        # Rotate, so that nobody always inherits the same rival's caches and free lists.
        first = number % len(names)
        for name in names[first:] + names[:first]:
            best[name] = min(best[name], _time_turn(contenders[name], calls, clock))
    return best


def _time_turn(contender: Contender, calls: int, clock: Callable[[], float]) -> float:
    if isinstance(contender, Prepared):
        run, inputs = contender.run, [(contender.prepare(),) for _ in range(calls)]
    else:
        run, inputs = contender, [()] * calls
    gc.disable()
    try:
        start = clock()
        for arguments in inputs:
            result = run(*arguments)
        elapsed = clock() - start
        del result  # Freeing the last result is not part of the call.
    finally:
        gc.enable()
    return elapsed / calls


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table."""
    print(f"\n{title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def print_times(title: str, times: Mapping[str, float], *, baseline: str) -> None:
    """Prints each time, and its ratio to the baseline's: above 1 is slower than the baseline."""
    rows = [
        (name, milliseconds(seconds), f"{seconds / times[baseline]:.2f}")
        for name, seconds in times.items()
    ]
    print_table(title, ["", "ms", f"time / {baseline}"], rows)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores; "
        f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"threads: {torch.get_num_threads()}"
    )
