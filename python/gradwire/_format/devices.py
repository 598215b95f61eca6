"""Which devices a message names, and which of them take the extension's own CUDA path.

A device takes that path only after samples have given the same bytes on it as on the CPU.
"""

import os
import threading
import warnings
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._contract import CudaQueue
from gradwire._format import codecs
from gradwire._format.nvrtc import compile_kernels, find_nvrtc
from gradwire._torch import CPU
from gradwire.errors import Error
from gradwire.limits import DEFAULT_LIMITS

DRIVER = "libcuda.so.1"

# More than two of the sparse kernels' segments, ending in a short group and a short mask byte.
_SAMPLE_COUNT = 2 * 8192 + 3 * 128 + 5
_TRANSFER_BYTES = (4 << 20) + 5
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64

# Each open device's handle and compute capability.
_opened: dict[torch.device, tuple[object, int]] = {}
# Whether a device's transfers (False) and its kernels (True) have passed their check.
_works: dict[tuple[torch.device, bool], bool] = {}
# A check sends messages through the path that it checks, and so takes this lock again.
_lock = threading.RLock()


def uses_accelerator(message: _C.Message) -> bool:
    """Whether its sender had any of its tensors on one."""
    storages = map(message.storage, range(message.counts.storages))
    return any(storage.device not in ("cpu", "meta") for storage in storages)


def current_stream(device: torch.device) -> int | None:
    """The caller's CUstream on the device, or None for one that NVIDIA's driver does not run."""
    if device.type != "cuda" or torch.version.cuda is None:
        return None
    return torch.cuda.current_stream(device).cuda_stream


def _sample(dtype: torch.dtype, count: int) -> Tensor:
    """Random bits, a third of them zeros. For floats, the second half has magnitudes that rise
    from subnormal to huge, and the last elements are the special values."""
    options: Any = {"generator": torch.Generator().manual_seed(0), "device": CPU}
    values = torch.randint(256, (count, dtype.itemsize), dtype=torch.uint8, **options)
    values[torch.randint(3, (count,), dtype=torch.uint8, **options) == 0] = 0
    values = values.view(dtype).flatten()
    if dtype.is_floating_point:
        scales = torch.logspace(-140, 125, count // 2, 2, dtype=torch.float64, device=CPU)
        values[-len(scales) :] = scales * torch.randn(len(scales), **options)
        values[-4:] = values.new_tensor([-0.0, torch.inf, -torch.inf, torch.nan])
    return values


def _send(tensor: Tensor, codec: str | None, target: torch.device) -> Tensor:
    """Writes a tensor to a message, reads that onto `target`, and returns the result's bytes."""
    encoder = _C.Encoder(False)
    encoder.add_object(tensor, repr, [])  # A plain tensor needs no function to reduce it.
    encoder.seal(_C.NO_ID, False, codecs.number_of(codec))
    context: Any = SimpleNamespace(device=lambda _: target)
    message = _C.Message(encoder.to_bytes(None), DEFAULT_LIMITS)
    loaded: Tensor = message.read_tensors(False, context, False)[0]
    return loaded.cpu().view(torch.uint8)


def _compare(sample: Tensor, codec: str | None, device: torch.device) -> None:
    expected, on_device = _send(sample, codec, CPU), sample.to(device)
    for source, target in (on_device, CPU), (sample, device):
        if not torch.equal(_send(source, codec, target), expected):
            what = f"{codec} kernels" if codec else "transfers"
            raise RuntimeError(f"the {what} and the CPU give different bytes for {sample.dtype}")


def _open(device: torch.device) -> None:
    _opened[device] = _C.open_device(os.fsencode(DRIVER), device.index)
    _compare(_sample(torch.uint8, _TRANSFER_BYTES), None, device)


def _load_kernels(device: torch.device) -> None:
    handle, capability = _opened[device]
    _C.load_kernels(handle, compile_kernels(find_nvrtc(torch.version.cuda), capability))
    for dtype in (torch.uint8, *_FLOATS, torch.complex128):
        sample = _sample(dtype, _SAMPLE_COUNT)
        for codec in ("sparse", "fp16", "bf16", "int8") if dtype in _FLOATS else ("sparse",):
            _compare(sample, codec, device)


def _passes_check(device: torch.device, of_kernels: bool) -> bool:
    """Runs the check at the first call, and warns if it fails."""
    if (key := (device, of_kernels)) not in _works:
        _works[key] = True  # For the check's own messages. Other threads wait for the lock.
        try:
            with _torch.unobserved():
                (_load_kernels if of_kernels else _open)(device)
        # ctypes raises AttributeError for a function that an old NVRTC lacks.
        except (AttributeError, Error, OSError, RuntimeError) as error:
            _works[key] = False
            what = "codec kernels" if of_kernels else "pinned transfers"
            warnings.warn(
                f"gradwire's {what} do not work on {device}, so it takes a slower path: {error}",
                RuntimeWarning,
                stacklevel=2,
            )
        except BaseException:
            del _works[key]  # After Ctrl-C, the next use checks again.
            raise
    return _works[key]


def find_queue(place: torch.device, needs_kernels: bool) -> CudaQueue | None:
    """The device's handle and the current stream, or None if torch has to stage the tensor."""
    stream = current_stream(place)
    if stream is None or os.environ.get("GRADWIRE_CUDA") == "0":
        return None
    with _lock:
        works = _passes_check(place, False) and (not needs_kernels or _passes_check(place, True))
    return CudaQueue(_opened[place][0], stream) if works else None
