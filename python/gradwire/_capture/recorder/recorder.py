"""The C recorder as a dispatch mode, with the questions that it asks of Python.

`RecorderCallbacks` in `_contract.py` specifies the methods that C calls.
"""

from typing import Any

from torch import Tensor

from gradwire import _C, _torch
from gradwire._capture.recorder import op_traits
from gradwire._capture.recorder.private_writes import PrivateWrites
from gradwire._contract import OpTraits
from gradwire._replay.context import LoadContext
from gradwire._torch import activation_checkpoints, node_layout, redispatching


class _AnyOp(LoadContext):
    """Looks up the ops that `Recorder.run` runs. This process ran them, so all are allowed."""

    def _permits(self, name: str) -> bool:
        return True


class Recorder(_C.Recorder, _torch.TorchDispatchMode):  # type: ignore[misc]
    """Logs the ATen ops that this thread runs, so that a message can hold them and their inputs."""

    supports_higher_order_operators = True
    tracing = False
    """Whether it logs the backward of one node, as a `TraceRecorder` does, and not a forward."""

    def __init__(self) -> None:
        node_layout.calibrate()  # C reads the memory of autograd nodes, and needs their layout.
        _C.Recorder.__init__(self, _AnyOp(), self.tracing)
        _torch.TorchDispatchMode.__init__(self)

    def run(self, program: _C.Program, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        """Computes again the values that `dumps` sends in place of the ops that made them.

        The inputs are the user's tensors, so an in-place op writes to a private copy. A result
        that lies in such a copy has to be taken from it before `restore` drops the copies.
        """
        writes = PrivateWrites()
        try:
            with writes:
                results = program.run(inputs)
            return tuple(map(writes.as_it_is_now, results))
        finally:
            writes.restore()

    def traits(self, overload: Any) -> OpTraits:
        return op_traits.traits(overload, self.tracing)

    def is_packing(self) -> bool:
        """Whether saved-tensor hooks are installed that may not give back what was saved."""
        hooks = _torch.saved_tensor_hooks(True)  # The innermost pack and unpack hooks, or None.
        return hooks is not None and not activation_checkpoints.is_exact(hooks[1])

    def in_activation_checkpoint(self) -> bool:
        """Whether the first forward of a non-reentrant activation checkpoint is running."""
        return activation_checkpoints.pending_recomputation() is not None


# The first call of `calibrate` experiments on real autograd nodes, so it must run eagerly.
_torch.never_compile(Recorder.__init__)


class TraceRecorder(Recorder, redispatching.ThreadMode):  # type: ignore[misc]
    """Logs a node's backward, as a function of its gradients.

    It is a `ThreadMode`, under which compiled code stays compiled, because the trace has to agree
    with the real backward's kernels. Under `record`, compiled code runs eagerly.
    """

    tracing = True
