"""The RemoteTensor class, and the parts of a tensor's interface that no op stands behind."""

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._contract import OpPlanner
from gradwire._remote_tensors.operators import GRADIENT_OPS_IN_WORDS, Access
from gradwire.errors import Error, GraphError

WRAP_ONLY_THE_FRONT = "wrap only the front in DistributedDataParallel or FSDP"


class _Unresolved:
    # A builtin, since Python code would let Ctrl-C in while the queue is half taken.
    resolve: Any = tuple


UNRESOLVED = _Unresolved()
"""The context of an op record that is only sent."""


class TensorServer(OpPlanner, Protocol):
    """What a handle's `server` is: the proxy of a served module, or of a worker."""

    @property
    def queue(self) -> _C.OpQueue: ...

    @property
    def change_count(self) -> int:
        """It moves whenever this client may have changed a tensor there."""

    def place(self, call: Any, /) -> Any:
        """Runs a `dispatch.OpCall`, there or at home."""

    def upload(self, tensor: Tensor, /) -> "RemoteTensor":
        """A copy there."""

    def fetch(self, numbers: Sequence[int], /) -> list[Tensor]:
        """Runs the queue, and returns copies of the tensors with these handles."""


class RemoteTensor(Tensor):
    """A tensor whose values are on a server."""

    _handle: _C.Handle
    # An entry of a state dict has memory, for libraries that save through a pointer. It is a copy,
    # made when it is first asked for.
    _lends_memory = False
    _copy: tuple[int, Tensor] | None = None

    __torch_function__ = _torch.NO_TORCH_FUNCTION
    __torch_dispatch__ = _C.dispatch_remote  # type: ignore[assignment]

    def _local_value(self) -> Tensor:
        """A copy at home, through which gradients come back. The encoder sends this."""
        copied: Tensor = _Fetch.apply(self)
        return copied

    def _check_readable(self, use: str) -> None:
        if self._handle.access == Access.SEALED:
            raise GraphError(
                f"{use}: the server's own optimizer trains this weight, so it can be neither read "
                "nor written here. For that, serve the module with trainable=True"
            )
        if self._handle.access == Access.GRADIENT:
            raise GraphError(
                f"{use}: this gradient is for the server's own optimizer, and "
                f"{GRADIENT_OPS_IN_WORDS}. For more, serve the module with trainable=True"
            )

    def _memory(self, call: str) -> Tensor:
        if not self._lends_memory:
            raise GraphError(
                f"{call} of a remote tensor: its memory is on the server. Read a copy with .cpu(), "
                "and write with .copy_()"
            )
        server = self._handle.server
        if self._copy is None or self._copy[0] != server.change_count:
            (values,) = fetch([self])
            with _torch.outside_inference():
                memory = values if self._copy is None else self._copy[1].copy_(values)
            self._copy = server.change_count, memory
        return self._copy[1]

    def data_ptr(self) -> int:
        return self._memory("data_ptr()").data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._memory("untyped_storage()").untyped_storage()

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        result: Any = super().contiguous(memory_format=memory_format)
        result._lends_memory = self._lends_memory
        return result  # type: ignore[no-any-return]

    def cpu(self, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
        return self._local_value().to(memory_format=memory_format)

    def numpy(self, *, force: bool = False) -> Any:
        """It is read-only, since a write would not reach the server."""
        array = self._local_value().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return fetch([self])[0].tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GraphError("a remote tensor has no memory here to share: read a copy with .cpu()")

    @property
    def data(self) -> Tensor:
        found: Tensor = _torch.TensorBase.data.__get__(self)
        return found

    @data.setter
    def data(self, value: Tensor) -> None:
        # `p.data -= x` assigns what it has read.
        if isinstance(value, RemoteTensor) and value._handle is self._handle:
            return
        if self._handle.is_weight or not isinstance(value, RemoteTensor):
            raise GraphError(
                "assigning to .data would not reach the server: write with .data.copy_(value)"
            )
        _torch.TensorBase.data.__set__(self, value)
        self._handle, self._copy = value._handle, None

    def _prepare_to_be_data(self) -> None:
        """It is about to be assigned to the `.data` of a tensor at home."""
        raise GraphError(
            "a remote tensor has no memory here to become another's .data: assign its .cpu()"
        )

    def _as_plain(self) -> Tensor:
        (values,) = fetch([self])
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(values, self.requires_grad)
        return values.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._as_plain()

    def __format__(self, specification: str) -> str:
        return format(fetch([self])[0], specification) if self.dim() == 0 else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        try:
            return f"RemoteTensor({self._as_plain().data!r})"
        except Error:
            return f"RemoteTensor(size={tuple(self.shape)}, dtype={self.dtype})"


def _check_data_assignment(target: Tensor, value: Tensor) -> None:
    if isinstance(value, RemoteTensor) and not isinstance(target, RemoteTensor):
        value._prepare_to_be_data()


_torch.check_data_assignments(_check_data_assignment)


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: RemoteTensor) -> Tensor:
        return fetch([tensor])[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def geometry_of(
    sizes: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    cls: type = RemoteTensor,
) -> tuple[Any, ...]:
    """The arguments of `_torch.make_wrapper`."""
    return cls, tuple(sizes), tuple(strides), offset, None, dtype, torch.strided, _torch.CPU


def make_remote(handle: _C.Handle, geometry: tuple[Any, ...]) -> RemoteTensor:
    tensor: Any = _torch.make_wrapper(*geometry)
    tensor._handle = handle
    return tensor  # type: ignore[no-any-return]


def is_sealed(tensor: object) -> bool:
    return isinstance(tensor, RemoteTensor) and tensor._handle.access == Access.SEALED


def can_travel(tensor: Tensor) -> bool:
    """Whether it can be an argument of an op on a server."""
    if isinstance(tensor, RemoteTensor):
        return True
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn
    return type(tensor) in (Tensor, torch.nn.Parameter) and not is_special


def fetch(tensors: Sequence[Tensor], use: str = "reading a remote tensor") -> list[Tensor]:
    """The tensors with copies in place of the remote ones, in one round trip to each server."""
    places: dict[TensorServer, list[tuple[int, int]]] = {}
    for place, tensor in enumerate(tensors):
        if isinstance(tensor, RemoteTensor):
            tensor._check_readable(use)
            places.setdefault(tensor._handle.server, []).append((place, tensor._handle.number))
    found = list(tensors)
    for server, wanted in places.items():
        copies = server.fetch([number for _, number in wanted])
        for (place, _), values in zip(wanted, copies, strict=True):
            if (values.shape, values.dtype) != (found[place].shape, found[place].dtype):
                raise GraphError(
                    f"{use}: torch foresaw {found[place].dtype} of size {list(found[place].shape)} "
                    f"here, and the far side has made {values.dtype} of size {list(values.shape)}"
                )
            found[place] = values
    return found
