"""A network as one HTML page. Each call is laid out by itself, so that the page can open any."""

import base64
import hashlib
import html
import json
from importlib.resources import files
from string import Template
from typing import Any

from gradwire._describe.analysis import enclosing
from gradwire._describe.network import INPUT, MINOR, Call, Network, Op, Value
from gradwire._describe.views import layout
from gradwire._describe.views.table import summary_text
from gradwire._format.files import File, write_all

_IN, _OUT = "in", "out"
_SCRIPTS = ("elements.js", "drawing.js", "details.js", "page.js")


def _key(item: Call | Op | Value) -> str:
    return f"{'m' if isinstance(item, Call) else 'o' if isinstance(item, Op) else 'v'}{item.index}"


def _has_ops(item: Call | Op) -> bool:
    return isinstance(item, Op) or bool(item.ops)


def _way_up(item: Op | Value) -> list[tuple[Call | None, str]]:
    """Each level that holds the item, the innermost first, with the box that it is in there."""
    calls = list(enclosing(item.call)) if isinstance(item, Op) else []
    return list(zip([*calls, None], [_key(item), *map(_key, calls)], strict=True))


def _levels(network: Network) -> dict[str, dict[str, Any]]:
    """The boxes and edges directly inside each call, and under "top" those outside all calls."""
    given = [_key(value) for value in network.values if value.role == INPUT or not network.ops]
    outputs = [value for value in dict.fromkeys(network.outputs) if value.producer is not None]
    calls = [None, *(call for call in network.calls if call.ops)]
    edges: dict[Call | None, dict[tuple[str, str], None]] = {call: {} for call in calls}
    uses: list[tuple[Value, Op | Value]] = [(each, op) for op in network.ops for each in op.inputs]
    for value, user in (*uses, *zip(outputs, outputs, strict=True)):
        if value.producer is None and value.role != INPUT:
            continue
        starts, ends = _way_up(value.producer or value), _way_up(user)
        while starts[-1] == ends[-1]:
            del starts[-1], ends[-1]
        edges[ends[-1][0]][starts.pop()[1], ends.pop()[1]] = None
        for call, key in starts:
            edges[call][key, _OUT] = None
        for call, key in ends:
            edges[call][_IN, key] = None
    levels = {}
    for call in calls:
        inside = [_key(each) for each in (call or network).contents if _has_ops(each)]
        keys = [_IN, *inside, _OUT] if call else [_IN, *given, *inside, *map(_key, outputs), _OUT]
        boxes = {key: box for box, key in enumerate(keys)}
        pairs = [(boxes[start], boxes[end]) for start, end in edges[call]]
        level = {"keys": keys, "edges": pairs} | layout.place(len(keys), pairs)
        levels[_key(call) if call else "top"] = level
    return levels


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def to_html(network: Network, data: dict[str, Any]) -> str:
    for call, row in zip(network.calls, data["modules"], strict=True):
        own = (item for item in call.contents if isinstance(item, Op))
        row["weights"] = list({value.index: None for op in own for value in op.parameters})
        row["is_layer"] = call.is_layer
    data |= {"summary": summary_text(network), "minor": sorted(MINOR), "levels": _levels(network)}
    script = '"use strict";\n' + "".join(map(_read, _SCRIPTS))
    return Template(_read("page.html")).substitute(
        style=_read("page.css"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Inside a script element, only "<" can end the text early.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def written(page: str, file: File | None) -> str:
    if file is not None:
        write_all(file, page.encode())
    return page


def in_frame(page: str) -> str:
    """For a notebook, whose own page this one must neither style nor reach."""
    return (
        f'<iframe sandbox="allow-scripts" title="The network" srcdoc="{html.escape(page)}" '
        'style="width: 100%; height: 640px; border: 1px solid #cbd5e1"></iframe>'
    )
