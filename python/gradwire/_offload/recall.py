"""Brings home every tensor that a client has on a worker."""

import gc
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from gradwire import _torch
from gradwire._offload import uploads, weights
from gradwire._offload.proxy import WorkerProxy
from gradwire._offload.tensor import Flag, WorkerTensor, is_on
from gradwire._remote_tensors.served_planner import on_meta
from gradwire._sessions import requests
from gradwire.errors import GraphError

_ODD = Flag.BLANK | Flag.CONJUGATE | Flag.NEGATIVE


def recall_all(worker: WorkerProxy, known: list[Tensor]) -> list[Tensor]:
    """Returns those of the `known` tensors that the worker had lost. They stay as they are.

    Optimizers, caches and state dicts hold tensors too, which only the collector can find. Nothing
    here changes until all have arrived.
    """
    worker.uploads.close()
    every = {id(each): each for each in [*known, *_live_tensors()]}.values()
    far: list[Any] = [each for each in every if is_on(worker, each)]
    leaves = [each for each in every if is_on(worker, each) or type(each) is nn.Parameter]
    gradients = [(each, each.grad) for each in leaves if each.is_leaf and each.grad is not None]
    with torch.no_grad(), _torch.outside_inference(), _torch.unobserved():
        copies = _fetch_with_views(worker, {_name_of(each): each for each in far})
        gradients = [pair for pair in gradients if is_on(worker, pair[0]) or is_on(worker, pair[1])]
        for tensor in far:
            if (values := copies[_name_of(tensor)]) is not None:
                home = values.detach() if tensor.is_leaf else _with_dead_history(values)
                weights.exchange(tensor, home)
        for tensor, gradient in gradients:
            tensor.grad = None if is_on(worker, gradient) else gradient
    return [each for each in known if is_on(worker, each)]


def _live_tensors() -> list[Tensor]:
    """The collector lists no object that `gc.freeze` has set aside."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    gc.collect()
    found = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
    if was_frozen:
        gc.freeze()
    return found


def _name_of(tensor: WorkerTensor) -> int:
    """The same for a weight and its entry in a state dict, which share memory at home."""
    return (tensor._original or tensor._handle).number


def _fetch_with_views(
    worker: WorkerProxy, tensors: dict[int, WorkerTensor]
) -> dict[int, Tensor | None]:
    """Those that share memory on the worker come as one run of it, and so share it here too."""
    runs = []
    for names in worker.ask(requests.FindSharing(), list(tensors)):
        if len(plain := [name for name in names if not tensors[name]._handle.access & _ODD]) > 1:
            views = {name: tensors.pop(name) for name in plain}
            runs.append((_memory_under(list(views.values())), views))
    copies = _fetch_all(worker, [*tensors.values(), *(run for run, _ in runs)])
    for run, views in runs:
        if (memory := copies[_name_of(run)]) is not None and memory.storage_offset():
            memory = memory.clone()
        for name, view in views.items():
            copies[name] = None if memory is None else _laid_over(memory, view)
    return copies


def _memory_under(views: list[WorkerTensor]) -> Any:
    """Its elements are the narrowest of theirs, since a wider one might reach past the end."""
    narrowest = min(views, key=lambda each: each.itemsize)
    end = max(on_meta(each).untyped_storage().nbytes() for each in views)
    return narrowest.detach().as_strided((end // narrowest.itemsize,), (1,), 0)


def _laid_over(memory: Tensor, like: Tensor) -> Tensor:
    view = memory.new_empty(0, dtype=like.dtype)
    return view.set_(memory.untyped_storage(), like.storage_offset(), like.shape, like.stride())


def _fetch_all(worker: WorkerProxy, tensors: list[WorkerTensor]) -> dict[int, Tensor | None]:
    copies: dict[int, Tensor | None] = {}
    small = []
    with weights.progress_bar("Recalling", tensors) as progress:
        for tensor in tensors:
            if tensor._handle.access & Flag.BLANK:
                copies[_name_of(tensor)] = _empty_like(tensor, torch.device("meta"))
            elif tensor.nbytes > weights.GROUP_BYTES and uploads.is_dense(tensor):
                copies[_name_of(tensor)] = _fetch_in_pieces(worker, tensor, progress)
            else:
                small.append(tensor)
        for group in weights.in_groups(small):
            names = list(map(_name_of, group))
            copies.update(zip(names, worker.read(names), strict=True))
            progress.update(sum(each.nbytes for each in group))
    return copies


def _empty_like(tensor: Tensor, device: torch.device) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _fetch_in_pieces(worker: WorkerProxy, tensor: WorkerTensor, progress: Any) -> Tensor | None:
    copy, count = _empty_like(tensor, _torch.CPU), weights.GROUP_BYTES // tensor.itemsize
    pieces = uploads.as_run(copy).split(count), uploads.as_run(tensor).split(count)
    try:
        for place, piece in zip(*pieces, strict=True):
            place.copy_(piece)
            progress.update(place.nbytes)
    except GraphError:
        return None
    return copy


def _refuse_backward(gradients: object) -> NoReturn:
    raise GraphError("this tensor's history was on a worker, and ended at recall()")


def _with_dead_history(values: Tensor) -> Tensor:
    with torch.enable_grad():
        tensor = values.detach().requires_grad_().clone()
    assert tensor.grad_fn is not None
    tensor.grad_fn.register_prehook(_refuse_backward)
    return tensor
