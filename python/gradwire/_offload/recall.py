"""Brings back every tensor that a client has on a worker."""

import functools
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradwire import _C, _torch
from gradwire._objects.walking import tensors_in
from gradwire._offload import shared_memory, weights
from gradwire._offload.proxy import WorkerProxy
from gradwire._remote_tensors import uploads
from gradwire._remote_tensors.tensor import (
    Flag,
    Geometry,
    LocalCopy,
    RemoteTensor,
    in_parts,
    is_on,
    lazy_flags,
    with_lazy_flags,
)
from gradwire.errors import GraphError

_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


@functools.cache
def watch_optimizers() -> None:
    """For `belonging_to`, which must find their state."""
    register_optimizer_step_pre_hook(lambda optimizer, *_: _optimizers.add(optimizer))


def belonging_to(
    worker: WorkerProxy, own: nn.Module, others: list[nn.Module]
) -> list[RemoteTensor]:
    """A module's weights, their gradients, their optimizer state and every view of these, except
    those that `others` have too."""

    def memories(module: nn.Module) -> set[_C.Memory]:
        tensors = weights.tensors_of(module).values()
        parts = [(x, x.grad, [each.state.get(x) for each in _optimizers]) for x in tensors]
        return {each._handle.memory for each in tensors_in(parts) if is_on(worker, each)}

    wanted = memories(own) - memories(nn.ModuleList(others))
    return [each for each in worker.live_tensors() if each._handle.memory in wanted]


def fetch_all(
    worker: WorkerProxy, tensors: list[RemoteTensor]
) -> list[tuple[RemoteTensor, Tensor]]:
    """Pairs each tensor that the worker still has with a local copy. Nothing here changes.

    Those that share memory on the worker come as one run of it, and so share it here as well.
    """
    worker.uploads.clear()
    groups: dict[_C.Memory, list[RemoteTensor]] = {}
    pairs = []
    with torch.no_grad(), _torch.outside_inference(), _torch.unobserved():
        for tensor in tensors:
            if (original := shared_memory.original_of(tensor._handle.memory)) is not None:
                # Its alias has kept ops from writing to it, so the worker has no newer values.
                pairs.append((tensor, _laid_over(original, tensor)))
            elif not tensor._handle.flags & Flag.LOST:
                groups.setdefault(tensor._handle.memory, []).append(tensor)
        sources = [_source_of(group) for group in groups.values()]
        copies = _fetch(worker, sources)
        for group, source in zip(groups.values(), sources, strict=True):
            if (copy := copies[id(source)]) is not None:
                is_run = source is not group[0]
                pairs += [(x, _laid_over(copy, x) if is_run else copy.detach()) for x in group]
    return pairs


def replace_contents(worker: WorkerProxy, pairs: list[tuple[RemoteTensor, Tensor]]) -> None:
    """Makes each remote tensor the local copy that it is paired with."""
    holders = [each for each, _ in pairs if weights.is_leaf(each) or each.retains_grad]
    gradients = [(each, each.grad) for each in holders if each.grad is not None]
    memories = {id(each): each._handle.memory for each, _ in pairs if not each.retains_grad}
    results, views = [], []
    for tensor, values, base in [(x, values, _torch.base_of(x)) for x, values in pairs]:
        is_view = base is not tensor and memories.get(id(base)) is tensor._handle.memory
        if tensor.retains_grad:
            # torch cannot swap the contents of such a tensor, so it is read from a copy.
            tensor._local_copy = LocalCopy(tensor)
            tensor._local_copy.store(values)
        elif is_view and (weights.is_leaf(tensor) or (base.requires_grad and _fits(base, values))):
            views.append((tensor, values, base))
        elif weights.is_leaf(tensor):
            weights.exchange(tensor, values)
        else:
            results.append((tensor, values))
    with torch.enable_grad():
        # Results get a history that leads to the weights, so `backward(inputs=)` raises too.
        leaves = [x for x in holders if x.is_leaf and x.requires_grad] if results else []
        anchor = _DeadHistory.apply([torch.empty(0)], torch.empty(0, requires_grad=True), *leaves)
        for tensor, values in results:
            weights.exchange(tensor, _DeadHistory.apply([values], anchor))
    for tensor, values, base in views:
        weights.exchange(tensor, _view_of(base, values, not weights.is_leaf(tensor)))
    for tensor, gradient in gradients:
        tensor.grad = None if is_on(worker, gradient) else gradient


