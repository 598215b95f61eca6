"""Fits a table to a terminal, by shortening its texts and then leaving out columns."""

from collections.abc import Mapping, Sequence

from gradwire._format.inspection.text import printable

WIDTH = 120
_GAP = 2

Columns = dict[str, list[str]]
"""The cells under each title."""


def columns_of(rows: Sequence[Mapping[str, str]]) -> Columns:
    return {title: [row[title] for row in rows] for title in (rows[0] if rows else ())}


def _shortened(text: str, width: int, in_the_middle: bool) -> str:
    if len(text) <= width:
        return text
    tail = max(width - 2 - (len(text) - len(text.lstrip())), 0) // 2 if in_the_middle else 0
    return f"{text[: width - 2 - tail]}..{text[len(text) - tail :]}"


def fit(
    columns: Columns, narrowest: Mapping[str, int], spare: Sequence[str]
) -> tuple[Columns, list[str]]:
    """Also returns the titles that it has left out, which it takes from `spare`, in order.

    `narrowest` has the columns whose texts may be shortened, and how far. Those that come first get
    what room there is. The table's last column loses the ends of its texts, and others the middles.
    """
    columns = {title: list(map(printable, cells)) for title, cells in columns.items() if any(cells)}
    whole = {title: max(map(len, [title.lstrip(">"), *cells])) for title, cells in columns.items()}
    widths = {title: min(width, narrowest.get(title, width)) for title, width in whole.items()}

    def room() -> int:
        return WIDTH + _GAP - sum(width + _GAP for width in widths.values())

    left_out = []
    for title in spare:
        if room() < 0 and title in widths:
            del widths[title]
            left_out.append(title)
    for title in narrowest:
        if title in widths:
            widths[title] = min(whole[title], widths[title] + max(room(), 0), WIDTH // 2)
    last = next(reversed(columns), None)
    fitted = {
        title: [_shortened(cell, width, title != last) for cell in columns[title]]
        for title, width in widths.items()
    }
    return fitted, [title.lstrip(">") for title in left_out]
