"""Every private part of torch that gradwire uses.

Importing this module is the check that they exist. The names that C looks up are listed in
csrc/binding/torch.h.
"""

import ctypes
import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor
from torch.nn import Parameter

_private: Any = torch._C
_UNSUPPORTED = f"gradwire needs torch 2.11 or later, and does not work with {torch.__version__}"

try:
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
    from torch.utils.checkpoint import _CachedTorchDispatchMode as SelectiveRecompute

    _keys = _private.DispatchKey.__members__
    AccumulateGrad = _private._functions.AccumulateGrad
    CreationMeta = _private._autograd.CreationMeta
    LAZY_KEYS = _keys["Conjugate"], _keys["Negative"]
    PythonNode = _private._FunctionBase
    TensorBase = _private.TensorBase
    VIEW_KEY = _keys["ADInplaceOrView"]
    autocasts = _private._is_any_autocast_enabled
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
    set_conjugate = _private._set_conj
    set_creation_meta = _private._autograd._set_creation_meta
    set_execution_group = _private._set_graph_exec_group
    set_frame_hook = _private._dynamo.eval_frame.set_eval_frame
    set_negative = _private._set_neg
    set_versions = _private._autograd._unsafe_set_version_counter
    will_execute = _private._will_engine_execute_node
    without_autocast = _private._DisableAutocast
    _engine = torch.autograd.Variable._execution_engine
    _AUTOCAST_KEYS = [key for name, key in _keys.items() if name.startswith("Autocast")]
    _state_on_entry = _private._RestorePythonTLSSnapshot
    _frames = _private._dynamo.eval_frame
    _SKIP_FRAMES = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)
    _run_engine = torch.autograd.graph._engine_run_backward
    _set_grad_enabled = _private._set_grad_enabled
except (AttributeError, ImportError) as missing:
    raise ImportError(f"{_UNSUPPORTED}: {missing}") from missing

__all__ = ["Parameter", "SelectiveRecompute", "Size", "Tensor", "TorchDispatchMode", "pytree"]

CPU = torch.device("cpu")
DETACH = torch.ops.aten.detach.default
Device = torch.device
MEMORY_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)
NODE_CLASS = "_backward_cls"  # What `Function.apply` looks up before it turns autograd off.
LIBRARY_PATH = os.fsencode(
    os.path.join(
        os.path.dirname(torch.__file__),
        "lib",
        "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so",
    )
)


class _Nothing:
    """`nullcontext` with builtins for methods: its two Python calls are 5% of a small `loads`."""

    __enter__ = __exit__ = staticmethod("".format)


_NOTHING: Any = _Nothing()


def _check_tensor_layout() -> None:
    """The extension hands libtorch the at::Tensor that begins a tensor's Python object."""
    probe = torch.empty(0, device=CPU)
    if ctypes.c_void_p.from_address(id(probe) + object.__basicsize__).value != probe._cdata:
        raise ImportError(f"{_UNSUPPORTED}: its tensors have an unknown layout in memory")


_check_tensor_layout()


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def never_compile(function: Callable[..., Any]) -> None:
    """Keeps torch.compile out of a function and of all that it calls."""
    _frames.set_code_exec_strategy(function.__code__, _SKIP_FRAMES)


def autocast_keys_on_entry() -> list[Any]:
    """Inside `__torch_dispatch__`: autocast's keys that were on where the op was called."""
    with _state_on_entry():
        excluded = _private._dispatch_tls_local_exclude_set()
    return [key for key in _AUTOCAST_KEYS if not excluded.has(key)]


def has_autocast_rule(op: str, key: Any) -> bool:
    return bool(_private._dispatch_has_kernel_for_dispatch_key(op, key))


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that prepares for torch.func."""
    base: Any = super(torch.autograd.Function, function)
    apply: Callable[..., Any] = base.apply
    return apply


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


def has_kernel(op: str, device_type: str) -> bool:
    """Whether an op runs on this kind of device, for dense tensors or for sparse ones."""
    key = _private._dispatch_key_for_device(device_type)
    keys = [key, f"Sparse{key}", f"SparseCsr{key}"] if key in ("CPU", "CUDA") else [key]
    return any(_private._dispatch_has_computed_kernel_for_dispatch_key(op, item) for item in keys)


def constant_named(name: str) -> object:
    return getattr(torch, name, None)


def hook_all_modules(before: Callable[..., None], after: Callable[..., None]) -> Callable[[], None]:
    """Hooks that leave each module as it is, so that it can be copied. Returns their remover."""
    registry = torch.nn.modules.module
    first = registry.register_module_forward_pre_hook(before)
    second = registry.register_module_forward_hook(after, with_kwargs=True, always_call=True)

    def remove() -> None:
        first.remove()
        second.remove()
        # The handle leaves this entry behind, and torch would go on believing in a global hook.
        registry._global_forward_hooks_with_kwargs.pop(second.id, None)

    return remove


def outputs_of(node: Any) -> Any:
    """The shape and dtype of each of a node's outputs."""
    return node._input_metadata


