"""Times contenders against each other.

They take turns, so that a busy machine slows all of them, and each keeps its best time, since
noise only ever adds. Trust the ratios of one run, and not the times.
"""

import dataclasses
import gc
import multiprocessing
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOTS_VARIABLE = "GRADWIRE_BENCHMARK_PLOTS"


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A contender that uses up its input: `run(prepare())`, of which only `run` is timed."""

    prepare: Callable[[], Any]
    run: Callable[[Any], object]


Contender = Callable[[], object] | Prepared
Clock = Callable[[], float]


def best_times(
    contenders: Mapping[str, Contender],
    *,
    rounds: int = 15,
    calls: int = 1,
    clock: Clock = time.perf_counter,
) -> dict[str, float]:
    """Each contender's best time for one call, in seconds, after a round of warming up.

    A turn is `calls` calls in a row: raise it for calls of a few microseconds. For work that stays
    on one thread and never waits, `time.thread_time` as the clock leaves out other processes.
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


def _time_turn(contender: Contender, calls: int, clock: Clock) -> float:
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


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _resident(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def with_peak_memory(call: Callable[[], Any]) -> tuple[Any, int]:
    """The call's result, and how far it raised the process's resident memory, in bytes."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    return call(), _resident("VmHWM") - before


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


def plot_bars(title: str, unit: str, groups: Mapping[str, Mapping[str, float]]) -> "Figure":
    """A panel of bars for each group, each on its own scale. The first bar stands out."""
    from matplotlib.figure import Figure

    columns = min(len(groups), 2)
    rows = -(-len(groups) // columns)
    bars = max(map(len, groups.values()))
    figure = Figure(figsize=(9, 0.4 + rows * (0.8 + 0.25 * bars)), layout="constrained")
    figure.suptitle(f"{title} ({unit})")
    for number, (label, values) in enumerate(groups.items(), start=1):
        panel = figure.add_subplot(rows, columns, number, title=label)
        colours = ["tab:blue"] + ["tab:gray"] * (len(values) - 1)
        drawn = panel.barh(list(values), list(values.values()), color=colours)
        panel.bar_label(drawn, fmt=lambda value: f"{float(f'{value:.3g}'):g}", padding=3)
        panel.invert_yaxis()
        panel.margins(x=0.18)
        panel.xaxis.set_visible(False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def plot_times(title: str, groups: Mapping[str, Mapping[str, float]]) -> "Figure":
    scaled = {
        label: {name: seconds * 1e3 for name, seconds in times.items()}
        for label, times in groups.items()
    }
    return plot_bars(title, "ms, less is better", scaled)


def print_plot(name: str, draw: Callable[[], "Figure"], title: str = "") -> None:
    """Saves a plot and prints its link, if this run is writing the docs."""
    if (folder := os.environ.get(PLOTS_VARIABLE)) is None:
        return
    import matplotlib

    figure = draw()
    # Text stays text and ids are repeatable, so that the files are small and compare well.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(Path(folder, f"{name}.svg"), metadata={"Date": None})
    print(f"\n![{title or figure.get_suptitle()}]({Path(folder).name}/{name}.svg)")


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores; "
        f"Python {platform.python_version()}, torch {torch.__version__}"
    )
