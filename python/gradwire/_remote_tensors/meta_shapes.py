"""Predicts the sizes, strides and dtypes that an op's results would have on the CPU.

With a prediction, the client need not wait for the server. It comes from torch's meta kernels. A
few of those follow CUDA's kernels where the CPU's differ, and this file corrects them.

torch's fake tensors would be no better. They take 3 to 10 times as long, import the compiler, and
also predict the wrong strides for batch norm.
"""

from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._objects.walking import map_instances
from gradwire._remote_tensors.operators import OpCall, aten
from gradwire._remote_tensors.tensor import Geometry, lazy_flags, with_lazy_flags

# Their meta kernels give other sizes or dtypes than the CPU's, so the client waits for these ops.
_MISLEADING = aten("_batch_norm_with_update addbmm_ multilabel_margin_loss_forward")
_BATCH_NORMS = aten("native_batch_norm _native_batch_norm_legit")
_META = torch.device("meta")


def run_on_meta(call: OpCall) -> tuple[OpCall, Any] | None:
    """Returns None if there is no prediction. Otherwise it returns the call with meta tensors, and
    its result, from which the caller can tell which results share memory with which arguments."""
    name = call.op.name().partition(".")[0]
    if name in _MISLEADING:
        return None
    try:
        with _torch.unobserved():
            args, kwargs = map_instances(_on_meta, (call.args, call.kwargs))
            kwargs |= {"device": _META} if "device" in kwargs else {}
            result = _OWN_KERNELS.get(name, call.op)(*args, **kwargs)
            if name in _BATCH_NORMS or name == "aten::native_layer_norm":
                result = _with_cpu_statistics(call, *result)
            if name in _BATCH_NORMS or name == "aten::native_batch_norm_backward":
                result = _in_format(result, _format_of(call.by_name()["input"]))
            elif name in ("aten::convolution", "aten::convolution_backward"):
                arguments = call.by_name()
                if arguments["weight"].dim() >= 4:  # Fewer dimensions have no channels-last format.
                    result = _in_format(result, _torch.convolution_format(arguments))
    except Exception:
        return None  # It has no meta kernel, its sizes depend on data, or it is about to fail.
    return OpCall.of(call.op, args, kwargs), result


def _cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """torch's meta kernel for `cat` is slow Python, and a language model's cache of keys and values
    calls it with new sizes at each token. This handles the usual case, and leaves to torch the
    tensors that need promotion, that do not match, or that are all channels-last. A new cache does
    not match: it is an empty tensor with one dimension."""
    first = max(tensors, key=Tensor.dim)
    dim = range(first.dim())[dim] if dim < 0 else dim
    kinds = {(x.dtype, x.shape[:dim], x.shape[dim + 1 :], x.dim()) for x in tensors}
    if len(kinds) > 1 or not any(
        _torch.suggest_format(x) == torch.contiguous_format for x in tensors
    ):
        return torch.cat(tensors, dim)
    sizes = *first.shape[:dim], sum(each.size(dim) for each in tensors), *first.shape[dim + 1 :]
    return torch.empty(sizes, dtype=first.dtype, device=_META)


def _grouped_mm(left: Tensor, right: Tensor, offs: Tensor | None = None, *rest: Any) -> Tensor:
    """torch's meta kernel accepts only bfloat16, which is all that a GPU's kernel does.

    There is no prediction with a bias or an `out_dtype`, which are in `rest`, or if the CPU's
    kernel would pad the rows to 16 bytes. Invalid arguments fail on the server.
    """
    rows, columns = left.size(-2), right.size(-1)
    if any(each is not None for each in rest) or columns * left.itemsize % 16:
        raise NotImplementedError
    groups = () if left.dim() != right.dim() else (len(left if offs is None else offs),)
    return torch.empty((*groups, rows, columns), dtype=left.dtype, device=_META)


_OWN_KERNELS: dict[str, Any] = {"aten::cat": _cat, "aten::_grouped_mm": _grouped_mm}


def _on_meta(tensor: Tensor) -> Any:
    geometry = Geometry.of(tensor)
    memory = torch.empty(geometry.end // tensor.itemsize, dtype=tensor.dtype, device=_META)
    return with_lazy_flags(
        memory.as_strided(geometry.sizes, geometry.strides, geometry.offset), lazy_flags(tensor)
    )


def _with_cpu_statistics(call: OpCall, output: Tensor, *statistics: Tensor) -> tuple[Tensor, ...]:
    """A norm's mean and deviation are float32 on the CPU only if its arguments have mixed dtypes.
    They are empty for a batch norm, the one norm with a `momentum`, if it is not training."""
    is_mixed, arguments = len({each.dtype for each in call.tensors}) > 1, call.by_name()
    is_frozen = "momentum" in arguments and not arguments.get("training")
    dtype = torch.float32 if is_mixed else output.dtype
    return output, *(x.new_empty((0,) if is_frozen else x.shape, dtype=dtype) for x in statistics)


def _format_of(tensor: Tensor) -> torch.memory_format:
    """The CPU's batch norm prefers the contiguous format for an input that fits both formats."""
    return torch.contiguous_format if tensor.is_contiguous() else _torch.suggest_format(tensor)


def _in_format(result: Any, memory_format: torch.memory_format) -> Any:
    def convert(tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, memory_format=memory_format) if tensor.dim() > 1 else tensor

    return map_instances(convert, result)
