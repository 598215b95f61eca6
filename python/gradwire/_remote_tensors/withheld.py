"""What a loaded checkpoint leaves in place of a gradient that is for a server's own optimizer."""

from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._objects.walking import tensors_in
from gradwire.errors import GraphError

_ZEROING = ("aten::zero_", "aten::_foreach_zero_")


class WithheldGradient(Tensor):
    """It has no values and no memory. It can be zeroed, and a backward then replaces it."""

    is_zero: bool

    __torch_function__ = _torch.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, parameter: Tensor, is_zero: bool) -> Any:
        made: Any = _torch.make_wrapper(
            cls, parameter.shape, dtype=parameter.dtype, device=_torch.CPU
        )
        made.is_zero = is_zero
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WithheldGradient(size={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        if op.name() not in _ZEROING:
            raise refusal()
        for tensor in tensors_in(args):
            if isinstance(tensor, cls):
                tensor.is_zero = True
            else:
                torch.zero_(tensor)
        return args[0] if op.name() == "aten::zero_" else None


def refusal() -> GraphError:
    return GraphError(
        "this gradient was for a server's own optimizer, so the checkpoint could not hold it: call "
        "zero_grad() after loading"
    )
