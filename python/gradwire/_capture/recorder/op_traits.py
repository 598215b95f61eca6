"""What the C recorder needs to know about each overload. See csrc/binding/recorder."""

import re
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._capture.node_table import saves_result
from gradwire._contract import OpTraits, Substitute, SubstituteOp
from gradwire._format import masks
from gradwire._objects.walking import tensors_in
from gradwire._replay.checks import last_offset
from gradwire._replay.ops import UNINITIALISED, by_name, is_allowed, quickest_call, takes_keyword
from gradwire._torch import activation_checkpoints, redispatching
from gradwire.errors import GraphError

_DATA_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These take only the shape of their first argument, or overwrite it.
_IGNORING_VALUES = re.compile(
    r"aten::(new_\w+|\w+_like|(index_)?(copy|fill|put)_|zero_|masked_fill_)"
)
# Their results leave out elements, even where they are no smaller than their arguments.
_LOOKUPS = re.compile(
    r"aten::((_unsafe_(masked_)?)?index|index_select|gather|take|masked_select|embedding"
    r"|_embedding_bag(_forward_only)?|grid_sampler_[23]d|new_\w+|\w+_like)"
)
_MASKS = re.compile(
    r"aten::(where|(slice|select|diagonal)_scatter"
    r"|(masked_(fill|scatter)|index_(fill|copy|put)|put|scatter|tril|triu)_?)"
)
_MIXES = re.compile(r"aten::(add|mul|lerp)_?")
SELECTING = ("aten::index.Tensor", "aten::masked_select")


