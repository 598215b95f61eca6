"""Which devices a message names, and which take the extension's own CUDA path.

Each of the latter proves itself once, on first use.
"""

import os
import threading
import warnings
from dataclasses import dataclass

import torch

from gradwire import _C
from gradwire._contract import CudaQueue
from gradwire._format.nvrtc import find_nvrtc

DRIVER = "libcuda.so.1"


@dataclass
class _Device:
    handle: object | None
    """None if its transfers do not work."""
    has_kernels: bool | None = None
    """None until a codec needs them."""


_devices: dict[int, _Device] = {}
_lock = threading.Lock()


def uses_accelerator(message: _C.Message) -> bool:
    """Whether its sender had any of its tensors on one."""
    storages = map(message.storage, range(message.counts.storages))
    return any(storage.device not in ("cpu", "meta") for storage in storages)


def current_stream(device: torch.device) -> int | None:
    """The caller's CUstream on the device, or None for one that NVIDIA's driver does not run."""
    if device.type != "cuda" or torch.version.cuda is None:
        return None
    return torch.cuda.current_stream(device).cuda_stream


def _fall_back(what: str, index: int, error: Exception) -> None:
    message = f"gradwire's {what} on cuda:{index}, so it takes a slower path: {error}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _open(index: int, device: _Device, stream: int) -> None:
    try:
        device.handle = _C.open_device(os.fsencode(DRIVER), index, stream)
    except RuntimeError as error:
        _fall_back("pinned transfers do not work", index, error)


def _load_kernels(index: int, device: _Device, stream: int) -> None:
    device.has_kernels = False
    try:
        _C.load_kernels(device.handle, os.fsencode(find_nvrtc(torch.version.cuda)), stream)
    except (OSError, RuntimeError) as error:
        _fall_back("codec kernels do not work", index, error)
    else:
        device.has_kernels = True


def find_queue(place: torch.device, needs_kernels: bool) -> CudaQueue | None:
    """The device's handle and the current stream, or None if torch has to stage the tensor."""
    stream = current_stream(place)
    if stream is None or os.environ.get("GRADWIRE_CUDA") == "0":
        return None
    with _lock:
        device = _devices.get(place.index)
        if device is None:
            device = _devices[place.index] = _Device(None)
            _open(place.index, device, stream)
        if device.handle is None:
            return None
        if needs_kernels and device.has_kernels is None:
            _load_kernels(place.index, device, stream)
    return CudaQueue(device.handle, stream) if device.has_kernels or not needs_kernels else None
