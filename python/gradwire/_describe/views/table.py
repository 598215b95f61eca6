"""A network as a table for the terminal."""

import textwrap
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from gradwire._describe.findings import Finding
from gradwire._describe.network import MINOR, PARAMETER, Call, Network, Op, Value
from gradwire._describe.statistics import Statistics
from gradwire._describe.views.data import totals_of
from gradwire._format.inspection.text import (
    count_text,
    printable,
    shape_text,
    size_text,
    table_lines,
)

_HEADER = (
    "Module",
    "Class",
    "Output",
    ">Parameters",
    ">Saved",
    ">Cut",
    ">Mean",
    ">Std",
    ">Grad norm",
    "Settings",
)
_MOST_FINDINGS = 12
_LONGEST_RUN = 3
"""In a table by module, a longer run of a module's own ops becomes one row."""
_WIDEST_RUN = 80

# The table leaves out what shapes show, and what nearly every layer has.
_SHOWN_ELSEWHERE = {"in_channels", "out_channels", "in_features", "out_features", "num_features"}
_USUAL: dict[str, Any] = {
    "affine": True,
    "bias": True,
    "dilation": 1,
    "elementwise_affine": True,
    "eps": 1e-5,
    "groups": 1,
    "momentum": 0.1,
    "padding_mode": "zeros",
    "stride": 1,
    "padding": 0,
    "output_padding": 0,
    "track_running_stats": True,
}


def settings_text(settings: dict[str, Any]) -> str:
    shown = []
    for name, value in settings.items():
        is_square = isinstance(value, list) and value and value == value[:1] * len(value)
        single = value[0] if is_square and (name in _USUAL or name == "kernel_size") else value
        is_usual = single == _USUAL[name] if name in _USUAL else single is None or single is False
        if not is_usual and name not in _SHOWN_ELSEWHERE:
            shown.append(f"{name}={single}")
    return " ".join(shown)


def _measure(statistics: Statistics | None, name: str) -> str:
    if statistics is not None and statistics.nans:
        return "nan"
    number = getattr(statistics, name, None)
    return "" if number is None else f"{number:.3g}"


def _measures(outputs: list[Value]) -> list[str]:
    activation = outputs[0].activation_statistics if outputs else None
    gradient = outputs[0].gradient_statistics if outputs else None
    return [_measure(activation, "mean"), _measure(activation, "std"), _measure(gradient, "norm")]


def _output_text(outputs: list[Value]) -> str:
    if not outputs:
        return ""
    first = outputs[0]
    dtype = "" if first.dtype in ("float32", None) else f" {first.dtype}"
    return shape_text(first.shape) + dtype + (f" +{len(outputs) - 1}" if outputs[1:] else "")


def _row(item: Call | Op, level: int) -> list[str]:
    if isinstance(item, Op):
        return _ops_row([item], level)
    name = item.label + ("?" if item.inferred else "")
    if item.parent is not None and item.parent.path:
        name = name.removeprefix(f"{item.parent.path}.")
    return [
        "  " * level + name,
        item.class_name or "",
        *_amounts(item.outputs, item.parameter_count, item.saved_bytes, item.cut_bytes),
        settings_text(item.settings),
    ]


def _ops_row(run: list[Op], level: int) -> list[str]:
    last = run[-1]
    parameters = {value for op in run for value in op.inputs if value.role == PARAMETER}
    count = sum(value.count or 0 for value in parameters)
    amounts = _amounts(last.outputs, count, sum(op.saved_bytes or 0 for op in run), None)
    if len(run) == 1:
        title = "  " * level + f"{last.name}()"
        return [title, last.node or "", *amounts, settings_text(last.settings)]
    names = dict.fromkeys(op.name for op in run if op.name not in MINOR)
    listed = textwrap.shorten(" ".join(names), _WIDEST_RUN, placeholder=" ...")
    return ["  " * level + f"({len(run):,} ops)", "", *amounts, listed]


def _amounts(outputs: list[Value], count: int, saved: int | None, cut: int | None) -> list[str]:
    return [
        _output_text(outputs),
        f"{count:,}" if count else "",
        size_text(saved or None),
        size_text(cut),
        *_measures(outputs),
    ]


def _rows(
    contents: list[Call | Op], level: int, ops: bool, depth: int | None
) -> Iterator[list[str]]:
    for is_op, group in groupby(contents, lambda item: isinstance(item, Op)):
        items: list[Any] = list(group)
        if is_op and level and not ops and len(items) > _LONGEST_RUN:
            yield _ops_row(items, level)
            continue
        for item in items:
            yield _row(item, level)
            if not is_op and (ops or not item.is_layer) and (depth is None or level < depth):
                yield from _rows(item.contents, level + 1, ops, depth)


def summary_text(network: Network) -> str:
    totals = totals_of(network)
    parts = [
        count_text(totals["ops"], "op"),
        count_text(totals["module_calls"], "module call"),
        count_text(totals["parameters"], "parameter"),
    ]
    if totals["saved_bytes"] is not None:
        parts.append(f"{size_text(totals['saved_bytes'])} saved for backward")
    return ", ".join(parts)


def to_table(network: Network, findings: list[Finding], ops: bool, depth: int | None) -> str:
    if network.contents:
        lines = table_lines(_HEADER, _rows(network.contents, 0, ops, depth))
    else:
        rows = (
            [item.name or "", item.role, _output_text([item]), size_text(item.bytes)]
            for item in network.values
        )
        lines = table_lines(("Name", "Role", "Shape", ">Size"), rows)
    remarks = [summary_text(network), *network.notes]
    remarks += [finding.text for finding in findings[:_MOST_FINDINGS]]
    if len(findings) > _MOST_FINDINGS:
        remarks.append(f"{len(findings) - _MOST_FINDINGS:,} more are in .findings.")
    return "\n".join([*lines, "", *map(printable, remarks)]).lstrip("\n")
