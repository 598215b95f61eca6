"""A network as lists of rows, which strict JSON and pandas take as they are."""

from typing import Any

from torch import Tensor

from gradwire._describe.findings import Finding, line_text
from gradwire._describe.network import PARAMETER, Call, Network, Op, Value, count_of, known_sum
from gradwire._describe.statistics import Statistics

Row = dict[str, Any]


def cut_rows(network: Network) -> list[Row]:
    """The module calls after which the model could be cut, in the order in which they end."""
    calls = [call for call in network.calls if call.path and call.cut_bytes is not None]
    calls.sort(key=lambda call: (call.end, -call.depth))
    return [{"after": call.name, "module": call.index, "bytes": call.cut_bytes} for call in calls]


def totals_of(network: Network) -> Row:
    parameters = [value for value in network.values if value.role == PARAMETER]
    return {
        "ops": len(network.ops),
        "module_calls": len(network.calls),
        "parameters": count_of(parameters),
        "trainable_parameters": count_of(value for value in parameters if value.requires_grad),
        "flops": known_sum(op.flops for op in network.ops),
        "saved_bytes": known_sum(op.saved_bytes for op in network.ops),
    }


def _index(item: Call | Op | None) -> int | None:
    return None if item is None else item.index


def _attributes(item: object, *names: str) -> Row:
    return {name: getattr(item, name) for name in names}


def _statistics(value: Value | None) -> Row:
    found = (value.activation_statistics, value.gradient_statistics) if value else (None, None)
    activation, gradient = (each and dict(vars(each)) for each in found)
    return {"activation": activation, "gradient": gradient}


def _listed(tensor: Tensor | None, statistics: Statistics | None) -> Any:
    if tensor is None or statistics is None:
        return None
    tensor = tensor.detach().to_dense().cpu()
    if tensor.is_complex():
        return {"real": tensor.real.tolist(), "imaginary": tensor.imag.tolist()}
    return tensor.tolist()


def _shared_columns(item: Call | Op) -> Row:
    """The statistics are those of the first output."""
    row = _attributes(item, "settings", "saved_bytes", "flops")
    row["parameters"] = [value.name for value in item.parameters]
    for side, values in ("input", item.inputs), ("output", item.outputs):
        row[f"{side}s"] = [value.index for value in values]
        row[f"{side}_shapes"] = [value.shape for value in values]
        row[f"{side}_dtypes"] = [value.dtype for value in values]
    row["is_spoiled"] = any(value.is_spoiled for value in item.outputs)
    return row | _statistics(next(iter(item.outputs), None))


def _module_columns(call: Call | None) -> Row:
    found = (call.path, call.class_name, call.number) if call else (None, None, None)
    return dict(zip(("path", "class", "call"), found, strict=True))


def _call_row(call: Call) -> Row:
    row = _attributes(call, "index", "name") | _module_columns(call)
    row["parent"] = _index(call.parent)
    row["ops"] = [item.index for item in call.contents if isinstance(item, Op)]
    row |= _attributes(call, "depth", "inferred", "parameter_count", "trainable_count", "cut_bytes")
    return row | _shared_columns(call)


def _op_row(op: Op) -> Row:
    row = _attributes(op, "index", "name", "node", "dead_units") | {"module": _index(op.call)}
    return row | _module_columns(op.call) | _shared_columns(op)


def _value_row(value: Value, tensors: bool) -> Row:
    row = _attributes(value, "index", "name", "role", "shape", "dtype", "count", "bytes")
    row |= {"requires_grad": value.requires_grad, "producer": _index(value.producer)}
    row |= {"line": line_text(value.line)} | _statistics(value)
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
        "cuts": cut_rows(network),
        "findings": [
            item._asdict() | {"op": _index(item.op), "value": item.value.index} for item in findings
        ],
        "notes": list(network.notes),
    }
