"""Replaces the unpack hook of a saved tensor, for which torch has no call.

A hook may answer only once, as one does that pops from a store or deletes a file. So when `dumps`
asks in the backward's place, the saved tensor has to keep the answer. As in `node_layout`, the
hook's place is found by experiment. It is written only if it holds the very hook that torch
reports.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from gradwire import _torch
from gradwire._torch import copy_slices, node_layout
from gradwire._torch.node_layout import WORD, try_words
from gradwire.errors import GraphError

_SEARCHED_WORDS = 16
_LARGEST_NODE = 4096
_hook_places: dict[type, tuple[int, ...] | None] = {}


def _word(address: int) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(address)


def _probe_leaf() -> torch.Tensor:
    return torch.zeros(2, device=_torch.CPU, requires_grad=True)


def _saved_variable(saved: Any) -> int:
    """pybind11 keeps the address of the C++ object first in the Python one."""
    return _word(id(saved) + object.__basicsize__).value


@cache
def _hook_offsets() -> tuple[int, int, int]:
    """Of the hooks in a SavedVariable, and of the unpack hook in those; and their vtable."""
    packing = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.clone)
    with _torch.unobserved(), _torch.building_graph(), packing:
        probe: Any = _probe_leaf().sin()
    saved = probe.grad_fn._raw_saved_self
    for index, hooks in enumerate(try_words(_saved_variable(saved), _SEARCHED_WORDS)):
        words = try_words(hooks, 4)
        if words[1:] == [id(torch.Tensor.detach), id(torch.Tensor.clone), id(saved.data)]:
            return index * WORD, 2 * WORD, words[0]
    raise GraphError(
        f"gradwire cannot find the hooks of saved tensors in torch {torch.__version__}"
    )


def wrap_unpack_hook(saved: Any, wrap: Callable[[Any], Any]) -> None:
    """`saved` is one of a node's raw saved tensors, and has a hook."""
    in_variable, in_hooks, vtable = _hook_offsets()
    hook = saved.unpack_hook
    wrapped = wrap(hook)
    hooks = _word(_saved_variable(saved) + in_variable).value
    if not hooks or _word(hooks).value != vtable or _word(hooks + in_hooks).value != id(hook):
        raise GraphError("the unpack hook of a tensor that it saved is not where it was expected")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(wrapped))
    _word(hooks + in_hooks).value = id(wrapped)
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(hook))


def _find_hook_places(node: Any) -> tuple[int, ...] | None:
    places = []
    for field in _torch.raw_fields_of(type(node)):
        saved = getattr(node, field)
        # Only an object that refers into the node is the same each time. A list's are elsewhere.
        if saved is None or isinstance(saved, tuple) or saved is not getattr(node, field):
            return None
        places.append(_saved_variable(saved) - node_layout.address_of(node) + _hook_offsets()[0])
    return tuple(places) if all(0 < place < _LARGEST_NODE for place in places) else None


def hook_places(node: Any) -> tuple[int, ...] | None:
    """Where nodes of this one's class point to the hooks of their saved tensors, if that is
    fixed."""
    if type(node) not in _hook_places:
        try:
            places = _find_hook_places(node) if _torch.is_native_node(type(node)) else None
        except (GraphError, RuntimeError):
            places = None  # The experiment failed, or a backward has freed a list.
        _hook_places[type(node)] = places
    return _hook_places[type(node)]


def raw_saved_tensors(node: Any) -> list[Any]:
    """Those that Python can reach. For an in-place op on a view, they are another node's."""
    while type(node) is copy_slices.CopySlices:
        node = copy_slices.inner_node(node)
    return [] if node is None else _torch.raw_saved_of(node)
