"""Where an op on a served module's tensors runs, if the callback cannot queue it as it stands.

An op runs where the tensor that it writes lives. One that writes nothing runs on the server if all
that it needs from home is single numbers, or if an optimizer issues it, and otherwise at home.
What a server may not run is run at home, on copies of its
arguments, and its writes are sent back.
"""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._objects.walking import map_instances
from gradwire._remote_tensors import operators
from gradwire._remote_tensors.dispatch import Arguments, Keywords, OpCall
from gradwire._remote_tensors.operators import Access
from gradwire._remote_tensors.tensor import (
    RemoteTensor,
    TensorServer,
    can_travel,
    fetch,
    is_sealed,
)
from gradwire.errors import GraphError

_aten = torch.ops.aten
_SHAPE_ONLY = (operators.COPIES | operators.FACTORIES) - {"aten::clone", "aten::_to_copy"}


class ModuleServer(TensorServer, Protocol):
    @property
    def in_step(self) -> bool:
        """Whether an optimizer that holds its parameters is stepping."""

    def note_upload(self, size: int, /) -> None:
        """The queue has taken so many bytes of tensors from home."""


def upload(server: ModuleServer, tensor: Tensor) -> RemoteTensor:
    """A copy on the server."""
    with torch.no_grad():
        copied: RemoteTensor = _queue(server, _aten.clone.default, (tensor,), {})
    return copied


def _servers(tensors: Iterable[Tensor]) -> list[ModuleServer]:
    return [each._handle.server for each in tensors if isinstance(each, RemoteTensor)]


def _is_single(tensor: Tensor) -> bool:
    """Whether it is one number, perhaps expanded."""
    return tensor.layout == torch.strided and (tensor.numel() == 1 or not any(tensor.stride()))


def _choose_server(tensors: list[Tensor], written: list[Tensor]) -> ModuleServer | None:
    if written:
        return next(iter(_servers(written)), None)
    remote = [each for each in tensors if isinstance(each, RemoteTensor)]
    if not remote:
        return None
    server: ModuleServer = max(remote, key=Tensor.numel)._handle.server
    elsewhere = [each for each in tensors if _servers([each]) != [server]]
    if elsewhere and all(each.dim() == 0 for each in remote):
        return None if all(each._handle.access != Access.GRADIENT for each in remote) else server
    return server if server.in_step or all(map(_is_single, elsewhere)) else None


def place(call: OpCall) -> Any:
    op, args, kwargs, tensors, written = call
    if op is _aten.sparse_mask.default and _is_plain_sparse(args[1]):
        return _gather(*args)
    is_view = any(each.alias_info for each in _torch.schema_of(op).returns) and not written
    server = _choose_server(tensors, written)
    if server is not None and all(map(can_travel, tensors)):
        if is_view and args[0].is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(args[0].is_inference()):
                result = _queue(server, op, args, kwargs)
        else:
            result = _queue_with_writes(server, op, args, kwargs, written)
        if result is not NotImplemented:
            return result
    # Without autograd above it, a composite op arrives whole.
    is_whole = torch.is_inference_mode_enabled() or all(map(Tensor.is_inference, tensors))
    if is_whole and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if is_view or (torch.Tag.inplace_view in op.tags and _servers(written)):
        if isinstance(args[0], RemoteTensor):
            args[0]._check_readable(op.name())
        raise GraphError(f"{op.name()} cannot be applied to a remote tensor: copy it with .cpu()")
    return _run_at_home(op, args, kwargs, tensors, written)


def _queue(server: ModuleServer, op: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Copies what is not on the server, since it may change before the queue is sent."""
    size = 0

    def bring(tensor: Tensor) -> Tensor:
        nonlocal size
        if isinstance(tensor, RemoteTensor):
            if tensor._handle.server is server:
                return tensor
            (tensor,) = fetch([tensor], op.name())
        if tensor.dim() and tensor.numel() and _is_single(tensor):
            return tensor.detach()[(0,) * tensor.dim()].to("cpu", copy=True).expand(tensor.shape)
        size += tensor.nbytes if tensor.layout == torch.strided else 0
        return tensor.detach().to("cpu", copy=True)

    result = _C.queue_op(server.queue, server, op, *map_instances(bring, (args, kwargs)))
    if size and result is not NotImplemented:
        server.note_upload(size)
    return result


def _queue_with_writes(
    server: ModuleServer, op: Any, args: Arguments, kwargs: Keywords, written: list[Tensor]
) -> Any:
    """An op may write to a tensor elsewhere too, as a GradScaler's does to `found_inf`."""
    elsewhere = [each for each in written if _servers([each]) != [server]]
    if not elsewhere:
        return _queue(server, op, args, kwargs)
    if op.name() not in operators.OPEN_OPS:
        return NotImplemented
    copies = {id(each): upload(server, each) for each in elsewhere}
    result = _queue(server, op, *map_instances(lambda x: copies.get(id(x), x), (args, kwargs)))
    if result is not NotImplemented:
        changed = fetch([copies[id(each)] for each in elsewhere])
        for tensor, values in zip(elsewhere, changed, strict=True):
            tensor.copy_(values)
    return result


def _run_at_home(
    op: Any, args: Arguments, kwargs: Keywords, tensors: list[Tensor], written: list[Tensor]
) -> Any:
    if op.name() in _SHAPE_ONLY and is_sealed(args[0]):
        # Adagrad makes its state when it is constructed.
        blank = torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype)
        return op(blank, *args[1:], **kwargs)
    copies = dict(zip(map(id, tensors), fetch(tensors, op.name()), strict=True))
    local_args, local_kwargs = map_instances(lambda each: copies[id(each)], (args, kwargs))
    result = op(*local_args, **local_kwargs)
    originals = {}
    for tensor in written:
        if isinstance(tensor, RemoteTensor):
            values, server = copies[id(tensor)], tensor._handle.server
            originals[id(values)] = tensor
            if tensor._handle.access == Access.SUMMARY:
                tensor._handle = _queue(server, _aten._to_copy.default, (values,), {})._handle
            elif values.shape != tensor.shape:
                raise GraphError(f"{op.name()} would change the shape of a remote tensor")
            elif _queue(server, _aten.copy_.default, (tensor, values), {}) is NotImplemented:
                raise GraphError(f"{op.name()} cannot write to this remote tensor")
    return (
        map_instances(lambda each: originals.get(id(each), each), result) if originals else result
    )


def _is_plain_sparse(mask: Tensor) -> bool:
    return not isinstance(mask, RemoteTensor) and mask.is_sparse and mask.is_coalesced()


def _gather(dense: Tensor, mask: Tensor) -> Tensor:
    """`sparse_mask`, with which SparseAdam reads its state, for the price of the rows it names."""
    indices = mask.indices()
    rows = _queue(dense._handle.server, _aten.index.Tensor, (dense, list(indices)), {})  # type: ignore[attr-defined]
    (values,) = fetch([dense[tuple(indices)] if rows is NotImplemented else rows], "sparse_mask")
    return torch.sparse_coo_tensor(
        indices, values, mask.shape, is_coalesced=True, check_invariants=False
    )
