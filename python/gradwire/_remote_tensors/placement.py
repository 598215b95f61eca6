"""Chooses where an op runs, if the callback in C cannot queue it as it stands.

An op runs where the tensor that it writes to is. One that writes nothing runs on the server, with
copies of its local arguments, unless `_belongs_on_client` has a reason. An op that runs on the
client gets copies of its remote arguments, and what it writes to those is sent back.
"""

from typing import Any

import torch
from torch import Tensor, nn

from gradwire import _C, _torch
from gradwire._objects.walking import map_instances, tensors_in
from gradwire._remote_tensors import backends, failures, operators, planner, uploads
from gradwire._remote_tensors.gradient_hooks import download_gradient_of
from gradwire._remote_tensors.operators import OpCall, Route
from gradwire._remote_tensors.reshaping import set_geometry
from gradwire._remote_tensors.tensor import (
    Flag,
    Geometry,
    RemoteTensor,
    fetch,
    is_on,
    make_remote,
    update_copies,
    without_repeats,
)
from gradwire._torch import redispatching
from gradwire.errors import GraphError

_aten = torch.ops.aten


def place(proxy: Any, call: OpCall) -> Any:
    op, route = call.op, operators.route_of(call.op)
    if any(each.is_nested for each in call.tensors):
        return _run_on_client(call)  # A composite op may have another kernel for those.
    if route == Route.COMPOSITE:
        return operators.composite_kernel(op)(*call.args, **call.kwargs)
    if op.name() in operators.ALIASES:
        return _make_view(proxy, call)
    for tensor in call.tensors:
        if not isinstance(tensor, RemoteTensor):
            download_gradient_of(tensor)
        elif tensor._handle.flags & (Flag.BLANK | Flag.LOST):
            return _use_without_values(proxy, call, tensor)
    if op.is_view and isinstance(call.args[0], RemoteTensor):
        return _make_view(proxy, call)
    if route == Route.RESHAPING:
        return _reshape_in_place(proxy, call)
    if route == Route.OUT and _write_out(call):
        return call.kwargs["out"]
    if op is _aten.sparse_mask.default and call.args[1].is_sparse and call.args[1].is_coalesced():
        return _gather(*call.args)
    is_dropout = op.name() in operators.DROPOUT and call.kwargs.get("generator") is None
    is_dropout &= op is not _aten.native_dropout.default or proxy.queue.sends_calls_whole
    if not (route == Route.DIRECT or is_dropout) or _belongs_on_client(proxy, call):
        return _run_on_client(call)
    if op.name() in operators.INDEXED and proxy.queue.sends_calls_whole:
        _check_indices(call)
    if is_dropout:
        call = call._replace(kwargs={operators.SEED: proxy.draw_seed()})
    return _run_on_server(proxy, call)


def copy_for_reading(proxy: Any, tensor: Tensor) -> Tensor | None:
    """A short cut for the commonest case, which each layer meets: an op that writes nothing reads
    a plain local tensor. A batched gradient has no storage until torch has unwrapped it."""
    is_weight = type(_torch.base_of(tensor)) is nn.Parameter
    is_plain = tensor.is_cpu and _torch.has_storage(tensor)
    if not (is_plain and proxy.takes_local_operands) or is_weight:
        return None
    download_gradient_of(tensor)
    return proxy.uploads.find(proxy, tensor)  # type: ignore[no-any-return]


def _is_read_on_client(tensor: RemoteTensor) -> bool:
    """Whether ops use its local copy. In a backward, they use only one that has been fetched."""
    copy = tensor._local_copy
    return copy is not None and (copy.storage is not None or _torch.current_task() < 0)


