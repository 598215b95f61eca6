"""A tensor's insides: its memory, its version, and how it is a view of another."""

import ctypes
import os
import sys

import torch
from torch import Tensor, nn

from gradwire._torch.lookup import UnsupportedTorch, private

CPU = torch.device("cpu")
Device, Parameter, Size = torch.device, nn.Parameter, torch.Size
PARAMETER_MARK = "_is_param"
"""The attribute by which an instance of a tensor subclass is an `nn.Parameter`."""
_LIBRARY = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
LIBRARY_PATH = os.fsencode(os.path.join(os.path.dirname(torch.__file__), "lib", _LIBRARY))

TensorBase = private("TensorBase", "graphs")
has_storage = private("_has_storage", "tensors")
is_copy_on_write = private("_is_cow_tensor", "shared memory")
make_subclass = private("torch:Tensor._make_subclass", "parameters")
set_conjugate = private("_set_conj", "shared memory")
set_negative = private("_set_neg", "shared memory")
set_versions = private("_autograd._unsafe_set_version_counter", "tracing a backward")
same_memory = private("_is_alias_of", "stages")
_storage_use_count = private("_storage_Use_Count", "checkpoints")
CreationMeta = private("_autograd.CreationMeta", "views")
creation_meta = private("_autograd._get_creation_meta", "views")
set_creation_meta = private("_autograd._set_creation_meta", "views")


def _check_tensor_layout() -> None:
    """The extension hands libtorch the at::Tensor that begins a tensor's Python object."""
    probe = torch.empty(0, device=CPU)
    if ctypes.c_void_p.from_address(id(probe) + object.__basicsize__).value != probe._cdata:
        raise UnsupportedTorch("its tensors have an unknown layout in memory")


_check_tensor_layout()


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def storage_id(tensor: Tensor) -> int | None:
    """A number that is the same for all tensors on one storage."""
    return tensor.untyped_storage()._cdata if has_storage(tensor) else None


def lazy_storage_id(tensor: Tensor) -> int:
    """The `storage_id` of a tensor whose memory is shared by copy-on-write, and 0 for any other."""
    return int(tensor.untyped_storage()._cdata) if is_copy_on_write(tensor) else 0


def generator_id(generator: torch.Generator) -> int:
    """The same for each Python object of one generator."""
    return int(generator._cdata)  # type: ignore[attr-defined]


def is_unused(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor is on it any more."""
    return bool(_storage_use_count(storage._cdata) == 1)


def shares_storage(tensor: Tensor) -> bool:
    """Whether any other tensor is on its storage."""
    return bool(_storage_use_count(tensor.untyped_storage()._cdata) > 2)


def sparse_indices(tensor: Tensor) -> Tensor:
    """The indices of a COO tensor, coalesced or not. They share its memory."""
    return tensor._indices()


def sparse_values(tensor: Tensor) -> Tensor:
    """The values of a COO tensor, coalesced or not. They share its memory."""
    return tensor._values()


# Combined with a 0-dim tensor of the narrow dtype, a real 0-dim tensor of the wide dtype gives a
# wide result, and a wrapped Python number gives a narrow one. `as_number` tells them apart by that.
_NARROW_PROBES = {
    torch.float64: torch.zeros((), dtype=torch.float32, device=CPU),
    torch.int64: torch.zeros((), dtype=torch.int32, device=CPU),
    torch.complex128: torch.zeros((), dtype=torch.complex64, device=CPU),
}


def as_number(tensor: Tensor) -> object:
    """The Python number that autograd wrapped in this 0-dim tensor, or else the tensor."""
    probe = _NARROW_PROBES.get(tensor.dtype)
    if probe is not None and torch.result_type(tensor, probe) == probe.dtype:
        return tensor.item()
    return tensor


def constant_named(name: str) -> object:
    return getattr(torch, name, None)


def is_process_local(attribute: str) -> bool:
    """Whether an attribute of a tensor is the compiler's mark, or torch's cache of its sizes."""
    return attribute.startswith("_dynamo_") or attribute.endswith(("_capsule", "_capsule_len"))
