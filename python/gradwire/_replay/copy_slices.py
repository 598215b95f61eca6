"""Makes the node of an in-place op on a view again, by that op on a view of zeros.

The op is given its result, so no kernel runs, and the zeros are neither read nor written.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from gradwire import _C, _torch
from gradwire._objects.nodes import InternalHook
from gradwire._replay import checks
from gradwire._replay.builtins import as_strided, attach
from gradwire._torch import redispatching
from gradwire.errors import GraphError

_CLONE = torch.ops.aten.clone.default


class _SavedValues(redispatching.SideMode):
    """To save the view, autograd clones it before the op and detaches it after. This answers."""

    def __init__(self, view: Tensor, before: Tensor | None, after: Tensor | None) -> None:
        super().__init__()
        self._view = view
        self.answers = {}
        for op, values in (_CLONE, before), (_torch.DETACH, after):
            if values is None:
                continue
            if (values.shape, values.dtype) != (view.shape, view.dtype):
                raise ValueError("a saved tensor has another shape or dtype than the view")
            self.answers[op] = values.detach()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.answers and args[0] is self._view:
            return self.answers.pop(func)
        return redispatching.run(func, *args, **(kwargs or {}))

    def packing(self) -> AbstractContextManager[object]:
        """A pack hook of the reader's is handed the view itself, with no detach."""
        hooks = _torch.saved_tensor_hooks(True)
        if hooks is None or _torch.DETACH not in self.answers:
            return nullcontext()
        pack, unpack = hooks
        # The node keeps its hooks, which must not keep the view.
        pending = {id(self._view): self.answers.pop(_torch.DETACH)}
        return saved_tensors_hooks(lambda tensor: pack(pending.pop(id(tensor), tensor)), unpack)


class _OnlyOnce(InternalHook):
    """A second derivative would go through the view's own nodes, which no message holds."""

    def __call__(self, _: object) -> None:
        if torch.is_grad_enabled():
            raise GraphError(
                "CopySlices, the node of an in-place op on a view, saved that view without its "
                "history, and so cannot be differentiated again (create_graph=True); send it with "
                "a record, or send a cut with graph=False"
            )


def copy_slices(
    find_op: Callable[[str], Any],
    handle: Tensor | None,
    values: Tensor,
    zeros: Tensor,
    place: Sequence[Any],
    call: Sequence[Any],
    saved: Sequence[Tensor | None],
) -> Tensor:
    name, args, kwargs = call
    if (overload := find_op(name)) is None:
        raise ValueError(f"{name!r} is not an in-place op that a message may run")
    before, after = saved
    sizes, strides, offset = place
    checks.relative_view(zeros, offset, size=sizes, stride=strides)
    base = zeros.detach()
    if after is not None:
        # The saved result takes the base's version counter, which has to notice writes to it.
        base = after.detach()
        base.data = zeros
    base = base if handle is None else attach(handle, base)
    view = as_strided(base, sizes, strides, offset)
    if before is None and after is None:
        _C.call_with_outputs(overload, (view, *args), None, kwargs)
    else:
        with _SavedValues(view, before, after) as mode, mode.packing():
            _C.call_with_outputs(overload, (view, *args), None, kwargs)
        if _torch.DETACH in mode.answers:
            raise ValueError(f"{name} did not save its result")
        if handle is not None:
            node: Any = base.grad_fn
            node.register_prehook(_OnlyOnce())
            _C.free_in_steps(node)
    return attach(base, values)
