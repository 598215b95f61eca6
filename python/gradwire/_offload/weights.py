"""Moves a module's tensors to a worker. Each stays the same object, so all who hold it follow."""

import functools
import gc
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from gradwire import _C, _torch
from gradwire._offload import uploads
from gradwire._offload.proxy import WorkerProxy
from gradwire._offload.tensor import HOME_CLASS, OWN_ATTRIBUTES, Flag, WorkerTensor, stored_on
from gradwire._remote_tensors.worker_ops import digest_of
from gradwire._sessions import requests
from gradwire.errors import GraphError

# So much is hashed, offered or fetched in one request.
GROUP_BYTES = 64 << 20
# A quicker move shows no progress bar.
PROGRESS_DELAY_SECONDS = 1.0


def is_lost(tensor: Tensor) -> bool:
    return isinstance(tensor, WorkerTensor) and tensor._handle.server.ending is not None


def can_move(tensor: Tensor) -> bool:
    """Whether it is a dense tensor at home, of a class that leaves its ops to torch."""
    cls = type(tensor)
    is_plain = cls.__torch_dispatch__ is Tensor.__torch_dispatch__ and (
        cls is Tensor or cls.__torch_function__ is nn.Parameter.__torch_function__
    )
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_plain and is_dense and tensor.is_leaf and (tensor.is_cpu or tensor.is_meta)


def check_unshared(tensors: Mapping[str, Tensor]) -> None:
    """Two objects over one memory would part ways at the first write."""
    names = {id(tensor): name for name, tensor in tensors.items()}
    for pair in overlapping_pairs(list(tensors.values())):
        first, second, *_ = [names[x] for x in pair if x in names] + [
            "a parameter that stays at home"
        ]
        raise GraphError(
            f"{first} shares memory with {second}, and would stop doing so on a worker. Tie "
            "them as one Parameter, or give each a clone"
        )


def overlapping_pairs(tensors: list[Tensor]) -> list[tuple[int, int]]:
    """The ids of one of these, and of another one or any parameter that has the same memory."""
    if not _find_overlaps(tensors):
        return []
    gc.collect()
    return _find_overlaps(tensors)


def _find_overlaps(tensors: list[Tensor]) -> list[tuple[int, int]]:
    wanted, pairs = set(map(id, tensors)), []
    others = (each for each in gc.get_objects() if type(each) is nn.Parameter)
    every = {id(each): each for each in itertools.chain(tensors, others)}
    spans = []
    for key, tensor in every.items():
        if can_move(tensor) and tensor.is_cpu and tensor.numel() and _torch.has_storage(tensor):
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            count = 1 + sum((size - 1) * step for size, step in steps)
            spans.append((tensor.data_ptr(), tensor.data_ptr() + count * tensor.itemsize, key))
    open_spans: list[tuple[int, int]] = []
    for start, end, key in sorted(spans):
        open_spans = [each for each in open_spans if each[0] > start]
        pairs += [(other, key) for _, other in open_spans if other in wanted or key in wanted]
        open_spans.append((end, key))
    return pairs


def in_groups(tensors: list[Any]) -> Iterator[list[Any]]:
    group, size = [], 0
    for tensor in tensors:
        group.append(tensor)
        if (size := size + tensor.nbytes) >= GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def progress_bar(title: str, tensors: list[Any]) -> Any:
    total = sum(each.nbytes for each in tensors)
    return tqdm(desc=title, total=total, unit="B", unit_scale=True, delay=PROGRESS_DELAY_SECONDS)


def move_to(worker: WorkerProxy, tensors: list[Tensor], shares: bool) -> None:
    """All or none: nothing here changes until the worker has every tensor.

    With `shares`, the parameters are offered by their digests first, and other clients may claim
    them.
    """
    gradients = [(each, each.grad) for each in tensors if each.grad is not None]
    gradients = [pair for pair in gradients if not any(map(is_lost, pair))]
    moving = {id(each): each for each in tensors}
    moving |= {id(each): each for _, each in gradients if can_move(each)}
    tensors, had_written = list(moving.values()), worker.has_written
    with torch.no_grad(), _torch.outside_inference(), _torch.unobserved():
        copies: list[WorkerTensor] = []
        with progress_bar("Offloading", tensors) as progress:
            for group in in_groups(tensors):
                copies += _copy_group(worker, group, shares, progress)
        worker.has_written = had_written
        worker.weight_numbers.update(each._handle.number for each in copies)
        try:
            for tensor, copy in zip(tensors, copies, strict=True):
                exchange(tensor, copy)
                _page_out_if_mapped(copy)  # It has the old contents now.
        finally:
            for tensor, gradient in gradients:
                tensor.grad = gradient


