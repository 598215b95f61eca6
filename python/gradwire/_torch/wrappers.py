"""Tensors that have a shape and no memory, and the places where torch would reach for it anyway."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwire._torch.lookup import private

NO_TORCH_FUNCTION = private("_disabled_torch_function_impl", "remote tensors")
make_bare_wrapper = private("torch:Tensor._make_wrapper_subclass", "remote tensors")
forbid_pointer = private("_set_throw_on_mutable_data_ptr", "remote tensors")
_higher_order_ops = private("torch._ops:_higher_order_ops", "remote tensors")

_libraries: list[torch.library.Library] = []


def make_wrapper(*geometry: Any, **options: Any) -> Any:
    """C++ that asks for its memory, as DLPack does, raises and does not get a null pointer."""
    tensor = make_bare_wrapper(*geometry, **options)
    forbid_pointer(tensor)
    return tensor


def convert_arguments(op: Any, convert: Callable[..., tuple[Any, ...]]) -> None:
    """Has a composite op take `convert(*args)`, if a tensor subclass is among its arguments."""

    def kernel(*args: Any) -> Any:
        return op.decompose(*convert(*args))

    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    library.impl(op, kernel, "PythonTLSSnapshot")


def check_data_assignments(check: Callable[[Tensor, Tensor], None]) -> None:
    """Calls `check(target, value)` before `target.data = value`, if either is a tensor subclass.

    The assignment asks no subclass, but it does ask the dispatcher whether the two are compatible.
    """

    def checked(target: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        check(target, value)
        return target, value

    convert_arguments(torch.ops.aten._has_compatible_shallow_copy_type.default, checked)


def handle_higher_order_ops(cls: type, handler: Callable[..., Any]) -> None:
    """Has ops such as `flex_attention` call `handler(name, ...)` for a tensor of this subclass."""
    for name, op in _higher_order_ops.items():
        op.py_impl(cls)(functools.partial(handler, name))
