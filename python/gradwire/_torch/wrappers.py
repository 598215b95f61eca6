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
without_dispatch = private("_DisableTorchDispatch", "remote tensors")
count_writes = private("_increment_version", "remote tensors")
has_function_mode = private("_is_torch_function_mode_enabled", "remote tensors")
in_functorch = private("_are_functorch_transforms_active", "remote tensors")
is_deterministic = private("_get_deterministic_algorithms", "remote tensors")
only_warns = private("_get_deterministic_algorithms_warn_only", "remote tensors")
is_tracing = private("_is_tracing", "remote tensors")
forward_level = functools.partial(getattr, torch.autograd.forward_ad, "_current_level")
_higher_order_ops = private("torch._ops:_higher_order_ops", "remote tensors")

_SETTERS = {
    "flash_sdp_enabled": "sdp_use_flash",
    "mem_efficient_sdp_enabled": "sdp_use_mem_efficient",
    "cudnn_sdp_enabled": "sdp_use_cudnn",
    "math_sdp_enabled": "sdp_use_math",
}

_libraries: list[torch.library.Library] = []


def make_wrapper(*geometry: Any, **options: Any) -> Any:
    """Makes a tensor with no memory.

    C++ code that asks for its address, as DLPack does, gets an error and not a null pointer.
    """
    tensor = make_bare_wrapper(*geometry, **options)
    forbid_pointer(tensor)
    return tensor


def convert_arguments(op: Any, convert: Callable[..., tuple[Any, ...]]) -> None:
    """Has a composite op take `convert(*args)`, if a tensor subclass is among its arguments."""

    def kernel(*args: Any) -> Any:
        return op.decompose(*convert(*args))

    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    library.impl(op, kernel, "PythonTLSSnapshot")


def has_own_kernel(op: Any, dispatch_key: str) -> bool:
    return bool(op.has_kernel_for_dispatch_key(private(f"DispatchKey.{dispatch_key}", "views")))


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


def backend_setting(name: str, *where: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """The getter and the setter behind one of `torch.backends`, which take no Python frame."""
    suffixes = ("_getter", "_setter") if where else ("", "")
    getter = private(f"_get_{name}{suffixes[0]}", "remote tensors")
    setter = private(f"_set_{_SETTERS.get(name, name)}{suffixes[1]}", "remote tensors")
    return functools.partial(getter, *where), functools.partial(setter, *where)