def written_tensors(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that one call of an op writes to."""
    written = _torch.written_arguments(overload)
    arguments = by_name(overload, args, kwargs) if written else {}
    if "running_mean" in written.values() and arguments.get("training") is False:
        return []
    return list(tensors_in([arguments[name] for name in written.values()]))


@cache
def returns_views(overload: Any) -> bool:
    """Whether an op's results may lie in its first argument's memory, which it leaves alone."""
    aliases = any(result.alias_info for result in _torch.schema_of(overload).returns)
    is_view = aliases and not _torch.written_arguments(overload)
    return is_view or overload.name() == "aten::_unsafe_view"


def reads_data(overload: Any) -> bool:
    """Whether an op gives Python, or a shape, the values of its arguments."""
    return bool(_DATA_TAGS.intersection(overload.tags))


def draws_nothing(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    arguments = by_name(overload, args, kwargs)
    return 0 in map(arguments.get, ("dropout_p", "dropout", "train", "training"))


def _store_draws(
    overload: Any, tracing: bool, args: Any, kwargs: Any, result: Any
) -> SubstituteOp | None:
    """Draws differ between devices and versions, so they travel, and no generator state does."""
    name = overload.name()
    if draws_nothing(overload, args, kwargs):
        kwargs = {key: item for key, item in kwargs.items() if key != "generator"}
        return SubstituteOp(name, args, kwargs)
    if tracing:
        raise GraphError(f"it draws random numbers ({name})")
    if activation_checkpoints.will_draw_anew(by_name(overload, args, kwargs).get("generator")):
        raise GraphError("a checkpoint will draw other random numbers when it recomputes")
    if name == "aten::native_dropout":
        packed = masks.pack(result[1])
        return SubstituteOp("gw::dropout", (args[0], args[1], packed), {}, (packed,))
    is_mask = name.startswith("aten::bernoulli")
    written = _torch.written_arguments(overload)
    if not written and is_mask:
        packed = masks.pack(result)
        geometry = result.shape, result.stride(), result.dtype
        return SubstituteOp("gw::mask", (packed, *geometry), {}, (packed,))
    if not written:
        return None
    if list(written) != [0]:
        raise GraphError(f"it runs {name}, whose draws cannot be stored")
    draw = masks.pack(result) if is_mask else result.detach().clone()
    return SubstituteOp("gw::fill_mask" if is_mask else "aten::copy_", (args[0], draw), {}, (draw,))


def _relative_offset(tracing: bool, args: Any, _: object, result: Tensor) -> SubstituteOp:
    """An input travels without the rest of its storage, so offsets into that mean nothing."""
    tensor = args[0]
    offset = result.storage_offset() - tensor.storage_offset()
    last = last_offset(tensor.shape, tensor.stride())
    inside = offset >= 0 and offset + last_offset(result.shape, result.stride()) <= last
    if result.numel() and not (inside and (tracing or last < tensor.numel())):
        raise GraphError("as_strided reaches memory outside of its input")
    return SubstituteOp("gw::as_strided", (tensor, args[1], args[2], offset), {})


def _unless_on_view(args: tuple[Any, ...], kwargs: dict[str, Any], _: object) -> SubstituteOp:
    """On a view, `as_strided_` may reach the rest of the base, which no reader allows."""
    if _torch.base_of(args[0]) is not args[0]:
        raise GraphError("as_strided_ was called on a view")
    return SubstituteOp("aten::as_strided_", args, kwargs)


def _explicit_dtype(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> SubstituteOp:
    """The reader may have another default dtype."""
    return SubstituteOp(name, args, {**kwargs, "dtype": result.dtype})


def _unless_recomputed(name: str, args: Any, kwargs: dict[str, Any], _: object) -> SubstituteOp:
    is_recomputed = activation_checkpoints.pending_recomputation() is not None
    if is_recomputed and redispatching.loses_autocast(name):
        raise GraphError(f"a checkpoint will recompute {name} in another precision")
    return SubstituteOp(name, args, kwargs)


def _store_out(args: tuple[Any, ...], _: object, result: Tensor) -> SubstituteOp:
    """No message may run an `out=` overload. None has a derivative, so its result will do."""
    return SubstituteOp("aten::copy_", (args[0], result.detach().clone()), {})


def _writes_only_out(overload: Any) -> bool:
    arguments = _torch.schema_of(overload).arguments
    written = [arguments[position] for position in _torch.written_arguments(overload)]
    described = [(item.name, item.is_out, str(item.type)) for item in written]
    return overload.namespace == "aten" and described == [("out", True, "Tensor")]


def filling_flags(overload: Any, is_view: bool) -> int:
    schema, draws = _torch.schema_of(overload), torch.Tag.nondeterministic_seeded in overload.tags
    draws_in_place = draws and 0 in _torch.written_arguments(overload)
    ignores_values = is_view or draws_in_place or _IGNORING_VALUES.fullmatch(schema.name)
    flags = _C.TRAIT_IGNORES_VALUES if ignores_values and schema.arguments else 0
    return flags | (_C.TRAIT_ALLOCATES if overload.name() in UNINITIALISED else 0)


def _substitute(overload: Any, tracing: bool) -> Substitute | None:
    arguments = _torch.schema_of(overload).arguments
    if torch.Tag.nondeterministic_seeded in overload.tags:
        return partial(_store_draws, overload, tracing)
    if overload.name() == "aten::as_strided":
        return partial(_relative_offset, tracing)
    if overload.name() == "aten::as_strided_" and not tracing:
        return _unless_on_view
    if overload.name() in redispatching.AUTOCAST_INSIDE:
        return partial(_unless_recomputed, overload.name())
    is_factory = not any("Tensor" in str(argument.type) for argument in arguments)
    if is_factory and takes_keyword(overload, "dtype"):
        return partial(_explicit_dtype, overload.name())
    return None


@cache
def traits(overload: Any, tracing: bool) -> OpTraits:
    name = overload.name()
    schema = _torch.schema_of(overload)
    if schema is None:
        # A higher-order op, such as torch.cond.
        return OpTraits(overload, name, _C.TRAIT_INVALIDATES)
    written = {} if name == "aten::record_stream" else _torch.written_arguments(overload)
    is_view = not written and any(result.alias_info for result in schema.returns)
    is_simple = overload.namespace == "aten" and (is_view or torch.Tag.pointwise in overload.tags)
    function = quickest_call(overload) if is_simple else partial(redispatching.run, overload)
    flags = _C.TRAIT_READS_DATA if reads_data(overload) else 0
    flags |= _C.TRAIT_SELECTS if name in SELECTING else 0
    # Collectives write to their arguments without saying so.
    changes = bool(written) or schema.name.endswith("_")
    if not changes and not any("Tensor" in str(result.type) for result in schema.returns):
        return OpTraits(function, name, flags | _C.TRAIT_OPAQUE)
    if not tracing and _writes_only_out(overload):
        flags = _C.TRAIT_WRITES_OUT | _C.TRAIT_IGNORES_VALUES
        return OpTraits(function, name, flags, written=1, substitute=_store_out)
    # A backward cannot do without its custom ops, so its reader has to allow them.
    is_custom = overload.namespace != "aten" and not changes
    if not (is_allowed(name) or (tracing and is_custom)):
        flags = _C.TRAIT_INVALIDATES if changes or is_view or tracing else _C.TRAIT_OPAQUE
        return OpTraits(function, name, flags)
    flags |= (_C.TRAIT_VIEW if is_view else 0) | (_C.TRAIT_DETACH if name == "aten::detach" else 0)
    flags |= _C.TRAIT_SAVES_RESULT if saves_result(name) else 0
    flags |= 0 if tracing else filling_flags(overload, is_view)
    flags |= _C.TRAIT_LOOKS_UP if _LOOKUPS.fullmatch(schema.name) else 0
    flags |= _C.TRAIT_MASKS if _MASKS.fullmatch(schema.name) else 0
    flags |= _C.TRAIT_MIXES if _MIXES.fullmatch(schema.name) else 0
    flags |= _C.TRAIT_POINTWISE if is_simple and not is_view else 0
    training = -1
    if written and all(argument in _torch.STATISTICS for argument in written.values()):
        flags |= _C.TRAIT_STATISTICS
        names = [argument.name for argument in schema.arguments]
        training = names.index("training") if "training" in names else -1
    mask = sum(1 << position for position in written)
    return OpTraits(function, name, flags, mask, training, _substitute(overload, tracing))