def _page_out_if_mapped(tensor: Tensor) -> None:
    """A mapped file's pages would outlast the tensor."""
    is_dense = type(tensor) is Tensor and tensor.is_cpu and uploads.is_dense(tensor)
    if is_dense and not tensor.untyped_storage().resizable():
        _C.page_out(tensor)


def _copy_group(
    worker: WorkerProxy, tensors: list[Tensor], shares: bool, progress: Any
) -> list[WorkerTensor]:
    def may_share(tensor: Tensor) -> bool:
        has_values = type(tensor) is not WorkerTensor and can_move(tensor) and tensor.is_cpu
        is_plain = has_values and not (tensor.is_conj() or tensor.is_neg())
        is_weight = isinstance(tensor, nn.Parameter) and tensor.numel() > 0
        return shares and is_plain and is_weight and uploads.is_dense(tensor)

    copies = _claim(worker, [each for each in tensors if may_share(each)])
    uploaded = []
    for tensor in tensors:
        if id(tensor) in copies:
            progress.update(tensor.nbytes)
            continue
        if tensor.is_meta or is_lost(tensor):
            copy = uploads.allocate(worker, tensor)
            copy._handle.access |= Flag.BLANK
        else:
            copy = uploads.upload(worker, tensor, progress)
        copies[id(tensor)] = copy = copy.detach()  # type: ignore[assignment]
        uploaded.append((copy._handle.number, may_share(tensor)))
    worker.ask(requests.KeepWeights(), uploaded)
    return [copies[id(each)] for each in tensors]


def _claim(worker: WorkerProxy, tensors: list[Tensor]) -> dict[int, WorkerTensor]:
    """Those that the worker has already, by their ids here."""
    if not tensors:
        return {}
    digests = list(map(digest_of, tensors))
    nonce, are_known = worker.ask(requests.OfferWeights(), digests)
    known = list(itertools.compress(zip(tensors, digests, strict=True), are_known))
    first = worker.queue.reserve(len(known))
    claims = [
        (
            first + index,
            digest,
            digest_of(each, nonce),
            tuple(each.shape),
            each.stride(),
            each.dtype,
        )
        for index, (each, digest) in enumerate(known)
    ]
    granted = worker.ask(requests.ClaimWeights(), claims) if claims else []
    return {
        id(each): stored_on(worker, first + index, (each.shape, each.stride(), 0, each.dtype))
        for index, (each, _) in itertools.compress(enumerate(known), granted)
    }


@functools.cache
def _far_class(home_class: type) -> type:
    if home_class in (Tensor, nn.Parameter):
        return WorkerTensor
    return type(home_class.__name__, (WorkerTensor, home_class), {})


def _refuse_stale_graph(gradient: object) -> None:
    raise GraphError(
        "this graph was made before offload() or recall() moved its weights, so their gradients "
        "would be lost: run the forward again"
    )


def exchange(tensor: Any, other: Any) -> None:
    """Makes `tensor` what `other` is, on a worker or at home. `other` gets what it was."""
    is_parameter = isinstance(tensor, nn.Parameter)
    home_class: Any = type(tensor)
    if isinstance(tensor, WorkerTensor):
        home_class = vars(tensor).get(HOME_CLASS, nn.Parameter if is_parameter else Tensor)
    old_handle, new_handle = vars(tensor).get("_handle"), vars(other).get("_handle")
    _torch.swap_contents(tensor, other, _refuse_stale_graph)
    for name in OWN_ATTRIBUTES:
        vars(tensor).pop(name, None)
    tensor.__class__ = home_class if new_handle is None else _far_class(home_class)
    other.__class__ = Tensor if old_handle is None else WorkerTensor
    other._handle = old_handle
    if new_handle is not None:
        vars(tensor).update({"_handle": new_handle, HOME_CLASS: home_class})
        if is_parameter:
            vars(tensor)[_torch.IS_PARAMETER] = True


_torch.never_compile(move_to)
