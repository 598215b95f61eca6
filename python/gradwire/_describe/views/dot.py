"""A network as Graphviz source."""

from gradwire._describe.network import INPUT, Call, Network, Op
from gradwire._describe.views.table import settings_text
from gradwire._format.inspection.text import printable, shape_text

_LONGEST_LINE = 200
_PREAMBLE = [
    "digraph network {",
    '  graph [fontname="sans-serif", fontsize=11, labeljust=l, style=rounded]',
    '  graph [color="#94a3b8", ranksep=0.3]',
    '  node [fontname="sans-serif", fontsize=10, shape=box, style="rounded,filled"]',
    '  node [color="#64748b"]',
    '  edge [color="#64748b", arrowsize=0.6]',
]


def _label(*lines: str) -> str:
    """In a quoted string Graphviz gives a meaning to backslashes and to entities."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    escaped = (printable(line[:_LONGEST_LINE]).translate(escapes) for line in lines if line)
    return 'label="' + "\\n".join(escaped) + '"'


def _title(call: Call) -> str:
    name = call.label + ("?" if call.inferred else "")
    return f"{name}: {call.class_name}" if call.class_name else name


class _Writer:
    def __init__(self, ops: bool, depth: int | None) -> None:
        self.lines = list(_PREAMBLE)
        self.boxes: dict[Op, str] = {}
        self._ops = ops
        self._depth = depth

    def _assign(self, item: Call | Op, box: str) -> None:
        if isinstance(item, Op):
            self.boxes[item] = box
        else:
            for inner in item.contents:
                self._assign(inner, box)

    def _add_box(self, item: Call | Op, indent: str) -> None:
        if isinstance(item, Op):
            box, title, fill = f"op{item.index}", item.name, "#ffffff"
        else:
            box, title, fill = f"module{item.index}", _title(item), "#dbeafe"
        shape = shape_text(item.outputs[0].shape) if item.outputs else ""
        label = _label(title, settings_text(item.settings), shape)
        self.lines.append(f'{indent}{box} [{label}, fillcolor="{fill}"]')
        self._assign(item, box)

    def add(self, contents: list[Call | Op], level: int) -> None:
        indent = "  " * (level + 1)
        is_deepest = self._depth is not None and level >= self._depth
        for item in contents:
            if isinstance(item, Call) and item.end is None:
                continue
            if isinstance(item, Op) or is_deepest or (item.is_layer and not self._ops):
                self._add_box(item, indent)
                continue
            self.lines.append(f"{indent}subgraph cluster{item.index} {{")
            self.lines.append(f"{indent}  {_label(_title(item))}")
            self.add(item.contents, level + 1)
            self.lines.append(f"{indent}}}")


def to_dot(network: Network, ops: bool, depth: int | None) -> str:
    writer = _Writer(ops, depth)
    writer.add(network.contents, 0)
    for value in network.values:
        if value.role == INPUT or not network.ops:
            label = _label(value.name or value.role, shape_text(value.shape))
            writer.lines.append(f'  value{value.index} [{label}, fillcolor="#f1f5f9"]')
    edges: dict[tuple[str, str], None] = {}
    for op in network.ops:
        for value in (value for value in op.inputs if value.producer or value.role == INPUT):
            start = writer.boxes[value.producer] if value.producer else f"value{value.index}"
            edges[start, writer.boxes[op]] = None
    writer.lines += [f"  {start} -> {end}" for start, end in edges if start != end]
    return "\n".join([*writer.lines, "}", ""])
