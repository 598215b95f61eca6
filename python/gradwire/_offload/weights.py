"""Moves a module's tensors to a worker. Each stays the same object, so all who hold it follow."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from gradwire import _C, _torch
from gradwire._objects.subclasses import follows_protocol, is_distributed_class
from gradwire._offload import stale_graphs
from gradwire._offload.proxy import WorkerProxy
from gradwire._offload.worker.store import digest_of
from gradwire._remote_tensors import uploads
from gradwire._remote_tensors.tensor import (
    OWN_ATTRIBUTES,
    Flag,
    Geometry,
    RemoteTensor,
    in_parts,
    is_on,
)
from gradwire._sessions import requests

# So much is hashed, offered or fetched in one request.
GROUP_BYTES = 64 << 20
# A quicker move shows no progress bar.
PROGRESS_DELAY_SECONDS = 1.0


def is_lost(tensor: Tensor) -> bool:
    """Whether it was on a worker, and has been discarded or its session has ended."""
    handle = tensor._handle if isinstance(tensor, RemoteTensor) else None
    return handle is not None and bool(handle.proxy.ending or handle.flags & Flag.LOST)


def is_leaf(tensor: Tensor) -> bool | None:
    """None for a view whose history torch refuses to give, since its base has been written to."""
    try:
        return tensor.is_leaf
    except RuntimeError:
        return None


def will_move(tensor: Tensor) -> bool:
    return can_move(tensor) or is_lost(tensor)


def plain_parts(name: str, tensor: Any) -> Iterator[tuple[str, Tensor]]:
    """The tensor itself, or its inner tensors if it follows torch's flatten protocol.

    Such a tensor, as a quantized weight is, stays local. Its ops reach the worker through those.
    """
    cls = type(tensor)
    if not follows_protocol(cls) or is_distributed_class(cls) or tensor.is_nested:
        yield name, tensor
        return
    for attribute in tensor.__tensor_flatten__()[0]:
        yield from plain_parts(f"{name}.{attribute}", getattr(tensor, attribute))


def tensors_of(whole: nn.Module, buffers: bool = True) -> dict[str, Tensor]:
    """The plain parts of its parameters and buffers, each under its first name."""
    named = (*whole.named_parameters(), *(whole.named_buffers() if buffers else ()))
    return dict(part for each in named for part in plain_parts(*each))


def can_move(tensor: Tensor) -> bool:
    """Whether it is a dense local tensor, of a class that leaves its ops to torch."""
    cls = type(tensor)
    is_plain = cls.__torch_dispatch__ is Tensor.__torch_dispatch__ and (
        cls is Tensor or cls.__torch_function__ is nn.Parameter.__torch_function__
    )
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_plain and is_dense and tensor.is_leaf and (tensor.is_cpu or tensor.is_meta)


def progress_bar(title: str, tensors: list[Any]) -> Any:
    total = sum(each.nbytes for each in tensors)
    return tqdm(desc=title, total=total, unit="B", unit_scale=True, delay=PROGRESS_DELAY_SECONDS)


def uninterrupted(function: Callable[..., None], *args: Any) -> None:
    """Runs it to its end even under Ctrl-C, which Python raises only in the main thread."""
    torch.clear_autocast_cache()  # This thread's holds weak references, which forbid a swap.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function, *args).result()


def copy_to(
    worker: WorkerProxy, tensors: list[Tensor], shared: set[int], given: dict[int, RemoteTensor]
) -> list[tuple[Any, Any]]:
    """Pairs each tensor, and each one's gradient, with a copy on the worker. Nothing here changes.

    `given` has the copies that exist already, by the tensors' ids. The tensors whose ids are
    `shared` are offered by their digests first, and other clients may claim them. A gradient that
    shares memory, as in a flat buffer, stays local and so goes on sharing it.
    """
    gradients = [each.grad for each in tensors if each.grad is not None and not is_lost(each)]
    gradients = [each for each in gradients if can_move(each) and not _torch.shares_storage(each)]
    moving = {id(each): each for each in (*tensors, *gradients)}
    uploading = [each for key, each in moving.items() if key not in given]
    had_written, copies = worker.queue.has_written_weights, dict(given)
    with (
        torch.no_grad(),
        _torch.outside_inference(),
        _torch.unobserved(),
        progress_bar("Offloading", uploading) as progress,
    ):
        # The next tensors are hashed while these are sent.
        pool = ThreadPoolExecutor(1)
        offered = [each for each in uploading if id(each) in shared and _can_be_shared(each)]
        digests = {id(each): pool.submit(digest_of, each) for each in offered}
        try:
            for group in in_parts(uploading, [each.nbytes for each in uploading], GROUP_BYTES):
                found = {id(x): digests[id(x)].result() for x in group if id(x) in digests}
                copies |= _copy_group(worker, group, found, progress)
        finally:
            pool.shutdown(cancel_futures=True)
    worker.wait()  # The local tensors are the only ones until the copies are known to exist.
    for tensor in tensors:
        copies[id(tensor)]._handle.memory.is_weight = True
    worker.queue.has_written_weights = had_written
    return [(each, copies[key]) for key, each in moving.items()]


def share_computed(worker: WorkerProxy, tensors: list[Any]) -> None:
    """Has the worker share the weights that were computed from stored ones, as by a cast."""
    users = collections.Counter(each._handle.memory for each in tensors if is_on(worker, each))
    numbers = [
        each._handle.number
        for each in tensors
        if is_on(worker, each) and each.numel() and users[each._handle.memory] == 1
        if each._handle.memory not in worker.shared_memories
    ]
    if numbers:
        worker.ask(requests.KeepWeights(), dict.fromkeys(numbers))


def replace_contents(pairs: list[tuple[Any, Any]]) -> None:
    """Makes each tensor the remote copy that it is paired with."""
    gradients = [(each, each.grad) for each, _ in pairs if each.grad is not None]
    gradients = [pair for pair in gradients if not any(map(is_lost, pair))]
    for tensor, copy in pairs:
        exchange(tensor, copy)
    for tensor, gradient in gradients:
        tensor.grad = gradient


def page_out_if_mapped(tensor: Tensor) -> None:
    """A mapped file's pages would outlast the tensor."""
    is_dense = type(tensor) is Tensor and tensor.is_cpu and uploads.is_dense(tensor)
    if is_dense and not tensor.untyped_storage().resizable():
        _C.page_out(tensor)


