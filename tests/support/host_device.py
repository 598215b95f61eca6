"""A torch device, "host", that is not the CPU and whose memory is the host's.

With the stand-in for libcuda in tests/c, it takes gradwire's whole CUDA path without a GPU.
Installing it changes torch for good, so do that only in a process of its own.
"""

import ctypes
from functools import partial

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
DLPACK_EXTENSION_DEVICE = 12

# These only describe memory, so the CPU's kernels serve any device.
VIEWS = [
    aten._reshape_alias.default,
    aten.as_strided.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.unfold.default,
    aten.view.default,
    aten.view_as_complex.default,
    aten.view_as_real.default,
]

_libraries = []


def _on_device(tensor):
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    description = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(description + 8).value = DLPACK_EXTENSION_DEVICE
    return torch.utils.dlpack.from_dlpack(capsule).as_strided(tensor.shape, tensor.stride())


def _on_cpu(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or value.is_cpu:
        return value
    memory = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device("cpu"), memory.nbytes()
    )
    alias = torch.empty(0, dtype=value.dtype)
    return alias.set_(storage, value.storage_offset(), value.shape, value.stride())


def _run_on_cpu(op, *args, **kwargs):
    if op in VIEWS:
        return op.redispatch(CPU_KERNELS, *args, **kwargs)
    if op is aten._copy_from.default:
        _on_cpu(args[1]).copy_(_on_cpu(args[0]))
        return args[1]
    # Python sees a number where torch has wrapped one in a tensor.
    args = [
        torch.tensor(value)
        if type(value) in (int, float) and str(wanted.type) == "Tensor"
        else value
        for value, wanted in zip(args, op._schema.arguments, strict=False)
    ]
    given, structure = pytree.tree_flatten((args, kwargs))
    aliases = [_on_cpu(value) for value in given]
    originals = {id(alias): value for alias, value in zip(aliases, given, strict=True)}
    args, kwargs = pytree.tree_unflatten(aliases, structure)
    return pytree.tree_map_only(
        torch.Tensor,
        lambda result: originals[id(result)] if id(result) in originals else _on_device(result),
        op(*args, **kwargs),
    )


def install():
    _setup_privateuseone_for_python_backend("host")
    _libraries.append(torch.library.Library("_", "IMPL"))
    _libraries[-1].fallback(_run_on_cpu, "PrivateUse1")
    # torch's generic arange resizes its result, which borrowed memory does not allow.
    _libraries.append(torch.library.Library("aten", "IMPL"))
    _libraries[-1].impl("arange", partial(_run_on_cpu, aten.arange.default), "PrivateUse1")
    return torch.device("host", 0)
