"""The C recorder as a dispatch mode."""

from typing import Any

from torch import Tensor

from gradwire import _C, _torch
from gradwire._capture.recorder import op_traits
from gradwire._capture.recorder.private_writes import PrivateWrites
from gradwire._contract import OpTraits
from gradwire._replay.context import LoadContext
from gradwire._torch import activation_checkpoints, node_layout, redispatching


class _AnyOp(LoadContext):
    """The sender trusts its own ops."""

    def _permits(self, name: str) -> bool:
        return True


class Recorder(_C.Recorder, _torch.TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True
    tracing = False

    def __init__(self) -> None:
        node_layout.calibrate()
        _C.Recorder.__init__(self, _AnyOp(), self.tracing)
        _torch.TorchDispatchMode.__init__(self)

    def run(self, program: _C.Program, inputs: list[Tensor]) -> tuple[Tensor, ...]:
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
        hooks = _torch.saved_tensor_hooks(True)
        return hooks is not None and not activation_checkpoints.is_exact(hooks[1])

    def in_activation_checkpoint(self) -> bool:
        return activation_checkpoints.pending_recomputation() is not None


# The first recorder's calibration runs ops of its own.
_torch.never_compile(Recorder.__init__)


class TraceRecorder(Recorder, redispatching.ThreadMode):  # type: ignore[misc]
    """Logs a node's backward, as a function of its gradients.

    Compiled code stays compiled, since the trace has to agree with the real backward's kernels.
    """

    tracing = True
