"""The C recorder as a dispatch mode."""

from typing import Any

from gradwire import _C, _torch
from gradwire._capture.recorder import op_traits
from gradwire._contract import OpTraits
from gradwire._torch import activation_checkpoints, node_layout


class _Callbacks:
    """The contract's RecorderCallbacks."""

    def __init__(self, tracing: bool) -> None:
        self._tracing = tracing

    def traits(self, overload: Any) -> OpTraits:
        return op_traits.traits(overload, self._tracing)

    def is_packing(self) -> bool:
        hooks = _torch.saved_tensor_hooks(True)
        return hooks is not None and not activation_checkpoints.is_exact(hooks[1])

    def in_activation_checkpoint(self) -> bool:
        return activation_checkpoints.pending_recomputation() is not None


class Recorder(_C.Recorder, _torch.TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True
    tracing = False

    def __init__(self) -> None:
        node_layout.calibrate()
        _C.Recorder.__init__(self, _Callbacks(self.tracing), self.tracing)
        _torch.TorchDispatchMode.__init__(self)


class TraceRecorder(Recorder):
    """Logs a node's backward, as a function of its gradients."""

    tracing = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """The trace has to agree with the kernels that the real backward would run."""
        return True
