"""A network as a table for the terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from gradwire._describe.findings import Finding
from gradwire._describe.network import MINOR, Call, Network, Op, Value, count_of
from gradwire._describe.statistics import Statistics
from gradwire._describe.views import fitting
from gradwire._describe.views.data import totals_of
from gradwire._describe.views.folding import Likeness, likeness_of, repeats
from gradwire._format.inspection import text
from gradwire._format.inspection.text import count_text, flops_text, size_text

Row = dict[str, str]
"""By the columns' titles. One that starts with > is aligned right."""

_NARROWEST = {"Output": 20, "Shape": 20, "Name": 22, "Module": 22, "Class": 14, "Settings": 20}
_SPARE = ("Settings", ">Mean", ">Saved", ">Trainable", ">FLOPs", ">Cut", "Class", ">Parameters")
_FEWEST_FOLDED = 3
"""Rows."""
_LONGEST_RUN = 3
"""In a table by module, a longer run of a module's own ops becomes one row."""
_WIDEST_RUN = 80
_WRAPPER = textwrap.TextWrapper(
    fitting.WIDTH, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
)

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


def _measure(statistics: Statistics | None, name: str, is_mask: bool = False) -> str:
    if statistics is not None and statistics.nans:
        return "nan"
    if statistics is not None and statistics.infinities and not is_mask:
        return "inf"
    number = getattr(statistics, name, None)
    return "" if number is None else f"{number:.3g}"


def _output_text(outputs: list[Value]) -> str:
    if not outputs:
        return ""
    first = outputs[0]
    dtype = "" if first.dtype in ("float32", None) else f" {first.dtype}"
    return text.shape_text(first.shape) + dtype + (f" +{len(outputs) - 1}" if outputs[1:] else "")


def _name(item: Call | Op) -> str:
    if isinstance(item, Op):
        return f"{item.name}()"
    name = item.label + ("?" if item.inferred else "")
    return name.removeprefix(f"{item.parent.path}.") if item.parent and item.parent.path else name


def _row(level: int, name: str, kind: str | None, items: Sequence[Call | Op], last: str) -> Row:
    """The amounts are those of all the items together, and the values those of the last."""
    parameters = {value for item in items for value in item.parameters}
    total, trained = count_of(parameters), count_of(v for v in parameters if v.requires_grad)
    output = next(iter(items[-1].outputs), Value(None, None))
    return {
        "Module": "  " * level + name,
        "Class": kind or "",
        "Output": _output_text(items[-1].outputs),
        ">Parameters": f"{total:,}" if total else "",
        ">Trainable": f"{trained:,}" if trained else "",
        ">FLOPs": flops_text(sum(item.flops or 0 for item in items) or None),
        ">Saved": size_text(sum(item.saved_bytes or 0 for item in items) or None),
        ">Cut": size_text(items[-1].cut_bytes if isinstance(items[-1], Call) else None),
        ">Mean": _measure(output.activation_statistics, "mean", output.is_mask),
        ">Std": _measure(output.activation_statistics, "std", output.is_mask),
        ">Grad norm": _measure(output.gradient_statistics, "norm"),
        "Settings": last,
    }


class _Writer:
    def __init__(self, ops: bool, depth: int | None, likeness: Likeness) -> None:
        self._ops, self._depth, self._likeness = ops, depth, likeness

    def _groups(self, contents: list[Call | Op], level: int) -> Iterator[list[Call | Op]]:
        """What gets a row: a call, an op, or a long run of ops."""
        for is_op, group in groupby(contents, lambda item: isinstance(item, Op)):
            items = list(group)
            if is_op and level and not self._ops and len(items) > _LONGEST_RUN:
                yield items
            else:
                yield from ([item] for item in items)

    def _rows_of(self, group: list[Call | Op], level: int) -> Iterator[Row]:
        item = group[0]
        if len(group) > 1:
            names = dict.fromkeys(op.name for op in group if op.name not in MINOR)
            listed = textwrap.shorten(" ".join(names), _WIDEST_RUN, placeholder=" ...")
            yield _row(level, f"({len(group):,} ops)", None, group, listed)
            return
        kind = item.node if isinstance(item, Op) else item.class_name
        yield _row(level, _name(item), kind, group, settings_text(item.settings))
        is_deepest = self._depth is not None and level >= self._depth
        if isinstance(item, Call) and (self._ops or not item.is_layer) and not is_deepest:
            yield from self.rows(item.contents, level + 1)

    def rows(self, contents: list[Call | Op], level: int) -> Iterator[Row]:
        groups = list(self._groups(contents, level))
        kinds = [tuple(map(self._likeness, group)) for group in groups]
        for start, period, count in repeats(kinds):
            shown = groups[start : start + period]
            rows = [row for group in shown for row in self._rows_of(group, level)]
            yield from rows
            rest = groups[start + period : start + period * count]
            if len(rows) * (count - 1) >= _FEWEST_FOLDED:
                yield _folded_row(rest, count - 1, level)
            else:
                yield from (row for group in rest for row in self._rows_of(group, level))


def _folded_row(groups: list[list[Call | Op]], times: int, level: int) -> Row:
    items = [item for group in groups for item in group]
    named = [item for item in items if isinstance(item, Call)] or items
    first, last = _name(named[0]), _name(named[-1])
    if first.rpartition(".")[0] == last.rpartition(".")[0]:
        last = last.rpartition(".")[2]
    period = len(groups) // times
    kind = f"({times:,} more)" if period == 1 else f"({times:,} more of {period})"
    return _row(level, first if len(named) == 1 else f"{first} to {last}", kind, items, "")


def summary_text(network: Network) -> str:
    totals = totals_of(network)
    parts = [
        count_text(totals["ops"], "op"),
        count_text(totals["module_calls"], "module call"),
        count_text(totals["parameters"], "parameter"),
    ]
    if totals["parameters"]:
        is_all = (trained := totals["trainable_parameters"]) == totals["parameters"]
        parts[-1] += " (all trainable)" if is_all else f" ({trained:,} trainable)"
    if totals["flops"]:
        parts.append(f"{flops_text(totals['flops'])}FLOPs")
    if totals["saved_bytes"] is not None:
        parts.append(f"{size_text(totals['saved_bytes'])} saved for backward")
    return ", ".join(parts)


def _value_row(value: Value) -> Row:
    row = {"Name": value.name or "", "Role": value.role, "Shape": _output_text([value])}
    return row | {">Size": size_text(value.bytes)}


def to_table(
    network: Network, findings: list[Finding], ops: bool, depth: int | None, full: bool
) -> str:
    likeness = id if full or ops else likeness_of({finding.op for finding in findings})
    rows = list(_Writer(ops, depth, likeness).rows(network.contents, 0))
    columns = fitting.columns_of(rows or list(map(_value_row, network.values)))
    if columns.get(">Trainable") == columns.get(">Parameters"):
        columns.pop(">Trainable", None)
    remarks = [summary_text(network), *network.notes, *(finding.text for finding in findings)]
    remarks = list(map(text.printable, remarks))
    if not full:
        columns, left_out = fitting.fit(columns, _NARROWEST, _SPARE)
        if left_out:
            names = ", ".join(left_out)
            remarks.insert(1, f"There is no room for {names}: see to_table(full=True), or --full.")
        remarks = [line for remark in remarks for line in _WRAPPER.wrap(remark)]
    lines = text.table_lines(list(columns), zip(*columns.values(), strict=True))
    return "\n".join([*lines, "", *remarks]).lstrip("\n")
