"""What an op's results would be like at home. Meta kernels say, but some speak for CUDA."""

from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._objects.walking import map_instances
from gradwire._remote_tensors import worker_ops
from gradwire._remote_tensors.dispatch import OpCall
from gradwire._remote_tensors.served_planner import on_meta

# Their meta kernels give other sizes or dtypes than the CPU's.
_MISLEADING_META = (
    "aten::_batch_norm_with_update",
    "aten::addbmm_",
    "aten::multilabel_margin_loss_forward",
)
_NORMS = ("aten::native_batch_norm", "aten::_native_batch_norm_legit", "aten::native_layer_norm")


def foresee(call: OpCall) -> tuple[OpCall, Any] | None:
    """The call on meta tensors, and its result."""
    name = call.op.name()
    if name in _MISLEADING_META:
        return None
    try:
        with _torch.unobserved():
            on_meta_call = OpCall.of(call.op, *_meta_arguments(call.args, call.kwargs))
            result = call.op(*on_meta_call.args, **on_meta_call.kwargs)
            if name.partition(".")[0] in _NORMS:
                result = _with_cpu_statistics(call, *result)
            elif name in ("aten::convolution", "aten::convolution_backward"):
                result = _in_cpu_format(call, result)
    except Exception:
        return None  # It has no meta kernel, its sizes depend on data, or it is about to fail.
    return on_meta_call, result


def _meta_arguments(args: Any, kwargs: dict[str, Any]) -> Any:
    def convert(tensor: Tensor) -> Tensor:
        made = on_meta(tensor)
        _torch.set_conjugate(made, tensor.is_conj())
        _torch.set_negative(made, tensor.is_neg())
        return made

    args, kwargs = map_instances(convert, (args, kwargs))
    return args, kwargs | {"device": torch.device("meta")} if "device" in kwargs else kwargs


def _by_name(call: OpCall) -> dict[str, Any]:
    return dict(zip(worker_ops.argument_names(call.op), call.args, strict=False))


def _with_cpu_statistics(call: OpCall, output: Tensor, *statistics: Tensor) -> tuple[Tensor, ...]:
    is_mixed, arguments = len({each.dtype for each in call.tensors}) > 1, _by_name(call)
    is_frozen = "momentum" in arguments and not arguments.get("training")
    dtype = torch.float32 if is_mixed else output.dtype
    return output, *(x.new_empty((0,) if is_frozen else x.shape, dtype=dtype) for x in statistics)


def _in_cpu_format(call: OpCall, result: Any) -> Any:
    if (arguments := _by_name(call))["weight"].dim() < 4:
        return result
    memory_format = _torch.convolution_format(arguments)

    def convert(tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, memory_format=memory_format) if tensor.dim() > 1 else tensor

    return map_instances(convert, result)
