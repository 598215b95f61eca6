"""An autograd node's fields, and the hooks of a leaf."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from torch import Tensor

from gradwire._torch.lookup import private

AccumulateGrad = private("_functions.AccumulateGrad", "graphs")
PythonNode = private("_FunctionBase", "graphs")
NODE_CLASS = "_backward_cls"  # What `Function.apply` looks up before it turns autograd off.

# A native node has an attribute for each thing that it keeps, and for a tensor also a raw one.
SAVED_PREFIX, RAW_SAVED_PREFIX = "_saved_", "_raw_saved_"

_native_nodes = private("_functions", "graphs")


def delayed_error(tensor: Tensor) -> Any:
    """A tensor whose node, like a custom C++ Function's, has no Python type of its own."""
    return _native_nodes.DelayedError("", 1)(tensor)


def is_native_node(node_type: type) -> bool:
    """Whether torch generated this class of node from its table of derivatives."""
    return getattr(_native_nodes, node_type.__name__, None) is node_type


def outputs_of(node: Any) -> Any:
    """The shape and dtype of each of a node's outputs."""
    return node._input_metadata


def sequence_of(node: Any) -> int:
    return int(node._sequence_nr())


def _raw_fields(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith(RAW_SAVED_PREFIX)]


raw_fields_of: Callable[[type], list[str]] = lru_cache(maxsize=1024)(_raw_fields)


def saved_tensors_of(node: Any) -> dict[str, list[Tensor]]:
    """What a node still keeps for backward, by field. A field that a hook packed is empty."""
    found: dict[str, list[Tensor]] = {}
    for field in raw_fields_of(type(node)):
        name = field.removeprefix(RAW_SAVED_PREFIX)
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
                else SAVED_PREFIX + name,
            )
        except RuntimeError:
            continue  # A backward has freed it, or an op has overwritten it.
        items = saved if isinstance(saved, tuple) else (saved,)
        if tensors := [item for item in items if item is not None]:
            found[name] = tensors
    return found


def saved_field(node: Any, name: str) -> Any:
    return getattr(node, SAVED_PREFIX + name)


def raw_saved_of(node: Any) -> list[Any]:
    """The objects that hold a node's saved tensors, each with its `unpack_hook`."""
    found: list[Any] = []
    for field in raw_fields_of(type(node)):
        raw = getattr(node, field)
        found += raw if isinstance(raw, tuple) else (raw,)
    return [raw for raw in found if raw is not None]


def function_of(node: Any) -> Any:
    """The custom Function that made a node, or None."""
    return getattr(node, "_forward_cls", None)


def is_compiled_node(node: Any) -> bool:
    return hasattr(function_of(node), "_aot_id")


def leaf_hooks(leaf: Tensor) -> Mapping[Any, Any]:
    """The hooks that see a leaf's gradient before it is accumulated, by their keys."""
    return leaf._backward_hooks or {}


def set_leaf_hooks(leaf: Tensor, hooks: Mapping[Any, Any] | None) -> None:
    leaf._backward_hooks = hooks  # type: ignore[assignment]


def post_accumulate_hooks(leaf: Tensor) -> Mapping[Any, Any]:
    return leaf._post_accumulate_grad_hooks or {}