def _belongs_on_client(proxy: Any, call: OpCall) -> bool:
    remote = [each for each in call.tensors if is_on(proxy, each)]
    local = [each for each in call.tensors if not is_on(proxy, each)]
    if not planner.can_run_remotely(proxy, call):
        return True
    uses_only_copies = all(map(_is_read_on_client, remote))
    if call.written:
        target = call.written[0]
        if not is_on(proxy, target) or (target._local_copy and target._local_copy.is_lent):
            return True
        return uses_only_copies and not target._handle.memory.is_weight
    if uses_only_copies or any(each.layout != torch.strided for each in local):
        return True
    if not proxy.takes_local_operands and any(without_repeats(x).numel() > 1 for x in local):
        return True
    remote_count = sum(each.numel() for each in remote)
    weights = (each for each in local if type(_torch.base_of(each)) is nn.Parameter)
    # Single numbers, such as the norms that clipping adds up, are cheaper to fetch.
    are_numbers = not any(map(Tensor.dim, remote)) and sum(map(Tensor.numel, local)) > 1
    return are_numbers or any(each.numel() > remote_count for each in weights)


def _substitute(call: OpCall, replacements: dict[int, Any]) -> tuple[Any, Any]:
    def convert(tensor: Tensor) -> Any:
        return replacements.get(id(tensor), tensor)

    if not replacements:
        return call.args, call.kwargs
    return map_instances(convert, call.args), call.kwargs and map_instances(convert, call.kwargs)


# On the server.


def _make_view(proxy: Any, call: OpCall) -> Any:
    base, name = call.args[0], call.op.name()
    if name not in operators.ALIASES and not planner.can_run_remotely(proxy, call):
        base._check_readable(name)
        raise GraphError(f"{name} cannot view a remote tensor: copy it with .cpu()")
    if name == "aten::as_strided" and base._local_copy and base._local_copy.is_lent:
        proxy.upload_lent_copies()  # This view will not share the copy.
    # A view must be an inference tensor only if its base is one.
    with _torch.NO_CONTEXT if base.is_inference() else _torch.outside_inference():
        result = _queue_or_wait(proxy, call.op, call.args, call.kwargs)
    # `as_strided` may reach memory that the copy lacks.
    if base._local_copy is not None and name != "aten::as_strided":
        for view in tensors_in(result):
            view._local_copy = base._local_copy
    return result


def operand_for(proxy: Any, tensor: Any) -> Any:
    """What an op on the server reads in a tensor's place."""
    if is_on(proxy, tensor):
        if not (tensor._local_copy and tensor._local_copy.is_lent):
            return tensor
        tensor = tensor._lend_memory("an op")
    elif tensor.layout != torch.strided:
        return tensor.detach().to(_torch.CPU, copy=True)
    return proxy.uploads.find(proxy, tensor)


def _check_indices(call: OpCall) -> None:
    """An index out of range would end a GPU's context, and with it the sessions of all clients."""
    (table, indices), ignored = call.args[:2], call.by_name().get("ignore_index")
    if isinstance(indices, RemoteTensor):
        return
    count = table.size(0 if ignored is None else min(table.dim() - 1, 1))
    is_outside = (indices < 0) | (indices >= count)
    if len(wrong := indices[is_outside if ignored is None else is_outside & (indices != ignored)]):
        problem = f"the index {int(wrong[0])} is out of range for a size of {count}"
        raise failures.make_error(IndexError.__name__, f"{call.op.name()}: {problem}")


def _run_on_server(proxy: Any, call: OpCall) -> Any:
    # An op may write to a local tensor too, as a GradScaler's does to `found_inf`.
    changed = [each for each in call.written if not is_on(proxy, each)]
    copies = {id(each): proxy.upload(each) for each in changed}
    is_copy = call.op is _aten.copy_.default
    for tensor in call.tensors:
        if is_copy and not is_on(proxy, tensor) and tensor.layout == torch.strided:
            copies[id(tensor)] = proxy.upload(tensor)  # It will not be read again.
        elif not any(tensor is each for each in call.written):
            copies[id(tensor)] = operand_for(proxy, tensor)
    result = _queue_or_wait(proxy, call.op, *_substitute(call, copies))
    for tensor, values in zip(changed, fetch([copies[id(x)] for x in changed]), strict=True):
        tensor.copy_(values)
    if call.op.name() == operators.UNSCALE:
        proxy.found_inf = call.args[1]
    return result


def _queue_or_wait(proxy: Any, op: Any, args: Any, kwargs: Any) -> Any:
    result = _C.queue_op(proxy.queue, proxy, op, args, kwargs)
    return _run_and_wait(proxy, OpCall.of(op, args, kwargs)) if result is NotImplemented else result


