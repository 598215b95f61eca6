"""The table of torch's native nodes: each one's op, edges, differentiable results and fields.

tools/generate_tables.py writes nodes.txt from torch's own table of derivatives.
"""

from functools import cache
from importlib.resources import files
from typing import Any

from gradwire import _torch


@cache
def node_rows() -> dict[str, list[list[str]]]:
    """A node's name may mean different things in different versions of torch."""
    table: dict[str, list[list[str]]] = {}
    for line in files(__package__).joinpath("nodes.txt").read_text().splitlines():
        if not line.startswith("#"):
            name, *columns = line.split()
            table.setdefault(name, []).append([*columns, ""][:4])
    return table


def result_names(overload: Any) -> list[str]:
    """The names under which a node saves each of its op's results."""
    returns = _torch.schema_of(overload).returns
    return [each.name or f"result{at if returns[1:] else ''}" for at, each in enumerate(returns)]


def saves_result(name: str) -> bool:
    """Whether the node of an op with one result, or of its in-place twin, saves that result."""
    packet, dot, variant = name.partition(".")
    return "result" in kept_arguments().get(packet.removesuffix("_") + dot + variant, ())


@cache
def kept_arguments() -> dict[str, set[str]]:
    """For an op, such as "aten::view": what its node keeps. The lifter makes up the rest."""
    kept: dict[str, set[str]] = {}
    for rows in node_rows().values():
        for op, _, _, fields in rows:
            kept.setdefault(f"aten::{op}", set()).update(fields.split(","))
    return kept
