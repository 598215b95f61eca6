"""A network as lists of rows, which strict JSON and pandas take as they are."""

from typing import Any

from torch import Tensor

from gradwire._describe.findings import Finding, line_text
from gradwire._describe.network import PARAMETER, Call, Network, Op, Value, count_of
from gradwire._describe.statistics import Statistics

Row = dict[str, Any]


def cuts_of(network: Network) -> list[Call]:
    calls = [call for call in network.calls if call.path and call.cut_bytes is not None]
    return sorted(calls, key=lambda call: (call.end, -call.depth))


def totals_of(network: Network) -> Row:
    saved = [op.saved_bytes for op in network.ops if op.saved_bytes is not None]
    flops = [op.flops for op in network.ops if op.flops is not None]
    parameters = [value for value in network.values if value.role == PARAMETER]
    return {
        "ops": len(network.ops),
        "module_calls": len(network.calls),
        "parameters": count_of(parameters),
        "trainable_parameters": count_of(value for value in parameters if value.requires_grad),
        "flops": sum(flops) if flops else None,
        "saved_bytes": sum(saved) if saved else None,
    }


def _index(item: Call | Op | None) -> int | None:
    return None if item is None else item.index


def _statistics(statistics: Statistics | None) -> Row | None:
    return None if statistics is None else statistics.to_dict()


def _listed(tensor: Tensor | None, statistics: Statistics | None) -> Any:
    if tensor is None or statistics is None:
        return None
    tensor = tensor.detach().to_dense().cpu()
    if tensor.is_complex():
        return {"real": tensor.real.tolist(), "imaginary": tensor.imag.tolist()}
    return tensor.tolist()


def _ports(item: Call | Op) -> Row:
    """The statistics are those of the first output."""
    first = item.outputs[0] if item.outputs else None
    return {
        "inputs": [value.index for value in item.inputs],
        "outputs": [value.index for value in item.outputs],
        "input_shapes": [value.shape for value in item.inputs],
        "output_shapes": [value.shape for value in item.outputs],
        "input_dtypes": [value.dtype for value in item.inputs],
        "output_dtypes": [value.dtype for value in item.outputs],
        "settings": item.settings,
        "saved_bytes": item.saved_bytes,
        "flops": item.flops,
        "is_spoiled": any(value.is_spoiled for value in item.outputs),
        "activation": _statistics(first.activation_statistics) if first else None,
        "gradient": _statistics(first.gradient_statistics) if first else None,
    }


def _call_row(call: Call) -> Row:
    return {
        "index": call.index,
        "name": call.name,
        "path": call.path,
        "class": call.class_name,
        "call": call.number,
        "parent": _index(call.parent),
        "depth": call.depth,
        "inferred": call.inferred,
        "ops": [item.index for item in call.contents if isinstance(item, Op)],
        "parameters": [value.name for value in call.parameters],
        "parameter_count": call.parameter_count,
        "trainable_count": call.trainable_count,
        "cut_bytes": call.cut_bytes,
        **_ports(call),
    }


def _op_row(op: Op) -> Row:
    return {
        "index": op.index,
        "name": op.name,
        "node": op.node,
        "module": _index(op.call),
        "path": op.call.path if op.call else None,
        "class": op.call.class_name if op.call else None,
        "call": op.call.number if op.call else None,
        "parameters": [value.name for value in op.inputs if value.role == PARAMETER],
        "dead_units": op.dead_units,
        **_ports(op),
    }


def _value_row(value: Value, tensors: bool) -> Row:
    row = {
        "index": value.index,
        "name": value.name,
        "role": value.role,
        "shape": value.shape,
        "dtype": value.dtype,
        "count": value.count,
        "bytes": value.bytes,
        "requires_grad": value.requires_grad,
        "producer": _index(value.producer),
        "line": line_text(value.line),
        "activation": _statistics(value.activation_statistics),
        "gradient": _statistics(value.gradient_statistics),
    }
    if tensors:
        row["activation_values"] = _listed(value.activation, value.activation_statistics)
        row["gradient_values"] = _listed(value.gradient, value.gradient_statistics)
    return row


def to_dict(network: Network, findings: list[Finding], tensors: bool) -> Row:
    return {
        "source": network.source,
        "totals": totals_of(network),
        "modules": [_call_row(call) for call in network.calls],
        "ops": [_op_row(op) for op in network.ops],
        "values": [_value_row(value, tensors) for value in network.values],
        "edges": [
            {"from": value.producer.index, "to": op.index, "value": value.index}
            for op in network.ops
            for value in dict.fromkeys(op.inputs)
            if value.producer is not None
        ],
        "outputs": [value.index for value in network.outputs],
        "cuts": [
            {"after": call.name, "module": call.index, "bytes": call.cut_bytes}
            for call in cuts_of(network)
        ],
        "findings": [
            {
                "kind": item.kind,
                "op": _index(item.op),
                "value": item.value.index,
                "text": item.text,
                "file": item.file,
                "line": item.line,
            }
            for item in findings
        ],
        "notes": list(network.notes),
    }
