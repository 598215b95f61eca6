"""A network as a table for the terminal."""

from collections.abc import Iterator
from typing import Any

from gradwire.description.findings import Finding
from gradwire.description.network import PARAMETER, Call, Network, Op, Value
from gradwire.description.views.data import totals_of
from gradwire.inspection.text import count_text, printable, shape_text, size_text, table_lines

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


def _number(number: float | None) -> str:
    return "" if number is None else f"{number:.3g}"


def _measures(value: Value | None) -> list[str]:
    activation = value.activation_statistics if value else None
    gradient = value.gradient_statistics if value else None
    return [
        _number(activation.mean if activation else None),
        _number(activation.std if activation else None),
        _number(gradient.norm if gradient else None),
    ]


def _output_text(outputs: list[Value]) -> str:
    if not outputs:
        return ""
    first = outputs[0]
    dtype = "" if first.dtype in ("float32", None) else f" {first.dtype}"
    return shape_text(first.shape) + dtype + (f" +{len(outputs) - 1}" if outputs[1:] else "")


def _row(item: Call | Op, level: int) -> list[str]:
    if isinstance(item, Call):
        name, kind = item.label + ("?" if item.inferred else ""), item.class_name or ""
        if item.parent is not None and item.parent.path:
            name = name.removeprefix(f"{item.parent.path}.")
        count, cut = item.parameter_count, item.cut_bytes
    else:
        name, kind, cut = f"{item.name}()", item.node or "", None
        count = sum(value.count or 0 for value in item.inputs if value.role == PARAMETER)
    return [
        "  " * level + name,
        kind,
        _output_text(item.outputs),
        f"{count:,}" if count else "",
        size_text(item.saved_bytes or None),
        size_text(cut),
        *_measures(item.outputs[0] if item.outputs else None),
        settings_text(item.settings),
    ]


def _rows(
    contents: list[Call | Op], level: int, ops: bool, depth: int | None
) -> Iterator[list[str]]:
    for item in contents:
        yield _row(item, level)
        if (
            isinstance(item, Call)
            and (ops or not item.is_layer)
            and (depth is None or level < depth)
        ):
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
    # Dead units may be many, and must not crowd out the rest.
    ordered = sorted(findings, key=lambda finding: finding.kind == "dead units")
    remarks += [finding.text for finding in ordered[:_MOST_FINDINGS]]
    if len(ordered) > _MOST_FINDINGS:
        remarks.append(f"{len(ordered) - _MOST_FINDINGS:,} more are in .findings.")
    return "\n".join([*lines, "", *map(printable, remarks)]).lstrip("\n")
