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


def to_dot(network: Network, ops: bool, depth: int | None) -> str:
    lines = list(_PREAMBLE)
    boxes: dict[Op, str] = {}

    def add(item: Call | Op, level: int) -> None:
        """Writes an item as one box, or as a cluster with its contents."""
        indent = "  " * (level + 1)
        if isinstance(item, Op):
            box, title, fill, inside = f"op{item.index}", item.name, "#ffffff", [item]
        elif not item.ops:
            return
        elif (depth is not None and level >= depth) or (item.is_layer and not ops):
            box, title, fill, inside = f"module{item.index}", _title(item), "#dbeafe", item.ops
        else:
            lines.append(f"{indent}subgraph cluster{item.index} {{")
            lines.append(f"{indent}  {_label(_title(item))}")
            for inner in item.contents:
                add(inner, level + 1)
            lines.append(f"{indent}}}")
            return
        shape = shape_text(item.outputs[0].shape) if item.outputs else ""
        label = _label(title, settings_text(item.settings), shape)
        lines.append(f'{indent}{box} [{label}, fillcolor="{fill}"]')
        boxes.update(dict.fromkeys(inside, box))

    for item in network.contents:
        add(item, 0)
    for value in network.values:
        if value.role == INPUT or not network.ops:
            label = _label(value.name or value.role, shape_text(value.shape))
            lines.append(f'  value{value.index} [{label}, fillcolor="#f1f5f9"]')
    edges: dict[tuple[str, str], None] = {}
    for op in network.ops:
        for value in (value for value in op.inputs if value.producer or value.role == INPUT):
            start = boxes[value.producer] if value.producer else f"value{value.index}"
            edges[start, boxes[op]] = None
    lines += [f"  {start} -> {end}" for start, end in edges if start != end]
    return "\n".join([*lines, "}", ""])