def sequence_of(node: Any) -> int:
    return int(node._sequence_nr())


@lru_cache(maxsize=1024)
def _saved_fields(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def saved_tensors_of(node: Any) -> dict[str, list[Tensor]]:
    """What a node still keeps for backward, by field. A field that a hook packed is empty."""
    found: dict[str, list[Tensor]] = {}
    for field in _saved_fields(type(node)):  # type: ignore[arg-type]
        name = field.removeprefix("_raw_saved_")
        try:
            raw = getattr(node, field)
            raws = raw if isinstance(raw, tuple) else (raw,)
            if any(item is not None and item.unpack_hook is not None for item in raws):
                found[name] = []
                continue
            saved = getattr(
                node,
                "saved_tensors"
                if name == "tensors" and isinstance(node, PythonNode)
                else f"_saved_{name}",
            )
        except RuntimeError:
            continue  # A backward has freed it, or an op has overwritten it.
        items = saved if isinstance(saved, tuple) else (saved,)
        if tensors := [item for item in items if item is not None]:
            found[name] = tensors
    return found


def unobserved() -> AbstractContextManager[object]:
    """Hides gradwire's own ops from dispatch modes, such as a record that is still open."""
    return _disable_current_modes() if mode_count() else _NOTHING


def outside_inference() -> AbstractContextManager[object]:
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NOTHING


class building_graph:
    """Lets ops make their autograd nodes, with no casts, whatever the caller has turned on."""

    def __enter__(self) -> None:
        self._grad_was_enabled = torch.is_grad_enabled()
        self._guards = [outside_inference(), without_autocast() if autocasts() else _NOTHING]
        for guard in self._guards:
            guard.__enter__()
        _set_grad_enabled(True)

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
        _set_grad_enabled(self._grad_was_enabled)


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


def without_function_modes() -> AbstractContextManager[object]:
    guard: AbstractContextManager[object] = _private.DisableTorchFunction()
    return guard


def is_native_node(node_type: type) -> bool:
    """Whether torch generated this class of node from its table of derivatives."""
    return getattr(_private._functions, node_type.__name__, None) is node_type


def module_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], set[str]]:
    """A module's own tables of parameters and of buffers, and its non-persistent buffers' names."""
    return module._parameters, module._buffers, module._non_persistent_buffers_set


def backward_hooks(owner: torch.nn.Module | torch.Tensor | None) -> list[Any]:
    """The backward hooks on a module or a leaf; for None, those on every module."""
    found: list[Any]
    if owner is None:
        hooks = torch.nn.modules.module
        found = [hooks._global_backward_hooks, hooks._global_backward_pre_hooks]
    elif isinstance(owner, torch.Tensor):
        found = [owner._backward_hooks, owner._post_accumulate_grad_hooks]
    else:
        found = [owner._backward_hooks, owner._backward_pre_hooks]
    return [getattr(hook, "hook", hook) for table in found for hook in (table or {}).values()]


def same_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors are views of one storage."""
    return bool(_private._is_alias_of(first, second))


def size_expression(size: Any) -> Any:
    """The sympy expression of a symbolic size; an int stays one."""
    return size if isinstance(size, int) else size.node.expr


def size_guards(tensors: Sequence[Any]) -> list[Any]:
    """The conditions on these fake tensors' sizes that their trace relied on, in sympy."""
    sizes = (size for tensor in tensors for size in tensor.shape if not isinstance(size, int))
    size = next(sizes, None)
    if size is None:
        return []
    environment = size.node.shape_env
    return [environment.replace(guard.expr) for guard in environment.guards]


def is_op(function: Any) -> bool:
    return isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def op_name(target: Any) -> str:
    """A name such as "aten::add.Tensor" for what a node of an exported graph calls."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target.name())
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order::{target.name()}"
    return getattr(target, "__qualname__", None) or repr(target)


def without_out(op: Any) -> Any:
    """For an overload with one `out=` argument, the one that returns a new tensor; else None."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        arguments = overload._schema.arguments
        return [(each.name, str(each.type)) for each in arguments if not each.is_out]

    if [each.name for each in op._schema.arguments if each.is_out] != ["out"]:
        return None
    others = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    plain = (other for other in others if not other._schema.is_mutable)
    return next((other for other in plain if inputs(other) == inputs(op)), None)


