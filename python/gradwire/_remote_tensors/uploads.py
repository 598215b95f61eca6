"""Copies local tensors to a server, and remembers those that ops will read again."""

import collections
import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._remote_tensors.tensor import RemoteTensor, fetch, without_repeats

_aten = torch.ops.aten

# A tensor of up to this size costs less as one op's own argument than a handle would.
_INLINE_BYTES = 64
_MOST_REMEMBERED_BYTES = 64 << 20
_MOST_REMEMBERED = 128


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill one run of memory, in any order."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return tensor.numel() == 0
        expected *= size
    return True


def as_run(tensor: Tensor) -> Tensor:
    """A dense tensor's elements, in the order in which they lie."""
    return tensor.as_strided((tensor.numel(),), (1,))


def _queue(proxy: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    result = _C.queue_op(proxy.queue, proxy, op, args, kwargs)
    proxy.note_upload(sum(each.nbytes for each in args if type(each) is Tensor))
    return result


def allocate(proxy: Any, like: Tensor) -> RemoteTensor:
    """Zeros on the server, with the strides that `like.clone()` would have."""
    strides = torch.empty_strided(like.shape, like.stride(), device="meta").clone().stride()
    sample = torch.zeros((), dtype=like.dtype, device=_torch.CPU)
    made: RemoteTensor = _queue(proxy, _aten.new_empty_strided.default, sample, like.shape, strides)
    return made


def upload(proxy: Any, tensor: Tensor, progress: Any = None) -> RemoteTensor:
    """What waits in the queue is a copy, since the tensor may change before that is sent.

    A caller that passes `progress` leaves the tensor alone until it has waited, so the pieces of a
    large one are not copied.
    """
    with torch.no_grad(), _torch.unobserved():
        values = without_repeats(fetch([tensor])[0].detach())
        if values.nbytes <= proxy.piece_bytes:
            remote = _queue(proxy, _aten.clone.default, values.to(_torch.CPU, copy=True))
            if progress is not None:
                progress.update(values.nbytes)
        else:
            values = values if is_dense(values) else values.clone()
            remote, count = allocate(proxy, values), proxy.piece_bytes // values.itemsize
            places, pieces = as_run(remote).split(count), as_run(values).split(count)
            for place, piece in zip(places, pieces, strict=True):
                source = piece.to(_torch.CPU, copy=progress is None)
                _queue(proxy, _aten.copy_.default, place, source)
                if progress is not None:
                    progress.update(piece.nbytes)
        return remote if remote.shape == tensor.shape else remote.expand(tensor.shape)  # type: ignore[no-any-return]


def upload_if_remote(parameter: Tensor, gradient: Tensor) -> Tensor:
    """A saved gradient, uploaded to the server if its parameter is on one."""
    is_plain = type(gradient) is Tensor and gradient.layout == torch.strided
    is_wanted = is_plain and isinstance(parameter, RemoteTensor)
    return upload(parameter._handle.proxy, gradient) if is_wanted else gradient  # type: ignore[attr-defined]


class _Upload(NamedTuple):
    remote: RemoteTensor
    contents: bytes
    storage: weakref.ref[Any]


class UploadCache:
    """Each layer reads the same masks and rotary tables, and a backward reads them again.

    A copy is used again only if the bytes are still the same, since `.data`, NumPy and fused
    optimizers write without a trace. An entry is dropped when its local storage is freed.
    """

    def __init__(self, queue: _C.OpQueue, is_enabled: bool) -> None:
        self._uploads: collections.OrderedDict[Any, _Upload] = collections.OrderedDict()
        self._queue, self._is_closed = queue, not is_enabled
        self.clear()

    def close(self) -> None:
        """Its tensors hold their proxy, which the collector cannot see."""
        self._is_closed = True
        self.clear()

    def clear(self) -> None:
        self._uploads.clear()
        self._queue.small_uploads = None if self._is_closed else {}

    def find(self, proxy: Any, tensor: Tensor) -> Tensor:
        is_read_once = self._is_closed or tensor.numel() <= 1
        if type(tensor) is Tensor and is_read_once and tensor.nbytes <= _INLINE_BYTES:
            return tensor.detach().to(_torch.CPU, copy=True)
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu
        if self._is_closed or not is_plain or tensor.is_conj() or tensor.is_neg():
            return upload(proxy, tensor)
        values = without_repeats(tensor)
        if values.nbytes > _MOST_REMEMBERED_BYTES // 2:
            return upload(proxy, tensor)
        contents = bytes(_C.memory_of(values.contiguous()))
        storage = tensor.untyped_storage()
        key = id(storage), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        known = self._uploads.pop(key, None)
        if known is None or known.contents != contents:
            forget = functools.partial(self._uploads.pop, key)
            known = _Upload(upload(proxy, tensor), contents, weakref.ref(storage, forget))
            self._make_room(len(contents))
        self._uploads[key] = known
        return known.remote

    def _make_room(self, size: int) -> None:
        entries = list(self._uploads.copy().items())
        size += sum(len(entry.contents) for _, entry in entries)
        for index, (key, entry) in enumerate(entries):
            if size <= _MOST_REMEMBERED_BYTES and len(entries) - index < _MOST_REMEMBERED:
                break
            size -= len(entry.contents)
            self._uploads.pop(key, None)
