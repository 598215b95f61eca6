"""Every private part of torch that gradwire uses, and the helpers that the extension calls.

Importing this module is the check that they exist. The names that C looks up are listed in
csrc/binding/torch.h.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Size, Tensor
from torch.nn import Parameter

from gradwire import tables
from gradwire.errors import GraphError, LimitError

_private: Any = torch._C
_UNSUPPORTED = f"gradwire needs torch 2.11 or later, and does not work with {torch.__version__}"

try:
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

    AccumulateGrad = _private._functions.AccumulateGrad
    CreationMeta = _private._autograd.CreationMeta
    PythonNode = _private._FunctionBase
    VIEW_KEY = _private.DispatchKey.ADInplaceOrView
    creation_meta = _private._autograd._get_creation_meta
    current_node = _private._current_autograd_node
    current_task = _private._current_graph_task_id
    exclude_key = _private._dispatch_tls_set_dispatch_key_excluded
    get_execution_group = _private._get_graph_exec_group
    has_storage = _private._has_storage
    keeps_graph = _private._autograd._get_current_graph_task_keep_graph
    make_subclass = Tensor._make_subclass
    mode_count = _private._len_torch_dispatch_stack
    pop_mode = _private._pop_torch_dispatch_stack
    push_mode = _private._push_on_torch_dispatch_stack
    saved_tensor_hooks = _private._autograd._top_saved_tensors_default_hooks
    sequence_number = _private._autograd._get_sequence_nr
    set_creation_meta = _private._autograd._set_creation_meta
    set_execution_group = _private._set_graph_exec_group
    set_versions = _private._autograd._unsafe_set_version_counter
    will_execute = _private._will_engine_execute_node
    _engine = torch.autograd.Variable._execution_engine
    _run_engine = torch.autograd.graph._engine_run_backward
    _set_conjugate = _private._set_conj
    _set_negative = _private._set_neg
    _without_autocast = _private._DisableAutocast
except (AttributeError, ImportError) as missing:
    raise ImportError(f"{_UNSUPPORTED}: {missing}") from missing

__all__ = ["Parameter", "Size", "Tensor", "TorchDispatchMode", "pytree"]

CPU = torch.device("cpu")
Device = torch.device
MEMORY_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)
LIBRARY_PATH = os.fsencode(
    os.path.join(
        os.path.dirname(torch.__file__),
        "lib",
        "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so",
    )
)

_LAZY_ZEROS_FROM = 1 << 20
_NOTHING = nullcontext()


def _check_tensor_layout() -> None:
    """The extension hands libtorch the at::Tensor that begins a tensor's Python object."""
    probe = torch.empty(0, device=CPU)
    if ctypes.c_void_p.from_address(id(probe) + object.__basicsize__).value != probe._cdata:
        raise ImportError(f"{_UNSUPPORTED}: its tensors have an unknown layout in memory")


_check_tensor_layout()


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def call_after_task(callback: Callable[[], None]) -> None:
    """Runs it when the backward pass that is running has succeeded."""
    _engine.queue_callback(callback)


def run_backward(
    roots: Sequence[Any], gradients: Sequence[Tensor], keep: bool, inputs: Sequence[Tensor]
) -> None:
    """`torch.autograd.backward` for checked arguments, without its 20 microseconds of Python."""
    _run_engine(
        tuple(roots),
        tuple(gradients),
        keep,
        False,
        tuple(inputs),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def delayed_error(tensor: Tensor) -> Any:
    """A tensor whose node, like a custom C++ Function's, has no Python type of its own."""
    return _private._functions.DelayedError("", 1)(tensor)


def constant_named(name: str) -> object:
    return getattr(torch, name, None)


def unobserved() -> AbstractContextManager[object]:
    """Hides gradwire's own ops from dispatch modes, such as a record that is still open."""
    return _disable_current_modes() if mode_count() else _NOTHING


def outside_inference() -> AbstractContextManager[object]:
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NOTHING


@contextmanager
def building_graph() -> Iterator[None]:
    """Lets ops make their autograd nodes, with no casts, whatever the caller has turned on."""
    with ExitStack() as stack:
        stack.enter_context(outside_inference())
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_without_autocast())
        yield


def _out_of_memory(size: int) -> LimitError:
    return LimitError(f"there is not enough memory for a tensor of {size} bytes")


def empty_strided(dtype: torch.dtype, sizes: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    try:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=CPU)
    except RuntimeError as error:
        raise _out_of_memory(Size(sizes).numel() * dtype.itemsize) from error


