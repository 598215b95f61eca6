"""A verdict as one HTML page, with a plot of the error against depth. It has no script."""

import math
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from itertools import groupby
from string import Template
from typing import Any

from gradwire._diff import report
from gradwire._format.inspection.text import printable

_WIDTH, _HEIGHT, _LEFT, _TOP = 1000, 340, 52, 22
_LOWEST, _HIGHEST = -17, 1
"""The powers of ten at the ends of the axis."""
_SERIES = {
    "rounding": "Rounding: the distance from float64",
    "as_run": "The difference as run",
    "in_float64": "The difference in float64, which is real above 1e-10",
}


def _text(text: str) -> str:
    return escape(printable(text))


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row_of(tag: str, cells: Sequence[str]) -> str:
        kinds = (' class="number"' if title.startswith(">") else "" for title in titles)
        pairs = zip(kinds, cells, strict=True)
        return "<tr>" + "".join(f"<{tag}{k}>{_text(c)}</{tag}>" for k, c in pairs) + "</tr>"

    header = row_of("th", [title.lstrip(">") for title in titles]) if any(titles) else ""
    return f"<table>{header}{''.join(row_of('td', row) for row in rows)}</table>"


def _section(title: str, columns: dict[str, list[str]]) -> str:
    shown = {name: cells for name, cells in columns.items() if any(cells)}
    return f"<h2>{title}</h2>{_table([*shown], zip(*shown.values(), strict=True))}" if shown else ""


def _y(error: float) -> float:
    power = min(max(math.log10(error), _LOWEST), _HIGHEST) if error else _LOWEST
    return _TOP + (_HIGHEST - power) / (_HIGHEST - _LOWEST) * (_HEIGHT - 2 * _TOP)


def _plot(data: dict[str, Any]) -> Iterator[str]:
    rows = data["modules"]
    step = (_WIDTH - _LEFT) / len(rows)
    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error against depth">'
    for power in range(_LOWEST + 1, _HIGHEST, 2):
        y = _y(10.0**power)
        yield f'<path class="grid" d="M{_LEFT} {y:.1f}H{_WIDTH}"/>'
        yield f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">1e{power}</text>'
    for phase, group in groupby(enumerate(rows), lambda item: item[1]["phase"]):
        first, *rest = group
        x = _LEFT + first[0] * step
        yield f'<path class="edge" d="M{x:.1f} {_TOP}V{_HEIGHT - _TOP}"/>'
        if (len(rest) + 1) * step > 60:
            yield f'<text x="{x + 4:.1f}" y="{_HEIGHT - 6}">{_text(phase)}</text>'
    at = next((at for at, row in enumerate(rows) if row["is_after_place"]), None)
    if at is not None and data["kind"] != "rounding":
        x = _LEFT + (at + 0.5) * step
        label = _text(report.module_text(data["module"]))
        anchor = "start" if x < _WIDTH / 2 else "end"
        yield f'<path class="place" d="M{x:.1f} {_TOP - 4}V{_HEIGHT - _TOP}"/>'
        yield f'<text class="name" x="{x:.1f}" y="12" text-anchor="{anchor}">{label}</text>'
    for key in _SERIES:
        points = [(at, row) for at, row in enumerate(rows) if row[key] is not None]
        places = [f"{_LEFT + (at + 0.5) * step:.1f},{_y(row[key]):.1f}" for at, row in points]
        yield f'<g class="{key}"><polyline points="{" ".join(places)}"/>'
        for place, (_, row) in zip(places, points, strict=True):
            title = f"{row['phase']} of {report.module_text(row['module'])}"
            title = _text(f"{title}: {report.number_text(row[key])}")
            yield f'<circle transform="translate({place})" r="2"><title>{title}</title></circle>'
        yield "</g>"
    yield '</svg><p class="legend">'
    for key, title in _SERIES.items():
        if any(row[key] is not None for row in rows):
            yield f'<span class="{key}">&#9679; {title}</span>'
    yield "</p>"


def to_html(data: dict[str, Any]) -> str:
    headline, measure = report.verdict_lines(data)
    parts = [f'<h1 class="{data["kind"]}-verdict">{_text(headline)}</h1>']
    parts.append(_table([""] * 4, report.place_rows(data)))
    parts += [f"<p>{_text(text)}</p>" for text in (measure, *data["notes"]) if text]
    if data["modules"]:
        parts += ["<h2>Relative error against depth</h2>", *_plot(data)]
    parts.append(_section("The ops that add the most error", report.source_columns(data)))
    parts.append(_section("By module", report.module_columns(data["modules"])))
    style = files("gradwire._describe.views").joinpath("page.css").read_text(encoding="utf-8")
    template = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.substitute(style=style, body="".join(parts))
