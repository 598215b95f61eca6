"""Puts the boxes of a directed graph on a grid, so that data flows down and chains are straight.

Boxes are numbered in the order of execution. The first is where edges enter the graph, and the last
is where they leave it. The page knows the sizes of the boxes, and moves the columns apart to fit.
"""

from heapq import heappop, heappush
from itertools import groupby

Edge = tuple[int, int]
"""The numbers of two boxes."""


def _depths(sources: list[list[int]]) -> list[int]:
    """The highest row that each box can have. The first and last boxes have rows of their own."""
    depths = [0]
    for above in sources[1:-1]:
        depths.append(1 + max((depths[source] for source in above), default=0))
    return [*depths, max(depths) + 1]


def _rows(depths: list[int], edges: list[Edge]) -> list[int]:
    """Moves each box down to just above its first user, so that a side input lies near its use."""
    rows: dict[int, int] = {}
    for start, end in sorted(edges, reverse=True):
        above = rows.get(end, depths[end]) - 1
        rows[start] = min(rows.get(start, above), above)
    return [0, *(rows.get(box, depths[box]) for box in range(1, len(depths)))]


def _columns(rows: list[int], sources: list[list[int]]) -> tuple[list[int], dict[Edge, int]]:
    """The column of each box, and the lane of each edge: its column between its two ends.

    It works from the bottom row up. The edge from a box's first source stays in that box's column,
    and the others get free columns. A column is then reserved up to the box that the edge is from.
    """
    columns, lanes = [0] * len(rows), {}
    reserved: list[list[int]] = [[] for _ in rows]
    free = list(range(len(rows) + sum(map(len, sources))))  # A heap, with more than can be needed.
    upwards = sorted(range(len(rows)), key=lambda box: -rows[box])
    for row in (list(boxes) for _, boxes in groupby(upwards, rows.__getitem__)):
        for box in row:
            reserved[box] = reserved[box] or [heappop(free)]
            columns[box] = min(reserved[box])
        for box in row:
            for column in reserved[box]:
                if column != columns[box] or not sources[box]:
                    heappush(free, column)
            for source in sources[box]:
                if source == sources[box][0]:
                    reserved[source].append(columns[box])
                elif not reserved[source]:
                    reserved[source].append(heappop(free))
                lanes[source, box] = reserved[source][-1]
    return [0, *columns[1:]], lanes


def place(size: int, edges: list[Edge]) -> dict[str, list[int]]:
    """The `rows` and `columns` of `size` boxes, and the `lanes` of the edges between them."""
    # If the ops of two calls alternate, an edge may lead to an earlier box.
    downwards = [(min(edge), max(edge)) for edge in edges]
    sources: list[list[int]] = [[] for _ in range(size)]
    for start, end in dict.fromkeys(downwards):
        sources[end].append(start)
    depths = _depths(sources) if edges else list(range(size))
    for above in sources:
        above.sort(key=lambda source: -depths[source])  # The longest chain is drawn straight.
    rows = _rows(depths, downwards)
    columns, lanes = _columns(rows, sources)
    return {"rows": rows, "columns": columns, "lanes": [lanes[edge] for edge in downwards]}
