"""A tensor on a worker, where it differs from one of a served module."""

import copy
import enum
import weakref
from collections.abc import Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._offload.assignments import Assignments
from gradwire._remote_tensors.tensor import RemoteTensor, TensorServer, fetch, geometry_of
from gradwire.errors import GraphError

HOME_CLASS = "_home_class"
OWN_ATTRIBUTES = ("_handle", "_copy", "_entry", "_original", HOME_CLASS, _torch.IS_PARAMETER)
"""What a tensor has only while it is on a worker."""


class Flag(enum.IntEnum):
    """The bits of a handle's `access`, above those of `Access`. Plans depend on them."""

    CONJUGATE = 8
    NEGATIVE = 16
    IN_STATE_DICT = 32
    """It is an entry of a state dict, or is made of nothing else. It lends a copy's memory."""
    BLANK = 64
    """It has had no values to move, and none have been loaded yet."""


class Worker(TensorServer, Protocol):
    has_written: bool
    assignments: Assignments
    weight_numbers: set[int]
    """Of the handles of the modules' own tensors."""

    def wait(self) -> None: ...

    def run_op(self, name: str, args: Any, kwargs: Any, /) -> Any:
        """Waits for the op. A dict stands for each tensor on the worker, both ways."""

    def upload_once(self, tensor: Tensor, /) -> Tensor:
        """What an op that only reads a tensor from home can take in its place."""


