"""Where an op on remote tensors runs, if the callback cannot queue it as it stands.

An op runs where the tensor that it writes lives. One that writes nothing runs on the server if all
that it needs from home is single numbers, or if an optimizer issues it, and otherwise at home. An
op over lists is split by place. What a server may not run is run at home, on copies of its
arguments, and its writes are sent back.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._link.tensors import operators
from gradwire._link.tensors.operators import Access
from gradwire._link.tensors.plans import make_plan
from gradwire._link.tensors.tensor import (
    WRAP_ONLY_THE_FRONT,
    RemoteTensor,
    TensorServer,
    check_readable,
    fetch,
    is_sealed,
)
from gradwire._objects.walking import map_instances, tensors_in
from gradwire.errors import GraphError

_aten = torch.ops.aten
_OVER_LISTS = ("aten::_foreach_", "aten::_fused_", "aten::_amp_foreach_")
_SHAPE_ONLY = (operators.COPIES | operators.FACTORIES) - {"aten::clone", "aten::_to_copy"}

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def place_and_run(op: Any, args: Arguments, kwargs: Keywords | None) -> Any:
    kwargs = kwargs or {}
    if "c10d" in op.namespace:
        raise GraphError(
            f"{op.name()} of a remote tensor: its memory is on the server, so {WRAP_ONLY_THE_FRONT}"
        )
    if op.name().startswith(_OVER_LISTS) and len(parts := _split_by_place(op, args)) > 1:
        return _run_in_parts(op, args, kwargs, parts)
    if op is _aten.sparse_mask.default and _is_plain_sparse(args[1]):
        return _gather(*args)
    return _run(op, args, kwargs)


def upload(server: TensorServer, tensor: Tensor) -> RemoteTensor:
    """A copy on the server."""
    with torch.no_grad():
        copied: RemoteTensor = _queue(server, _aten.clone.default, (tensor,), {})
    return copied


def _servers(tensors: Iterable[Tensor]) -> list[TensorServer]:
    return [each._handle.server for each in tensors if isinstance(each, RemoteTensor)]


def _is_single(tensor: Tensor) -> bool:
    """Whether it is one number, perhaps expanded."""
    return tensor.layout == torch.strided and (tensor.numel() == 1 or not any(tensor.stride()))


def _choose_server(tensors: list[Tensor], written: list[Tensor]) -> TensorServer | None:
    if written:
        return next(iter(_servers(written)), None)
    remote = [each for each in tensors if isinstance(each, RemoteTensor)]
    if not remote:
        return None
    server: TensorServer = max(remote, key=Tensor.numel)._handle.server
    elsewhere = [each for each in tensors if _servers([each]) != [server]]
    if elsewhere and all(each.dim() == 0 for each in remote):
        return None if all(each._handle.access != Access.GRADIENT for each in remote) else server
    return server if server.in_step or all(map(_is_single, elsewhere)) else None


def _run(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    tensors = list(tensors_in((args, kwargs)))
    written = list(tensors_in(operators.written_by(op, args, kwargs)))
    if not _servers(tensors):
        return op(*args, **kwargs)
    is_view = any(each.alias_info for each in _torch.schema_of(op).returns) and not written
    server = _choose_server(tensors, written)
    if server is not None and all(map(_can_travel, tensors)):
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
            check_readable(args[0], op.name())
        raise GraphError(f"{op.name()} cannot be applied to a remote tensor: copy it with .cpu()")
    return _run_at_home(op, args, kwargs, tensors, written)


def _can_travel(tensor: Tensor) -> bool:
    if isinstance(tensor, RemoteTensor):
        return True
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn
    return type(tensor) in (Tensor, torch.nn.Parameter) and not is_special


def _queue(server: TensorServer, op: Any, args: Arguments, kwargs: Keywords) -> Any:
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
    server: TensorServer, op: Any, args: Arguments, kwargs: Keywords, written: list[Tensor]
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


def _split_by_place(op: Any, args: Arguments) -> list[list[int]]:
    """The indices of an op's lists, grouped by where each list's tensor at that index is."""
    lists = [each for each in args if isinstance(each, list) and each and torch.is_tensor(each[0])]
    parts: dict[tuple[Any, ...], list[int]] = {}
    for index, row in enumerate(zip(*lists, strict=True)):
        place = tuple(
            (each._handle.server, each._handle.access) if isinstance(each, RemoteTensor) else None
            for each in row
        )
        parts.setdefault(place, []).append(index)
    return list(parts.values())


def _run_in_parts(op: Any, args: Arguments, kwargs: Keywords, parts: list[list[int]]) -> Any:
    names = [each.name for each in _torch.schema_of(op).arguments]

    def select(name: str, value: Any, indices: list[int]) -> Any:
        if isinstance(value, list) and value:
            return [value[index] for index in indices]
        return value[indices] if name == "scalars" and isinstance(value, Tensor) else value

    results: dict[int, Tensor] = {}
    for indices in parts:
        part = tuple(select(*pair, indices) for pair in zip(names, args, strict=False))
        if (made := _run(op, part, kwargs)) is not None:
            results.update(zip(indices, made, strict=True))
    return [results[index] for index in sorted(results)] if results else None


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


_torch.never_compile(make_plan)
_torch.never_compile(place_and_run)
_C.set_remote_callbacks(
    tensor_class=RemoteTensor,
    make_tensor=_torch.make_wrapper,
    make_plan=make_plan,
    place_and_run=place_and_run,
    in_inference_mode=torch.is_inference_mode_enabled,
)
_torch.allow_foreach(RemoteTensor)
