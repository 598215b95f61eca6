"""The grid on which the page draws a graph."""

import random
from itertools import combinations

import pytest

from gradwire._describe.views.layout import place


def test_a_residual_block_is_straight_with_its_shortcut_beside_it():
    main = [(0, 1), (1, 2), (2, 3), (3, 5), (5, 6)]
    placed = place(7, [(0, 4), (4, 5), *main])
    assert placed["rows"] == [0, 1, 2, 3, 3, 4, 5]
    assert placed["columns"] == [0, 0, 0, 0, 1, 0, 0]
    assert placed["lanes"] == [1, 1, 0, 0, 0, 0, 0]


def test_boxes_with_no_edges_are_in_one_column():
    assert place(4, []) == {"rows": [0, 1, 2, 3], "columns": [0] * 4, "lanes": []}


@pytest.mark.parametrize("seed", range(20))
def test_edges_lead_down_and_nothing_shares_a_cell(seed):
    chance, size = random.Random(seed), 30
    edges = chance.sample(list(combinations(range(size), 2)), chance.randint(1, 90))
    rows, columns, lanes = place(size, edges).values()
    cells = {cell: box for box, cell in enumerate(zip(rows, columns, strict=True))}
    assert len(cells) == size
    for (start, end), lane in zip(edges, lanes, strict=True):
        assert rows[start] < rows[end]
        for row in range(rows[start] + 1, rows[end]):
            # Only edges from the same box may share a lane.
            assert cells.setdefault((row, lane), f"from {start}") == f"from {start}"


def test_two_calls_may_feed_each_other():
    placed = place(4, [(0, 1), (1, 2), (2, 1), (1, 3)])
    assert placed["rows"] == [0, 1, 2, 3]
    assert len(placed["lanes"]) == 4