class OpEffects(NamedTuple):
    writes: list[Any]  # The arguments that it changes,
    views: list[Any]  # and those whose memory its results may share.
    returns: bool
    returns_self: bool  # Its result is its first argument, with the same shape.
    random: bool


def op_effects(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OpEffects:
    """What an overload's schema says that a call of it does."""
    schema = op._schema
    given = {**dict(zip((each.name for each in schema.arguments), args, strict=False)), **kwargs}
    marked = [each for each in schema.arguments if each.alias_info and each.name in given]
    writes = [given[each.name] for each in marked if each.alias_info.is_write]
    in_place = bool(writes) and writes[0] is args[0] and len(schema.returns) == 1
    return OpEffects(
        writes,
        [given[each.name] for each in marked],
        bool(schema.returns),
        in_place and bool(schema.returns[0].alias_info) and torch.Tag.inplace_view not in op.tags,
        torch.Tag.nondeterministic_seeded in op.tags,
    )


def loads_itself(module: torch.nn.Module) -> bool:
    """Whether `load_state_dict` runs code of this module's, beyond what torch.nn's layers have."""
    kind = type(module)
    methods = kind._load_from_state_dict, kind.load_state_dict, kind.set_extra_state
    return bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks) or any(
        not method.__module__.startswith("torch.nn.modules.") for method in methods
    )


def has_own_state_dict(optimizer: torch.optim.Optimizer) -> bool:
    """Whether an optimizer overrides `state_dict`, or has hooks on saving or loading it."""
    return type(optimizer).state_dict is not torch.optim.Optimizer.state_dict or any(
        hooks
        for name, hooks in vars(optimizer).items()
        if name.startswith("_optimizer_") and "state_dict" in name
    )


def has_unscaled(scaler: torch.amp.GradScaler) -> bool:
    """Whether `unscale_` has run for an optimizer that has not stepped yet."""
    states = scaler._per_optimizer_states.values() if scaler.is_enabled() else ()
    return any(state["stage"].name == "UNSCALED" for state in states)


def device_type_of(scaler: torch.amp.GradScaler) -> str:
    return scaler._device


# Remote tensors.

make_wrapper = Tensor._make_wrapper_subclass
NO_TORCH_FUNCTION = _private._disabled_torch_function_impl


def schema_of(op: Any) -> Any:
    return op._schema


def allow_foreach(tensor_class: type) -> None:
    """Optimizers and clipping pick foreach kernels only for the classes in these lists."""
    from torch.optim import optimizer
    from torch.utils import _foreach_utils

    lists: list[list[Any]] = [
        optimizer._foreach_supported_types,
        _foreach_utils._foreach_supported_types,
    ]
    for each in lists:
        each.append(tensor_class)


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def sparse_values(tensor: Tensor) -> Tensor:
    """Of a COO tensor, coalesced or not. They share its memory."""
    return tensor._values()


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """Its own table, with a child that has two names under both."""
    return module._modules


def is_wanted(node: Any) -> bool:
    """Whether the running pass needs the gradient that reaches a leaf's node."""
    try:
        return bool(will_execute(node))
    except RuntimeError:
        return True  # It refuses to answer exactly for the leaves given to `autograd.grad`.


def run_grad(
    roots: Sequence[Any], gradients: Sequence[Tensor], keep: bool, inputs: Sequence[Any]
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad` for checked arguments."""
    return _run_engine(
        tuple(roots),
        tuple(gradients),
        keep,
        False,
        tuple(inputs),
        allow_unreachable=True,
        accumulate_grad=False,
    )


def loads_strictly() -> bool:
    """The `strict` of the running `load_state_dict`, which tells each module True regardless."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is torch.nn.Module.load_state_dict.__code__:
            return bool(frame.f_locals["strict"])
    return True


def _called_from(*packages: str) -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__", "").startswith(packages) for frame, _ in frames)


def in_data_parallel_setup() -> bool:
    """Whether DistributedDataParallel or FSDP is among the callers. Neither has a hook for it."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    return _called_from("torch.nn.parallel.distributed", "torch.distributed.fsdp")


def in_jit_setup() -> bool:
    return _called_from("torch.jit._trace")


def is_dispatched(name: str) -> bool:
    """False for the overloads that only TorchScript has."""
    return bool(_private._dispatch_has_kernel(name))


def wrap_step(optimizer_class: type[Any], wrap: Callable[[Any], Any]) -> None:
    """Wraps a class's own `step`, inside the wrapper that runs an optimizer's step hooks."""
    step = vars(optimizer_class)["step"]
    hooks = torch.optim.Optimizer.profile_hook_step
    if step.__code__ is hooks(wrap).__code__:
        optimizer_class.step = hooks(wrap(step.__wrapped__))
        optimizer_class.step.hooked = True
    else:
        optimizer_class.step = wrap(step)