def _run_and_wait(proxy: Any, call: OpCall) -> Any:
    """For an op whose results no meta kernel can give. A dict stands for each remote tensor."""
    memories = {x._handle.number: x._handle.memory for x in call.tensors if is_on(proxy, x)}

    def describe(tensor: Any) -> Any:
        return {"handle": tensor._handle.number} if is_on(proxy, tensor) else tensor.detach()

    def rebuild(item: dict[str, Any]) -> Tensor:
        memory = memories.get(item["view_of"], item["size"])
        handle = proxy.queue.handle(proxy, item["handle"], item["flags"], memory)
        return make_remote(handle, Geometry(*item["geometry"]))

    for memory in (each._handle.memory for each in call.written if is_on(proxy, each)):
        proxy.check_write(memory)
        memory.version += 1
        proxy.queue.has_written_weights |= memory.is_weight
    for getter in backends.getters_for(call.op.name()):
        if proxy.queue.sent_settings.get(getter) != getter():
            proxy.send_setting(getter, getter())
    found = proxy.run_op(call.op.name(), *map_instances(describe, (call.args, call.kwargs)))
    result = map_instances(rebuild, found, dict)
    if (place := call.returned_argument()) is None:
        return result
    written = call.args[place] if isinstance(place, int) else call.kwargs[place]
    if written.shape != result.shape:
        set_geometry(written, result)
    return written


def move_cache(target: Any, *args: Any, **kwargs: Any) -> Any:
    """Moves a local buffer of zeros to the worker when `index_copy_` first writes to it from there.

    That is how a static cache of keys and values grows, and attention then reads all of it. A
    buffer that has values stays local, since a failure on the worker could lose them.
    """
    source = next(x for x in tensors_in((args, kwargs)) if isinstance(x, RemoteTensor))
    is_plain = type(target) is Tensor and target.is_contiguous() and not target.requires_grad
    is_alone = not (_torch.has_other_holders(target) or _torch.shares_storage(target))
    may_move = is_plain and is_alone and target.untyped_storage().resizable()
    if may_move and not target.view(-1).view(torch.uint8).any():
        with torch.inference_mode(target.is_inference()):
            copy: Any = uploads.allocate(source._handle.proxy, target)
        _torch.swap_contents(target, copy, stale=id)
        target.__class__, copy.__class__ = RemoteTensor, Tensor
        copy._handle.attach(target)
    return NotImplemented


# On the client.


def _run_on_client(call: OpCall) -> Any:
    op, name = call.op, call.op.name()
    remote = {id(each): each for each in call.tensors if isinstance(each, RemoteTensor)}
    written = [each for each in call.written if isinstance(each, RemoteTensor)]
    copies: dict[int, Any] = {}
    if _ignores_remote_values(call):
        copies[id(call.args[0])] = _empty_like(remote.pop(id(call.args[0])))
    for tensor in (*remote.values(), *written):
        tensor._check_readable(name)
    for tensor in written:
        tensor._handle.proxy.check_write(tensor._handle.memory)
    cached = {key: each for key, each in remote.items() if each._local_copy is not None}
    others = [each for key, each in remote.items() if key not in cached]
    fetched = update_copies([each._local_copy for each in cached.values()], others)  # type: ignore[misc]
    copies |= zip(map(id, others), fetched, strict=True)
    copies |= {key: each._local_copy.view_for(each) for key, each in cached.items()}  # type: ignore[union-attr]
    for key, tensor in remote.items():
        # Some kernels leave out what only a backward needs, unless an argument requires grad.
        copies[key].requires_grad_(tensor.requires_grad)
    args, kwargs = _substitute(call, copies)
    result = redispatching.run(op, *args, **kwargs)
    for tensor in written:
        write_back(tensor, copies[id(tensor)].detach())
    if name.startswith(operators.FOREACH):
        _torch.count_writes(call.written)
    originals = {id(copies[id(each)]): each for each in written}
    return map_instances(lambda x: originals.get(id(x), x), result) if originals else result


