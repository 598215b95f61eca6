"""How the C lifter reads each type of native node. See csrc/binding/lifter/lift_node.c."""

from functools import partial
from typing import Any

import torch

from gradwire import _C, _torch
from gradwire._capture.lifter.adjustments import ADJUSTMENTS
from gradwire._capture.lifter.view_writes import find_inner
from gradwire._capture.node_table import node_rows, result_names
from gradwire._contract import NodePlan, NodePlanItem, NodeType
from gradwire._replay.ops import defaults_of, find_overload
from gradwire._torch.copy_slices import CopySlices

# A view's shape comes from its output, so an in-place one is made again by its twin.
_TWINS = {"aten::as_strided_", "aten::squeeze_", "aten::t_", "aten::transpose_", "aten::unsqueeze_"}
# Autograd replays these views by their function, which needs real intermediate tensors.
_REINTERPRETING = {"aten::_conj", "aten::_neg_view", "aten::view_as_complex", "aten::view_as_real"}
_DUMMIES = {"bool": False, "float": 0.0, "int": 0, "number": 0, "str": ""}


def _field(name: str, fields: set[str], prefix: str = _torch.SAVED_PREFIX) -> str | None:
    return prefix + name if name in fields else None


def _tensor_item(source: int, name: str, differentiable: bool, fields: set[str]) -> NodePlanItem:
    saved = _field(name, fields), _field(name, fields, _torch.RAW_SAVED_PREFIX)
    shape = _field(f"{name}_sym_sizes", fields), _field(f"{name}_sym_strides", fields)
    return NodePlanItem(source, differentiable, *saved, *shape)


def _dummy(argument: Any) -> Any:
    """For an argument that the node did not keep, and that no gradient depends on."""
    kind = str(argument.type)
    if argument.has_default_value() or kind.startswith("Optional"):
        return argument.default_value
    if kind.startswith("List"):
        return [_DUMMIES[kind[5:-1]]] * (argument.N or 1)
    return _DUMMIES[kind]


def _argument_item(argument: Any, edges: list[str], fields: set[str]) -> NodePlanItem:
    kind = str(argument.type)
    if "Tensor" in kind:
        source = _C.SOURCE_OPTIONAL_TENSOR if kind.startswith("Optional") else _C.SOURCE_TENSOR
        source = _C.SOURCE_TENSOR_LIST if kind.startswith("List") else source
        return _tensor_item(source, argument.name, argument.name in edges, fields)
    if argument.name in fields:
        return NodePlanItem(_C.SOURCE_FIELD, field=_field(argument.name, fields))
    return NodePlanItem(_C.SOURCE_CONSTANT, field=_dummy(argument))


def _result_item(result: Any, name: str, differentiable: bool, fields: set[str]) -> NodePlanItem:
    kind = str(result.type)
    if "Tensor" not in kind:
        field = _field(name, fields)
        return NodePlanItem(_C.SOURCE_FIELD if field else _C.SOURCE_CONSTANT, field=field or 0)
    source = _C.SOURCE_TENSOR_LIST if kind.startswith("List") else _C.SOURCE_OPTIONAL_TENSOR
    return _tensor_item(source, name, differentiable, fields)._replace(sizes_field=None)


def _plan(overload: Any, edges: list[str], differentiable: str, fields: set[str]) -> NodePlan:
    schema = _torch.schema_of(overload)
    # Keyword arguments that the node did not keep are left to their defaults.
    kept = [
        argument
        for argument in schema.arguments
        if not argument.kwarg_only or argument.name in fields or not argument.has_default_value()
    ]
    arguments = tuple(_argument_item(argument, edges, fields) for argument in kept)
    returns = zip(schema.returns, result_names(overload), differentiable, strict=True)
    results = tuple(_result_item(each, name, flag == "1", fields) for each, name, flag in returns)
    alias = schema.returns[0].alias_info
    flags = _C.LIFTED_GIVEN
    if alias is not None and schema.name not in _REINTERPRETING:
        flags |= _C.LIFTED_IN_PLACE if alias.is_write else _C.LIFTED_VIEW
    name, keywords = overload.name(), tuple(each.name for each in kept if each.kwarg_only)
    singles = sum(each.differentiable for each in arguments if each.source != _C.SOURCE_TENSOR_LIST)
    return NodePlan(name, arguments, keywords, results, flags, singles, ADJUSTMENTS.get(name))


def _find_plan(node_type: type) -> NodePlan | None:
    """None for a node that the table lacks, or whose fields differ: it has to be traced."""
    if not _torch.is_native_node(node_type):
        return None
    saved = (name for name in dir(node_type) if name.startswith(_torch.SAVED_PREFIX))
    fields = {name.removeprefix(_torch.SAVED_PREFIX) for name in saved}
    for op, edges, differentiable, known_fields in node_rows().get(node_type.__name__, ()):
        packet, dot, variant = f"aten::{op}".partition(".")
        # An in-place op that is given its result would save that, where its node needs its input.
        if packet in _TWINS or "self" in fields:
            packet = packet.removesuffix("_")
        overload = find_overload(packet + dot + variant)
        if overload is None or fields != set(known_fields.split(",")) - {""}:
            continue
        if set(edges.split(",")) <= defaults_of(overload).keys():
            return _plan(overload, edges.split(","), differentiable, fields)
    return None


class _NodeTypes(dict[type, NodeType]):
    """Makes the entry for a class of node when it is first asked for."""

    def __missing__(self, node_type: type) -> NodeType:
        if issubclass(node_type, torch.autograd.function.BackwardCFunction):
            return NodeType(None, ())
        if node_type is CopySlices:
            return self.setdefault(node_type, NodeType(None, (), partial(find_inner, self)))
        raw_fields = tuple(_torch.raw_fields_of(node_type))
        return self.setdefault(node_type, NodeType(_find_plan(node_type), raw_fields))


NODE_TYPES = _NodeTypes()
