"""A network as one HTML page. Each call is laid out by itself, so that the page can open any."""

import base64
import hashlib
import html
import json
from importlib.resources import files
from string import Template
from typing import Any

from gradwire._describe.analysis import enclosing
from gradwire._describe.network import INPUT, MINOR, PARAMETER, Call, Network, Op, Value
from gradwire._describe.views import layout
from gradwire._describe.views.table import summary_text
from gradwire._format.files import File, write_all

_IN, _OUT = "in", "out"
_SCRIPTS = ("elements.js", "drawing.js", "details.js", "page.js")


def _key(item: Call | Op | Value) -> str:
    return f"{'m' if isinstance(item, Call) else 'o' if isinstance(item, Op) else 'v'}{item.index}"


class _Level:
    """The boxes directly inside one call, or inside none, and the edges between them."""

    def __init__(self, contents: list[Call | Op], before: list[str], after: list[str]) -> None:
        inside = (_key(item) for item in contents if isinstance(item, Op) or item.end is not None)
        self.keys = [*before, *inside, *after]
        self.edges: dict[tuple[str, str], None] = {}

    def graph(self) -> layout.Graph:
        boxes = {key: box for box, key in enumerate(self.keys)}
        edges = tuple((boxes[start], boxes[end]) for start, end in self.edges)
        return layout.Graph(len(boxes), edges, _IN in boxes)


def _way_up(item: Op | Value) -> list[tuple[Call | None, str]]:
    """Each level that holds the item, the innermost first, with the box that it is in there."""
    calls = list(enclosing(item.call)) if isinstance(item, Op) else []
    return list(zip([*calls, None], [_key(item), *map(_key, calls)], strict=True))


def _levels(network: Network) -> dict[Call | None, _Level]:
    given = [_key(value) for value in network.values if value.role == INPUT or not network.ops]
    outputs = [value for value in dict.fromkeys(network.outputs) if value.producer is not None]
    top = _Level(network.contents, given, list(map(_key, outputs)))
    levels: dict[Call | None, _Level] = {None: top}
    levels |= {call: _Level(call.contents, [_IN], [_OUT]) for call in network.calls if call.end}
    uses: list[tuple[Value, Op | Value]] = [(each, op) for op in network.ops for each in op.inputs]
    for value, user in (*uses, *zip(outputs, outputs, strict=True)):
        if value.producer is None and value.role != INPUT:
            continue
        starts, ends = _way_up(value.producer or value), _way_up(user)
        while starts[-1] == ends[-1]:
            del starts[-1], ends[-1]
        levels[ends[-1][0]].edges[starts.pop()[1], ends.pop()[1]] = None
        for call, key in starts:
            levels[call].edges[key, _OUT] = None
        for call, key in ends:
            levels[call].edges[_IN, key] = None
    return levels


def _laid_out(network: Network) -> dict[str, Any]:
    levels = _levels(network)
    graphs = {call: level.graph() for call, level in levels.items()}
    placements, notes = layout.place(graphs.values())
    numbers = {graph: number for number, graph in enumerate(placements)}
    rows = [{"edges": graph.edges, **placed._asdict()} for graph, placed in placements.items()]
    by_key = {
        _key(call) if call else "top": {"keys": level.keys, "placement": numbers[graphs[call]]}
        for call, level in levels.items()
    }
    return {"notes": [*network.notes, *notes], "placements": rows, "levels": by_key}


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def to_html(network: Network, data: dict[str, Any]) -> str:
    for call, row in zip(network.calls, data["modules"], strict=True):
        used = (value for item in call.contents if isinstance(item, Op) for value in item.inputs)
        row["weights"] = list({value.index: None for value in used if value.role == PARAMETER})
        row["is_layer"] = call.is_layer
    data |= {"summary": summary_text(network), "minor": sorted(MINOR), **_laid_out(network)}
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
