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
from gradwire._torch.node_layout import WORD, try_words, word_at
from gradwire.errors import GraphError

_SEARCHED_WORDS = 16
_LARGEST_NODE = 4096
_hook_places: dict[type, tuple[int, ...] | None] = {}


def _saved_variable(saved: Any) -> int:
    """The address of the C++ SavedVariable, which pybind11 keeps first in the Python object."""
    return word_at(id(saved) + object.__basicsize__)


@cache
def _hook_offsets() -> tuple[int, int, int]:
    """The offset of the hooks in a SavedVariable, that of the unpack hook in them, and their
    vtable.
    """
    packing = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.clone)
    with _torch.unobserved(), _torch.building_graph(), packing:
        probe: Any = torch.zeros(2, device=_torch.CPU, requires_grad=True).sin()
    saved = probe.grad_fn._raw_saved_self
    for index, hooks in enumerate(try_words(_saved_variable(saved), _SEARCHED_WORDS)):
        words = try_words(hooks, 4)
        if words[1:] == [id(torch.Tensor.detach), id(torch.Tensor.clone), id(saved.data)]:
            return index * WORD, 2 * WORD, words[0]
    raise GraphError(
        f"gradwire cannot find the hooks of saved tensors in torch {torch.__version__}"
    )


def wrap_unpack_hook(saved: Any, wrap: Callable[[Any], Any]) -> None:
    """Replaces the unpack hook of a node's raw saved tensor with `wrap(hook)`."""
    in_variable, in_hooks, vtable = _hook_offsets()
    hook = saved.unpack_hook
    wrapped = wrap(hook)
    hooks = word_at(_saved_variable(saved) + in_variable)
    if not hooks or word_at(hooks) != vtable or word_at(hooks + in_hooks) != id(hook):
        raise GraphError("the unpack hook of a tensor that it saved is not where it was expected")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(wrapped))
    ctypes.c_uint64.from_address(hooks + in_hooks).value = id(wrapped)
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
    """The offsets in a node of the pointers to its saved tensors' hooks.

    It returns None if they are not the same for every node of that class.
    """
    if type(node) not in _hook_places:
        try:
            places = _find_hook_places(node) if _torch.is_native_node(type(node)) else None
        except (GraphError, RuntimeError):
            places = None  # The experiment failed, or a backward has freed a list.
        _hook_places[type(node)] = places
    return _hook_places[type(node)]


def raw_saved_tensors(node: Any) -> list[Any]:
    """A node's raw saved tensors. For an in-place op on a view, those of its inner node."""
    while type(node) is copy_slices.CopySlices:
        node = copy_slices.inner_node(node)
    return [] if node is None else _torch.raw_saved_of(node)