class WorkerTensor(RemoteTensor):
    # Of a weight, its entry in the state dicts that are alive. Of that entry, the weight's handle.
    _entry: "weakref.ref[WorkerTensor] | None" = None
    _original: _C.Handle | None = None

    contiguous = Tensor.contiguous

    def _local_value(self) -> Tensor:
        copied: Tensor = bring_home([self])[0]
        return copied

    def cpu(self, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
        """A module says that it is on the CPU, so its own `cpu()` has nothing to do."""
        return self if _torch.caller_is_module_cpu() else super().cpu(memory_format)

    def _as_plain(self) -> Tensor:
        plain = super()._as_plain()
        plain.__class__ = vars(self).get(HOME_CLASS, type(plain))
        vars(plain).update({key: x for key, x in vars(self).items() if key not in OWN_ATTRIBUTES})
        return plain

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """As at home, a parameter's copy has no attributes, and any other has copies of them."""
        plain = self._as_plain()
        is_parameter = isinstance(plain, torch.nn.Parameter)
        plain.__dict__ = {} if is_parameter else copy.deepcopy(vars(plain), memo)
        return plain

    def _prepare_to_be_data(self) -> None:
        """torch will hand over this wrapper's own memory, so that becomes a copy of the values.

        A weight is refused, since its copy would be meant as a tie, and would not follow it.
        """
        names: Any = self, _torch.base_of(self)
        numbers = {each._handle.number for each in names if isinstance(each, WorkerTensor)}
        is_odd = self.storage_offset() or 0 in self.stride() or self.is_conj() or self.is_neg()
        if is_odd or numbers & self._handle.server.weight_numbers:
            return super()._prepare_to_be_data()
        (values,) = fetch([self])
        with torch.inference_mode(self.is_inference()), _torch.unobserved():
            memory = values.new_empty_strided(self.shape, self.stride()).copy_(values)
        _torch.TensorBase.data.__set__(self, memory)

    def _check_readable(self, use: str) -> None:
        if self._handle.access & Flag.BLANK:
            raise GraphError(
                f"{use}: this weight had no values when it was offloaded, and has none yet. Call "
                "load_checkpoint or load_state_dict first"
            )

    @property
    def _lends_memory(self) -> bool:  # type: ignore[override]
        in_state_dict = self._handle.access & Flag.IN_STATE_DICT
        return bool(in_state_dict) and not isinstance(self, torch.nn.Parameter)

    def _memory(self, call: str) -> Tensor:
        """Savers tell ties by addresses, so a view's memory is within its base's."""
        base = _torch.base_of(self)
        if base is self or not (isinstance(base, WorkerTensor) and base._lends_memory):
            return super()._memory(call)
        memory = base._memory(call)
        if (memory.dtype, memory.stride()) != (self.dtype, base.stride()):
            return super()._memory(call)
        start = memory.storage_offset() + self.storage_offset() - base.storage_offset()
        return memory.as_strided(self.shape, self.stride(), start)

    def detach(self) -> Tensor:
        if not _torch.caller_makes_state_dict() or self._handle.access & Flag.BLANK:
            return super().detach()
        # A tied weight's entries are one object, so that they have one address.
        entry: Any = self._entry and self._entry()
        if entry is None or entry._original is not self._handle:
            with _torch.unobserved():
                entry = super().detach().as_strided(self.shape, self.stride()).detach()
            entry._handle.access |= Flag.IN_STATE_DICT
            entry._original, self._entry = self._handle, weakref.ref(entry)
        return cast(Tensor, entry)

    @property
    def data(self) -> Tensor:
        found: Tensor = _torch.TensorBase.data.__get__(self)
        return found

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
        if not value.is_cpu or value.layout != torch.strided:
            raise GraphError(
                f"a tensor on a worker cannot become a {value.layout} one on {value.device}, as "
                "with .to() or .data =. The worker has chosen its device: move only the layers "
                "that are at home, or call recall() first"
            )
        worker = self._handle.server
        far: Any = value if is_on(worker, value) else worker.upload(value)
        if far._handle is not self._handle:
            rebind(self, far)
            if HOME_CLASS in vars(self):
                worker.assignments.note(self, value)
            worker.has_written = True


_torch.allow_foreach(WorkerTensor)
_torch.break_graphs_at(WorkerTensor)


def is_on(worker: object, tensor: Tensor) -> bool:
    return isinstance(tensor, WorkerTensor) and tensor._handle.server is worker


def rebind(tensor: Any, value: Any) -> None:
    """Makes a tensor on a worker another name for `value`, as an assignment to `.data` does."""
    worker, old_number = tensor._handle.server, tensor._handle.number
    is_weight = HOME_CLASS in vars(tensor)
    if is_weight:
        worker.wait()  # If `value` could not be made, the old values must not be lost.
    _torch.TensorBase.data.__set__(tensor, value)
    tensor._handle, tensor._copy = value._handle, None
    if is_weight:
        worker.weight_numbers.discard(old_number)
        worker.weight_numbers.add(value._handle.number)
        worker.has_written = True


def lazy_flags(is_conjugate: bool, is_negative: bool) -> int:
    return Flag.CONJUGATE * is_conjugate | Flag.NEGATIVE * is_negative


def set_lazy_flags(tensor: Any) -> None:
    """Has a new tensor say what its handle does, so that torch resolves it where it must."""
    _torch.set_conjugate(tensor, bool(tensor._handle.access & Flag.CONJUGATE))
    _torch.set_negative(tensor, bool(tensor._handle.access & Flag.NEGATIVE))


def stored_on(worker: Worker, number: int, geometry: Sequence[Any], flags: int = 0) -> WorkerTensor:
    """For a tensor that the worker has. `geometry` is its sizes, strides, offset and dtype."""
    sizes, strides, offset, dtype = geometry
    tensor: WorkerTensor = _torch.make_wrapper(
        *geometry_of(sizes, strides, offset, dtype, WorkerTensor)
    )
    tensor._handle = worker.queue.handle(worker, number, flags)
    set_lazy_flags(tensor)
    return tensor


class _ComeHome(torch.autograd.Function):
    """Its gradient goes to the worker at once, or the sums along a residual path would be made
    at home, at a round trip each."""

    @staticmethod
    def forward(ctx: Any, tensor: WorkerTensor, values: list[Tensor]) -> Tensor:
        ctx.worker = tensor._handle.server
        ctx.set_materialize_grads(False)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        # A sparse or a batched gradient has no storage, and goes with the op that reads it.
        if gradient is None or not _torch.has_storage(gradient) or is_on(ctx.worker, gradient):
            return gradient, None
        return _Leave.apply(gradient, ctx.worker), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return fetch([tangent])[0]


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, worker: Worker) -> Tensor:
        return worker.upload(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return bring_home([gradient])[0], None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent


def bring_home(tensors: Sequence[Any]) -> list[Any]:
    """With a copy for each that is on a worker, in one round trip. Gradients find the way back."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(bring_home)(tensors)  # type: ignore[no-any-return]
    far = {id(each): each for each in tensors if isinstance(each, WorkerTensor)}
    copies = dict(zip(far, fetch(list(far.values())), strict=True))
    for key, tensor in far.items():
        if (tensor.requires_grad and torch.is_grad_enabled()) or _torch.in_forward_mode():
            copies[key] = _ComeHome.apply(tensor, [copies[key]])
    return [copies.get(id(each), each) for each in tensors]


_torch.never_compile(bring_home)
