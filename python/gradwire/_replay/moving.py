"""Adapts an op to the devices that `map_location` has moved its tensors to."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._contract import ResolvedOp
from gradwire._replay.builtins import attach
from gradwire._replay.ops import by_name
from gradwire._replay.portable import EQUIVALENTS
from gradwire.errors import GraphError

CPU_ARGUMENTS: dict[str, tuple[int, ...]] = {
    "aten::_cudnn_ctc_loss": (1,),
    "aten::_pack_padded_sequence": (1,),
    "aten::_pack_padded_sequence_backward": (2,),
    "aten::_pad_packed_sequence": (1,),
    "aten::tensor_split.tensor_indices_or_sections": (1,),
}
"""The places of the tensors that a kernel reads on the CPU, wherever the others are."""
_CPU_RESULTS: dict[str, tuple[int, ...]] = {"aten::_pack_padded_sequence": (1,)}
"""The same, for the results that an op's backward reads."""
if torch.version.hip is None:
    # The seed and offset of the dropout mask. ROCm's kernels keep them on the device.
    CPU_ARGUMENTS["aten::_efficient_attention_backward"] = (12, 13)
    CPU_ARGUMENTS["aten::_scaled_dot_product_efficient_attention_backward"] = (7, 8)
    _CPU_RESULTS["aten::_efficient_attention_forward"] = (2, 3)
    _CPU_RESULTS["aten::_scaled_dot_product_efficient_attention"] = (2, 3)


def on_cpu(values: tuple[Any, ...], places: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple(
        value.cpu() if place in places and isinstance(value, Tensor) else value
        for place, value in enumerate(values)
    )


def _run_with_cpu_tensors(overload: Any, /, *args: Any, given: Any = None, **kwargs: Any) -> Any:
    args = on_cpu(args, CPU_ARGUMENTS.get(overload.name(), ()))
    if given is None:
        return overload(*args, **kwargs)
    if places := _CPU_RESULTS.get(overload.name()):
        given = on_cpu(given, places)
    return _C.call_with_outputs(overload, args, given, kwargs)


def widened(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(widened, value))
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value


def run_equivalent(overload: Any, /, *args: Any, given: Any = None, **kwargs: Any) -> Any:
    """Given results keep their values, and take the history of the computed ones."""
    equivalent, schema = EQUIVALENTS[overload.name()], _torch.schema_of(overload)
    arguments = by_name(overload, args, kwargs)
    wide = {name: widened(value) for name, value in arguments.items()}
    results: list[Any] = list(equivalent.compute(wide, widened(given)))
    if not arguments.get("half_to_float"):
        outputs = slice(equivalent.outputs)
        results[outputs] = [result.to(args[0].dtype) for result in results[outputs]]
    results += [None] * (len(schema.returns) - len(results))
    if given is None:
        for name in _torch.STATISTICS:
            if wide.get(name) is not arguments.get(name):
                # As the kernels do, this leaves the version counter alone.
                arguments[name].data.copy_(wide[name])
    else:
        pairs = zip(results, given if isinstance(given, tuple) else (given,), strict=True)
        results = [_with_history(values, result) for result, values in pairs]
    return tuple(results) if len(results) > 1 else results[0]


def _with_history(values: Any, computed: Tensor | None) -> Any:
    if computed is None or not computed.requires_grad or not isinstance(values, Tensor):
        return values
    return attach(computed.to(values.dtype), values)


def after_moves(resolved: ResolvedOp, places: Mapping[str, torch.device]) -> ResolvedOp:
    """The op, or what runs in its place. `places` says where each device's tensors have gone."""
    moves = ((torch.device(old).type, new.type) for old, new in places.items())
    left = {old for old, new in moves if old != new}
    if not left:
        return resolved
    overload = resolved.overload
    name = overload.name()
    if name in EQUIVALENTS and EQUIVALENTS[name].device_type in (None, *left):
        return resolved._replace(function=partial(run_equivalent, overload), overload=None)
    kinds = sorted({device.type for device in places.values()})
    if "meta" in kinds:
        return resolved
    if not any(_torch.has_kernel(name, kind) for kind in kinds):
        raise GraphError(
            f"{name} cannot move to {' or '.join(kinds)}, and has no portable equivalent; load "
            "the message on the kind of device that made it, or with graph=False"
        )
    if "cpu" in left and (name in CPU_ARGUMENTS or name in _CPU_RESULTS):
        return resolved._replace(function=partial(_run_with_cpu_tensors, overload), overload=None)
    return resolved
