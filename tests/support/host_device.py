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

# The part of CUDA's policy that the tests' networks meet.
AUTOCAST = {
    aten.conv2d.default: torch.bfloat16,
    aten.layer_norm.default: torch.float32,
    aten.linear.default: torch.bfloat16,
    aten.scaled_dot_product_attention.default: torch.bfloat16,
}

_libraries = []
_dead_context = []
events = []
"""What a GPU would have been asked: each synchronization, and each call of attention."""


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
    if op is aten._local_scalar_dense.default:
        _synchronize()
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


def implement(name, function):
    """Gives the device a kernel for an ATen op. The function sees and returns CPU tensors."""

    def kernel(*args, **kwargs):
        args, kwargs = pytree.tree_map(_on_cpu, (args, kwargs))
        with torch.autocast("cpu", enabled=False), torch.no_grad():
            return pytree.tree_map_only(torch.Tensor, _on_device, function(*args, **kwargs))

    _libraries[-1].impl(name, kernel, "PrivateUse1", allow_override=True)


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    active = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    cell = active[1] * cell + active[0] * active[2]
    return active[3] * cell.tanh(), cell, torch.cat(active, 1)


def _lstm_cell_backward(to_hidden, to_cell, before, after, workspace, has_bias):
    admit, forget, candidate, emit = workspace.chunk(4, 1)
    to_hidden = 0 if to_hidden is None else to_hidden
    to_cell = (0 if to_cell is None else to_cell) + to_hidden * emit * (1 - after.tanh() ** 2)
    parts = (
        to_cell * candidate * admit * (1 - admit),
        to_cell * before * forget * (1 - forget),
        to_cell * admit * (1 - candidate**2),
        to_hidden * after.tanh() * emit * (1 - emit),
    )
    gates = torch.cat(parts, 1).to(workspace.dtype)
    return gates, to_cell * forget, gates.sum(0) if has_bias else None


def _synchronize(device=None):
    events.append("synchronize")
    if _dead_context:
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")


def _assert_async(condition, message=""):
    if not condition.all():
        _dead_context.append(message)


def _index_select(table, dimension, indices):
    """A GPU's kernel cannot raise. Its assert fails every later synchronization."""
    _assert_async((indices >= 0) & (indices < table.size(dimension)))
    return table.index_select(dimension, indices.clamp(0, table.size(dimension) - 1))


def _widened(tensor):
    is_half = isinstance(tensor, torch.Tensor) and tensor.dtype in (torch.bfloat16, torch.float16)
    return tensor.float() if is_half else tensor


def _layer_norm(x, shape, weight, bias, epsilon):
    """CUDA wants its weights in the input's dtype, and keeps the statistics in float32."""
    assert weight is None or weight.dtype == x.dtype, "expected the weight in the input's dtype"
    y, mean, scale = aten.native_layer_norm(*map(_widened, (x, shape, weight, bias, epsilon)))
    return y.to(x.dtype), mean, scale


def _layer_norm_backward(gradient, x, shape, mean, *rest):
    assert mean.dtype == _widened(x).dtype, "expected the statistics in float32"
    found = aten.native_layer_norm_backward(*map(_widened, (gradient, x, shape, mean, *rest)))
    return tuple(torch.empty(0) if each is None else each.to(x.dtype) for each in found)


def _group_norm(x, *rest):
    assert x.is_contiguous(), "only the CPU's group norm takes a channels-last input"
    return aten.native_group_norm(x, *rest)


def _whole_group_norm(x, *rest):
    """For CUDA, torch makes the input contiguous. For a private device, it keeps the layout."""
    return aten.group_norm.default.decompose(x.contiguous(), *rest)


def _attention(query, key, value, mask=None, dropout_p=0.0, is_causal=False, **options):
    events.append(("attention", query.dtype, dropout_p, query.size(1), key.size(1)))
    attention = aten.scaled_dot_product_attention.default
    return attention.decompose(query, key, value, mask, dropout_p, is_causal, **options)


def _cast(op, dtype, *args, **kwargs):
    def cast(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    with torch.autocast("host", enabled=False):
        return op(*pytree.tree_map_only(torch.Tensor, cast, args), **kwargs)


def _install_for_models():
    """What networks need of an accelerator, and the CPU's kernels do not supply by themselves."""
    implement("convolution", aten.convolution)
    implement("convolution_backward", aten.convolution_backward)
    implement("native_layer_norm", _layer_norm)
    implement("native_layer_norm_backward", _layer_norm_backward)
    implement("native_group_norm", _group_norm)
    _libraries[-1].impl("group_norm", _whole_group_norm, "AutogradPrivateUse1")
    implement("index_select", _index_select)
    _libraries[-1].impl("_assert_async.msg", lambda x, _: _assert_async(_on_cpu(x)), "PrivateUse1")
    _libraries[-1].impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    implement("_thnn_fused_lstm_cell", _lstm_cell)
    implement("_thnn_fused_lstm_cell_backward_impl", _lstm_cell_backward)
    torch.host.manual_seed = torch.default_generator.manual_seed
    torch.host.synchronize = _synchronize
    torch.host.get_amp_supported_dtype = lambda: [torch.bfloat16]
    _libraries[0].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op, dtype in AUTOCAST.items():
        _libraries[-1].impl(op, partial(_cast, op, dtype), "AutocastPrivateUse1")


def install():
    _setup_privateuseone_for_python_backend("host")
    _libraries.append(torch.library.Library("_", "IMPL"))
    _libraries[-1].fallback(_run_on_cpu, "PrivateUse1")
    # torch's generic arange resizes its result, which borrowed memory does not allow.
    _libraries.append(torch.library.Library("aten", "IMPL"))
    _libraries[-1].impl("arange", partial(_run_on_cpu, aten.arange.default), "PrivateUse1")
    _install_for_models()
    return torch.device("host", 0)


def install_as_cuda():
    """Also has the ops that belong to CUDA belong to this device."""
    from gradwire._replay.portable import EQUIVALENTS

    for name, equivalent in EQUIVALENTS.items():
        if equivalent.device_type == "cuda":
            EQUIVALENTS[name] = equivalent._replace(device_type="host")
    return install()
