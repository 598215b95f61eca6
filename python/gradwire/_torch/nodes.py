"""An autograd node's fields, and the hooks of a leaf."""

from collections.abc import Callable, Mapping
from contextlib import suppress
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


def _items_of(node: Any, field: str) -> list[Any]:
    """What a field holds as a list, without None. It may hold one item or a tuple of them."""
    value = getattr(node, field)
    return [item for item in (value if isinstance(value, tuple) else (value,)) if item is not None]


def saved_tensors_of(node: Any) -> dict[str, list[Tensor]]:
    """What a node still keeps for backward, by field. A field that a hook packed is empty."""
    found: dict[str, list[Tensor]] = {}
    for raw_field in raw_fields_of(type(node)):
        name = raw_field.removeprefix(RAW_SAVED_PREFIX)
        field = "saved_tensors" if isinstance(node, PythonNode) else SAVED_PREFIX + name
        with suppress(RuntimeError):  # A backward has freed it, or an op has overwritten it.
            if any(raw.unpack_hook is not None for raw in _items_of(node, raw_field)):
                found[name] = []
            elif tensors := _items_of(node, field):
                found[name] = tensors
    return found


def saved_field(node: Any, name: str) -> Any:
    return getattr(node, SAVED_PREFIX + name)


def raw_saved_of(node: Any) -> list[Any]:
    """The objects that hold a node's saved tensors, each with its `unpack_hook`."""
    return [raw for field in raw_fields_of(type(node)) for raw in _items_of(node, field)]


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