def _fits(base: Tensor, values: Tensor) -> bool:
    """Whether `as_strided` can make such a view of this base."""
    return (base.dtype, lazy_flags(base)) == (values.dtype, lazy_flags(values))


def _view_of(base: Tensor, values: Tensor, had_history: bool) -> Tensor:
    """Makes `values` a view of `base` for autograd, so that a write to one reaches the history of
    the other. If it cannot be one, torch refuses a write to it that needs a history."""
    fits = _fits(base, values)
    with torch.set_grad_enabled(fits and (had_history or not base.requires_grad)):
        view = (base if fits else values).as_strided(*Geometry.of(values)[:3])
    if view.grad_fn is not None:
        view.grad_fn.register_prehook(_refuse_backward)
    return view


def discard(worker: WorkerProxy, tensors: list[RemoteTensor]) -> None:
    """Frees the memory of some tensors while the session goes on. They become lost ones."""
    for tensor in tensors:
        tensor._local_copy = None
        worker.queue.handle(worker, worker.queue.reserve(1), Flag.LOST, 0).attach(tensor)


def _source_of(group: list[RemoteTensor]) -> Any:
    """One tensor with the values of all in a group that shares memory."""
    if len({each._handle for each in group}) == 1:
        return group[0]
    # Its elements are the narrowest of theirs, since a wider one might reach past the end.
    plain = [each for each in group if not each._handle.flags] or group
    narrowest = min(plain, key=lambda each: each.itemsize)
    end = max(Geometry.of(each).end for each in group)
    return narrowest.detach().as_strided((-(-end // narrowest.itemsize),), (1,), 0)


def _laid_over(memory: Tensor, like: RemoteTensor) -> Any:
    """A local tensor with the layout of `like`, whose offset counts from where `memory` begins."""
    start = int(memory.storage_offset()) * memory.itemsize // like.itemsize
    geometry = Geometry.of(like)._replace(offset=start + int(like.storage_offset()))
    if _fits(memory, like) and not memory.is_inference():
        return memory.as_strided(*geometry[:3]).detach()  # It shares the version counter.
    return with_lazy_flags(geometry.over(memory.untyped_storage()), like._handle.flags)


def _fetch(worker: WorkerProxy, tensors: list[RemoteTensor]) -> dict[int, Tensor | None]:
    """By the tensors' ids, with None for each that the worker lacks."""
    copies: dict[int, Any] = {}
    small, most_bytes = [], min(weights.GROUP_BYTES, worker.settings.limits.message_bytes // 4)
    with weights.progress_bar("Recalling", tensors) as progress:
        for tensor in tensors:
            if tensor._handle.flags & Flag.BLANK:
                copies[id(tensor)] = _empty_like(tensor, torch.device("meta"))
            elif tensor.nbytes > most_bytes and uploads.is_dense(tensor):
                copies[id(tensor)] = _fetch_in_pieces(worker, tensor, most_bytes, progress)
            else:
                small.append(tensor)
        for group in in_parts(small, [each.nbytes for each in small], most_bytes):
            found = worker.read_tensors([each._handle.number for each in group])
            for tensor, x in zip(group, found, strict=True):
                copies[id(tensor)] = x.clone() if x is not None and x.storage_offset() else x
            progress.update(sum(each.nbytes for each in group))
    return copies


def _empty_like(tensor: Tensor, device: torch.device) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _fetch_in_pieces(worker: WorkerProxy, tensor: Tensor, most_bytes: int, progress: Any) -> Any:
    copy, count = _empty_like(tensor, _torch.CPU), most_bytes // tensor.itemsize
    pieces = uploads.as_run(copy).split(count), uploads.as_run(tensor).split(count)
    try:
        for place, piece in zip(*pieces, strict=True):
            place.copy_(*worker.read_tensors([piece._handle.number]))
            progress.update(place.nbytes)
    except GraphError:
        return None
    return copy


def _refuse_backward(*_: object) -> NoReturn:
    raise GraphError("this tensor's history was on a worker, and ended at recall()")


class _DeadHistory(torch.autograd.Function):
    """The values come in a list, so that they are no input and the result keeps their memory."""

    @staticmethod
    def forward(ctx: Any, values: list[Tensor], *inputs: Tensor) -> Tensor:
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:
        _refuse_backward()