def _can_be_shared(tensor: Tensor) -> bool:
    has_values = can_move(tensor) and tensor.is_cpu and tensor.numel() > 0
    return has_values and not (tensor.is_conj() or tensor.is_neg()) and uploads.is_dense(tensor)


def _copy_group(
    worker: WorkerProxy, tensors: list[Tensor], digests: dict[int, bytes], progress: Any
) -> dict[int, Any]:
    """Claims the tensors that the worker has, uploads the others, and has it keep those."""
    offered = [each for each in tensors if id(each) in digests]
    copies = _claim(worker, offered, list(digests.values())) if offered else {}
    uploaded = [key for key in digests if key not in copies]
    for tensor in tensors:
        if id(tensor) in copies:
            progress.update(tensor.nbytes)
        elif tensor.is_meta or is_lost(tensor):
            copies[id(tensor)] = uploads.allocate(worker, tensor).detach()
            copies[id(tensor)]._handle.flags |= Flag.BLANK
        else:
            copies[id(tensor)] = uploads.upload(worker, tensor, progress).detach()
    if to_keep := {copies[key]._handle.number: digests[key] for key in uploaded}:
        worker.tell(requests.KeepWeights(), to_keep)
    return copies


def _claim(worker: WorkerProxy, tensors: list[Tensor], digests: list[bytes]) -> dict[int, Any]:
    """Remote copies of those tensors whose bytes the worker has already, by the tensors' ids."""
    nonce, are_known = worker.ask(requests.OfferWeights(), digests)
    claims, copies = [], {}
    for tensor, digest in itertools.compress(zip(tensors, digests, strict=True), are_known):
        geometry = Geometry.of(tensor)._replace(offset=0)
        copies[id(tensor)] = copy = worker.expect(geometry)
        claims.append((copy._handle.number, digest, digest_of(tensor, nonce), tuple(geometry)))
    granted = worker.ask(requests.ClaimWeights(), claims) if claims else []
    worker.reserve(0)  # Before the claim, this might have evicted the weights that it asks for.
    return dict(itertools.compress(copies.items(), granted))


@functools.cache
def _remote_class(local_class: type) -> type:
    if local_class in (Tensor, nn.Parameter):
        return RemoteTensor
    return type(local_class.__name__, (RemoteTensor, local_class), {})


def exchange(tensor: Any, other: Any) -> None:
    """Makes `tensor` what `other` is, remote or local. `other` gets what `tensor` was."""
    is_parameter = isinstance(tensor, nn.Parameter)
    local_class: Any = type(tensor)
    if isinstance(tensor, RemoteTensor):
        local_class = tensor._local_class or (nn.Parameter if is_parameter else Tensor)
    old_handle, new_handle = vars(tensor).get("_handle"), vars(other).get("_handle")
    if is_leaf(tensor) is None:
        # In this order, the view's history is asked for only after the swap.
        with contextlib.suppress(RuntimeError):
            _torch.swap_contents(other, tensor, stale_graphs.refuse)
    else:
        _torch.swap_contents(tensor, other, stale_graphs.refuse)
    for name in OWN_ATTRIBUTES:
        vars(tensor).pop(name, None)
    tensor.__class__ = local_class if new_handle is None else _remote_class(local_class)
    other.__class__ = Tensor if old_handle is None else RemoteTensor
    other._handle = old_handle
    if new_handle is not None:
        new_handle.attach(tensor)
        tensor._local_class = local_class if new_handle.memory.is_weight else None
        if is_parameter:
            vars(tensor)[_torch.PARAMETER_MARK] = True
        stale_graphs.watch(tensor, other)


_torch.never_compile(copy_to)
