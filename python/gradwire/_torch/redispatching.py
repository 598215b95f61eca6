"""Runs an op from a dispatch mode's handler, with the result that it has under no mode.

Until a handler returns, torch neither resolves conjugate and negative views nor autocasts. Both
have been done to the op's arguments by then, but some kernels call further ops.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import torch

from gradwire import _torch

# ATen's ops whose kernels call one that autocast would cast. Whether it would here cannot be told:
# a composite op above them, such as `pinverse`, may have switched it off.
AUTOCAST_INSIDE = {
    "aten::_trilinear",
    "aten::affine_grid_generator",
    "aten::linalg_pinv.atol_rtol_tensor",
}


class ThreadMode(_torch.TorchDispatchMode):
    """A mode under which compiled code stays compiled, and which no other thread can notice.

    torch's own `__enter__` and `__exit__` save and restore flags of the whole process.
    """

    def __enter__(self) -> Self:
        _torch.push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _torch.pop_mode(None)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class SideMode(ThreadMode):
    """A thread's mode whose handler is Python code, which torch.compile must not compile."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _torch.never_compile(cls.__torch_dispatch__)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch's own way to the same end imports torch._dynamo, which takes seconds.
        return False


def run(overload: Any, /, *args: Any, **kwargs: Any) -> Any:
    for key in _torch.LAZY_KEYS:
        _torch.exclude_key(key, False)
    if overload.namespace in ("aten", "prim"):
        return overload(*args, **kwargs)
    with _autocasting_inside(overload):
        return overload(*args, **kwargs)


def run_opened(mode: SideMode, overload: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The same, but the mode also sees the ops that the kernel calls."""
    leaves = _torch.pytree.tree_leaves((args, kwargs))
    tensors = [item for item in leaves if isinstance(item, torch.Tensor)]
    if any(map(_torch.dispatches_in_python, tensors)):
        return run(overload, *args, **kwargs)
    keys = _torch.keys_below_modes(tensors or [torch.empty(0, device=kwargs.get("device"))])
    for key in _torch.LAZY_KEYS:
        _torch.exclude_key(key, False)
    with nullcontext() if overload.namespace == "aten" else _autocasting_inside(overload), mode:
        return overload.redispatch(keys, *args, **kwargs)


@contextmanager
def _autocasting_inside(overload: Any) -> Iterator[None]:
    keys = _torch.autocast_keys_on_entry()
    keys = [key for key in keys if not _torch.has_autocast_rule(overload.name(), key)]
    try:
        for key in keys:
            _torch.exclude_key(key, False)
        yield
    finally:
        for key in keys:
            _torch.exclude_key(key, True)


def loses_autocast(name: str) -> bool:
    """Whether `run` may compute this op in a higher precision than it has under no mode."""
    return name in AUTOCAST_INSIDE and bool(_torch.autocast_keys_on_entry())