def allocate(size: int, zeroed: bool) -> Tensor:
    """Bytes in host memory. Large zeros take no memory until they are touched."""
    try:
        if zeroed and size >= _LAZY_ZEROS_FROM:
            return map_bytes(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), 0, size)
        return (torch.zeros if zeroed else torch.empty)(size, dtype=torch.uint8, device=CPU)
    except (OSError, RuntimeError) as error:
        raise _out_of_memory(size) from error


def map_bytes(buffer: Any, start: int, size: int) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8, offset=start, count=size)


def view_bytes(
    memory: Tensor,
    geometry: tuple[torch.dtype, tuple[int, ...], tuple[int, ...]],
    offset: int,
    flags: int,
) -> Tensor:
    """A tensor in `memory` that shares its version counter, and is no autograd view."""
    dtype, sizes, strides = geometry
    spare = memory.numel() % dtype.itemsize
    if memory.numel() < dtype.itemsize:
        elements = memory.new_empty(0, dtype=dtype)
    else:
        elements = (memory[:-spare] if spare else memory).view(dtype)
    tensor = elements.as_strided(sizes, strides, offset).detach()
    if flags & tables.CONJUGATE:
        _set_conjugate(tensor, True)
    if flags & tables.NEGATIVE:
        _set_negative(tensor, True)
    return tensor


def without_lazy_flags(tensor: Tensor) -> Tensor:
    """The values as they lie in memory, with no conjugation or negation pending."""
    tensor = tensor.detach()
    _set_conjugate(tensor, False)
    _set_negative(tensor, False)
    return tensor


def storage_bytes(tensor: Tensor) -> Tensor:
    """All of a tensor's storage as bytes, sharing its version counter."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return without_lazy_flags(tensor).as_strided((count,), (1,), 0).view(torch.uint8)


def pack_block(tensor: Tensor, start: int, run: int, axes: tuple[int, ...]) -> Tensor:
    """A block of a device's storage, packed, and still on the device."""
    sizes = (*axes[-2::-2], run)
    strides = (*axes[::-2], 1)
    return storage_bytes(tensor).as_strided(sizes, strides, start).contiguous()


def allocate_on(device: torch.device, size: int, zeros: int) -> Tensor:
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    if zeros:
        memory[:zeros].zero_()
    return memory


def upload(memory: Tensor, device: torch.device) -> Tensor:
    return memory.to(device)


def aligned_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def sparse_parts(tensor: Tensor) -> tuple[Size, tuple[Tensor, ...], bool]:
    """Its shape, its indices and values, and whether it is coalesced."""
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        return tensor.shape, (tensor._indices(), tensor._values()), tensor.is_coalesced()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.shape, (tensor.crow_indices(), tensor.col_indices(), tensor.values()), False
    return tensor.shape, (tensor.ccol_indices(), tensor.row_indices(), tensor.values()), False


def snapshot(tensor: Tensor) -> Tensor:
    """A copy with the same strides."""
    if tensor.layout != torch.strided:
        return tensor.detach().clone()
    try:
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())
    except RuntimeError as error:
        raise GraphError("an op wrote into a tensor whose elements overlap") from error


def value_bytes(tensor: Tensor) -> Tensor:
    """A tensor's values in row-major order, as bytes on its device."""
    if tensor.layout != torch.strided:
        return torch.cat([value_bytes(part) for part in sparse_parts(tensor)[1]])
    values = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


def fingerprint(tensor: Tensor) -> tuple[object, ...]:
    """For tensors that the extension cannot checksum. It does not wait for the device."""
    if tensor.is_meta:
        return (tensor.shape,)
    data = value_bytes(tensor)
    whole_words = data.numel() % 4 == 0 and data.storage_offset() % 4 == 0
    words = data.view(torch.int32) if whole_words and data.numel() else data
    version = None if tensor.is_inference() else tensor._version
    return tensor.shape, version, words.sum(dtype=torch.int32)


# Beside each of these, a 0-dim tensor of the key's dtype promotes, and a Python number does not.
_NARROW = {
    torch.float64: torch.float32,
    torch.int64: torch.int32,
    torch.complex128: torch.complex64,
}
_NARROW_PROBES = {
    wide: torch.zeros((), dtype=narrow, device=CPU) for wide, narrow in _NARROW.items()
}


def as_number(tensor: Tensor) -> object:
    """The Python number that autograd wrapped in this 0-dim tensor, or else the tensor."""
    probe = _NARROW_PROBES.get(tensor.dtype)
    if probe is not None and torch.result_type(tensor, probe) == probe.dtype:
        return tensor.item()
    return tensor