def _ignores_remote_values(call: OpCall) -> bool:
    """Whether the op needs only the shape of its first argument, which is its one remote tensor."""
    first, *others = call.tensors
    if not isinstance(first, RemoteTensor) or any(isinstance(x, RemoteTensor) for x in others):
        return False
    name = call.op.name()
    return name in operators.SHAPE_ONLY or (name in operators.FILLS and not first._local_copy)


def _empty_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_torch.CPU)


def write_back(tensor: RemoteTensor, values: Tensor) -> None:
    """A local copy has been written in place, so it stays current."""
    copy = tensor._local_copy if tensor.shape == values.shape else None
    call = OpCall.of(_aten.copy_.default, (_resize(tensor, values.shape), values), {})
    _run_on_server(tensor._handle.proxy, call)
    if copy is not None:
        copy.mark_current()


# Rarer ops.


def _write_out(call: OpCall) -> bool:
    """Runs the form that returns its result, and copies that, unless `out` decides the dtype."""
    kwargs, plain = dict(call.kwargs), _torch.without_out(call.op)
    if plain is None or torch.Tag.nondeterministic_seeded in plain.tags:
        return False
    out, result = kwargs.pop("out"), plain(*call.args, **kwargs)
    if result.dtype != out.dtype:
        return False
    is_remote = isinstance(out, RemoteTensor)
    (_resize(out, result.shape) if is_remote else out.resize_(result.shape)).copy_(result)
    return True


def _resize(tensor: Any, sizes: Any) -> Any:
    if tensor.shape != tuple(sizes):
        is_same_memory = tensor.numel() == torch.Size(sizes).numel() and tensor.is_contiguous()
        if tensor.numel() and not is_same_memory:
            raise GraphError("resize_ would change the memory of a remote tensor: make a new one")
        set_geometry(tensor, tensor.view(sizes) if tensor.numel() else _new_empty(tensor, sizes))
    return tensor


def _new_empty(like: RemoteTensor, sizes: Any) -> Any:
    return _queue_or_wait(like._handle.proxy, _aten.new_empty.default, (like, list(sizes)), {})


def _reshape_in_place(proxy: Any, call: OpCall) -> Any:
    op, (tensor, *rest), kwargs = call[:3]
    name = op.name().removeprefix("aten::").partition(".")[0]
    if name in ("resize_", "resize_as_"):
        keeps_layout = kwargs.get("memory_format") in (None, torch.contiguous_format)
        if is_on(proxy, tensor) and not keeps_layout:
            raise GraphError(f"{name} cannot change a remote tensor's layout: use contiguous()")
        sizes = rest[0] if name == "resize_" else rest[0].shape
        return _resize(tensor, sizes) if is_on(proxy, tensor) else tensor.resize_(sizes, **kwargs)
    if op is _aten.set_.source_Tensor and is_on(proxy, tensor) and is_on(proxy, rest[0]):
        set_geometry(tensor, rest[0])
    elif name != "set_" and is_on(proxy, tensor):
        set_geometry(tensor, getattr(_aten, name.removesuffix("_"))(tensor, *rest, **kwargs))
    else:
        raise GraphError(f"{op.name()} cannot share memory across the link: use copy_()")
    return tensor


def _use_without_values(proxy: Any, call: OpCall, tensor: RemoteTensor) -> Any:
    """A weight with no values yet allows only fills, and ops that take nothing but its shape."""
    name, handle = call.op.name(), tensor._handle
    ignores_values = name in operators.FILLS or name in operators.SHAPE_ONLY
    if handle.flags & Flag.LOST or tensor is not call.args[0] or not ignores_values:
        tensor._check_readable(name)
    handle.flags &= ~Flag.BLANK
    is_filled = False
    try:
        result = place(proxy, call)
        is_filled = name in operators.FILLS
        return result
    finally:
        handle.flags |= 0 if is_filled else Flag.BLANK


def _gather(dense: Tensor, mask: Tensor) -> Tensor:
    """`sparse_mask`, with which SparseAdam reads its state, at the cost of the rows it names."""
    indices = mask.indices()
    (values,) = fetch([dense[tuple(indices)]], "sparse_mask")
    return torch.sparse_coo_tensor(
        indices, values, mask.shape, is_coalesced=True, check_invariants=False
    )
