"""Brings home every tensor that a client has on a worker."""

import gc
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from gradwire import _torch
from gradwire._link.offload import uploads, weights
from gradwire._link.offload.proxy import WorkerProxy
from gradwire._link.offload.tensor import Flag, WorkerTensor, is_on
from gradwire.errors import GraphError


def recall_all(worker: WorkerProxy, known: list[Tensor]) -> list[Tensor]:
    """Returns those of the `known` tensors that the worker had lost. They stay as they are.

    Optimizers, caches and state dicts hold tensors too, which only the collector can find. Nothing
    here changes until all have arrived.
    """
    worker.uploads.close()
    gc.collect()
    found = (each for each in gc.get_objects() if issubclass(type(each), Tensor))
    every = {id(each): each for each in [*known, *found]}.values()
    far: list[Any] = [each for each in every if is_on(worker, each)]
    leaves = [each for each in every if is_on(worker, each) or type(each) is nn.Parameter]
    gradients = [(each, each.grad) for each in leaves if each.is_leaf and each.grad is not None]
    with torch.no_grad(), _torch.outside_inference(), _torch.unobserved():
        copies = _fetch_all(worker, list({_name_of(each): each for each in far}.values()))
        gradients = [pair for pair in gradients if is_on(worker, pair[0]) or is_on(worker, pair[1])]
        for tensor in far:
            if (values := copies[_name_of(tensor)]) is not None:
                home = values.detach() if tensor.is_leaf else _with_dead_history(values)
                weights.exchange(tensor, home)
        for tensor, gradient in gradients:
            tensor.grad = None if is_on(worker, gradient) else gradient
    return [each for each in known if is_on(worker, each)]


def _name_of(tensor: WorkerTensor) -> int:
    """The same for a weight and its entry in a state dict, which share memory at home."""
    return (tensor._original or tensor._handle).number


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
