"""Puts the boxes of a directed graph in rows, with Graphviz's `dot` where that is installed."""

import subprocess
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from statistics import median
from typing import NamedTuple, TypedDict

_MOST_EDGES = 600
"""Beyond this, `dot` takes too long."""
_SECONDS = 60
_LANES = 8
_BOX = 'node [shape=box, fixedsize=true, width=1.6, height=0.4, label=""]'


class Graph(NamedTuple):
    """Its boxes have numbers in the order of execution and no names, so equal layers share one."""

    size: int
    edges: tuple[tuple[int, int], ...]
    has_ports: bool
    """The first box is the way in, and the last is the way out."""


class Placement(TypedDict):
    """The page knows the sizes of the boxes, and moves them apart to fit."""

    rows: list[int]
    columns: list[float]
    """In points."""
    lanes: list[float]
    """For each edge, the column in which it passes the rows between its two ends."""


def place(graphs: Iterable[Graph]) -> tuple[dict[Graph, Placement], list[str]]:
    """Also returns what the reader is to be told, if some graphs had to be put in one column."""
    distinct = list(dict.fromkeys(graphs))
    small = [graph for graph in distinct if 0 < len(graph.edges) <= _MOST_EDGES >= graph.size]
    placed = dict(zip(small, map(_read_plain, small, _run_dot(small)), strict=False))
    notes = []
    if len(placed) < len(small):
        notes.append(
            "The boxes are in one column, because Graphviz's dot was missing or failed when this "
            "page was made. With Graphviz installed, branches lie side by side."
        )
    elif any(graph.edges and graph not in placed for graph in distinct):
        notes.append(f"Where a box holds over {_MOST_EDGES} edges, its parts are in one column.")
    return {graph: placed.get(graph) or _in_one_column(graph) for graph in distinct}, notes


def _in_one_column(graph: Graph) -> Placement:
    lanes = [90.0 + 8 * (start % _LANES) for start, _ in graph.edges]
    return Placement(rows=list(range(graph.size)), columns=[0.0] * graph.size, lanes=lanes)


def _trunk(graph: Graph) -> dict[int, int]:
    """The longest path, which is to be drawn straight: for each of its boxes, the one before."""
    lengths = [0] * graph.size
    before: dict[int, int] = {}
    for start, end in sorted(graph.edges):
        if start < end and lengths[start] >= lengths[end]:
            lengths[end], before[end] = lengths[start] + 1, start
    box = max(range(graph.size), key=lengths.__getitem__)
    trunk = {}
    while box in before:
        trunk[box] = before[box]
        box = before[box]
    return trunk


def _source(graph: Graph) -> str:
    trunk = _trunk(graph)
    lines = [_BOX, *map(str, range(graph.size))]
    for start, end in graph.edges:
        lines.append(f"{start} -> {end} [weight={8 if trunk.get(end) == start else 1}]")
    if graph.has_ports:
        lines += ["{rank=source 0}", f"{{rank=sink {graph.size - 1}}}"]
    return "digraph { splines=polyline\n" + "\n".join(lines) + "\n}\n"


def _run_dot(graphs: list[Graph]) -> list[str]:
    """Empty if there is no `dot`, or it fails."""
    source = "".join(map(_source, graphs))
    with suppress(OSError, subprocess.SubprocessError):
        run = partial(subprocess.check_output, stderr=subprocess.DEVNULL, text=True)
        return run(["dot", "-Tplain"], input=source, timeout=_SECONDS).split("stop\n")[:-1]
    return []


def _read_plain(graph: Graph, text: str) -> Placement:
    """Reads the output of `dot -Tplain`, whose coordinates are in inches."""
    columns, heights, lanes = [0.0] * graph.size, [0.0] * graph.size, {}
    for kind, *fields in map(str.split, text.replace("\\\n", "").splitlines()):
        if kind == "node":
            box = int(fields[0])
            columns[box], heights[box] = round(float(fields[1]) * 72), float(fields[2])
        elif kind == "edge":
            # The half point keeps an edge out of the column of any box, so that it crosses none.
            middle = median(map(float, fields[3 : 3 + 2 * int(fields[2]) : 2]))
            lanes[int(fields[0]), int(fields[1])] = round(middle * 72) + 0.5
    row_at = {height: row for row, height in enumerate(sorted(set(heights), reverse=True))}
    rows = [row_at[height] for height in heights]
    return Placement(rows=rows, columns=columns, lanes=[lanes[edge] for edge in graph.edges])
