"""ATen's operators: their schemas, their kernels and their names."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gradwire._torch.lookup import private

DETACH = torch.ops.aten.detach.default

is_dispatched = private("_dispatch_has_kernel", "remote tensors")
"""False for the overloads that only TorchScript has."""
has_autocast_rule = private("_dispatch_has_kernel_for_dispatch_key", "recording")
dispatch_key_for_device = private("_dispatch_key_for_device", "map_location")
_has_computed_kernel = private("_dispatch_has_computed_kernel_for_dispatch_key", "map_location")
_has_own_kernel = private("_dispatch_has_kernel_for_dispatch_key", "offload")
_convolution_backend = private("_select_conv_backend", "offload")
_convolution_format = private("_conv_determine_backend_memory_format", "offload")
suggest_format = private("torch._prims_common:suggest_memory_format", "offload")
_COMPOSITE_KEY = private("DispatchKey.CompositeImplicitAutograd", "offload")


def schema_of(op: Any) -> Any:
    """An overload's schema, or None for anything else, such as a higher-order op."""
    return getattr(op, "_schema", None)


# These update running statistics, and their schemas do not say so.
_UNDECLARED_WRITERS = {
    "aten::batch_norm_gather_stats",
    "aten::batch_norm_gather_stats_with_counts",
    "aten::batch_norm_update_stats",
    "aten::cudnn_batch_norm",
    "aten::miopen_batch_norm",
    "aten::native_batch_norm",
}
STATISTICS = ("running_mean", "running_var")


@functools.cache
def written_arguments(overload: Any) -> dict[int, str]:
    """The positions and names of the arguments that an op may write to."""
    undeclared = STATISTICS if overload.name() in _UNDECLARED_WRITERS else ()
    return {
        position: argument.name
        for position, argument in enumerate(overload._schema.arguments)
        if argument.name in undeclared or (argument.alias_info and argument.alias_info.is_write)
    }


def bare_call(overload: Any) -> Callable[..., Any]:
    """The overload without the Python around it."""
    function: Callable[..., Any] = overload._op
    return function


def overloads_named(name: str) -> list[Any]:
    """All overloads of an op such as "aten::add_", if there is one."""
    namespace, _, op = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), op, None)
    return [] if packet is None else [getattr(packet, each) for each in packet.overloads()]


def qualified_name(op: Any) -> str | None:
    """The name of an overload, a packet of overloads or a `torch.library.custom_op`."""
    names = (getattr(op, each, "") for each in ("_name", "_qualified_op_name", "_qualname"))
    return next((name for name in names if "::" in name), None)


def has_kernel(op: str, device_type: str) -> bool:
    """Whether an op runs on this kind of device, for dense tensors or for sparse ones."""
    key = dispatch_key_for_device(device_type)
    keys = [key, f"Sparse{key}", f"SparseCsr{key}"] if key in ("CPU", "CUDA") else [key]
    return any(_has_computed_kernel(op, item) for item in keys)


def composite_kernel(overload: Any) -> Callable[..., Any] | None:
    """For an op that the CPU runs only as other ops, the kernel that calls those.

    `decompose` would prefer the versions in Python, which are for tracing and round otherwise.
    """
    name, key = overload.name(), _COMPOSITE_KEY
    if not _has_own_kernel(name, key) or _has_own_kernel(name, "CPU"):
        return None
    return functools.partial(overload._op_dk, key)


def convolution_format(arguments: Mapping[str, Any]) -> torch.memory_format:
    """The memory format of a convolution's results or gradients, from its named arguments."""
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    tensors = arguments["input"], arguments["weight"]
    backend = _convolution_backend(*tensors, arguments.get("bias"), *map(arguments.get, names))
    found: torch.memory_format = _convolution_format(*tensors, backend)
    return found


def is_op(function: Any) -> bool:
    return isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def op_name(target: Any) -> str:
    """A name such as "aten::add.Tensor" for what a node of an exported graph calls."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target.name())
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order::{target.name()}"
    return getattr(target, "__qualname__", None) or repr(target)


def twins_of(overload: Any, name: str | None = None, ignoring: str = "") -> list[Any]:
    """The overloads that take the same arguments as this one, apart from the one called `ignoring`.

    They are overloads of the op called `name`, or by default of the same op.
    """

    def signature(op: Any) -> list[tuple[str, str]]:
        return [(arg.name, str(arg.type)) for arg in op._schema.arguments if arg.name != ignoring]

    candidates = overloads_named(name or overload._schema.name)
    return [other for other in candidates if signature(other) == signature(overload)]


def without_out(op: Any) -> Any:
    """For an overload with one `out=` argument, the one that returns a new tensor; else None."""
    if [each.name for each in op._schema.arguments if each.is_out] != ["out"]:
        return None
    return next((twin for twin in twins_of(op, None, "out") if not twin._schema.is_mutable), None)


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
