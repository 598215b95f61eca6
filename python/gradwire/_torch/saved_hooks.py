"""Replaces the unpack hook of a saved tensor, for which torch has no call.

A hook may answer only once, as one does that pops from a store or deletes a file. So when `dumps`
asks in the backward's place, the saved tensor has to keep the answer. As in `node_layout`, the
hook's place is found by experiment. It is written only if it holds the very hook that torch
reports.
"""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from gradwire import _torch
from gradwire._torch import node_layout
from gradwire._torch.lookup import private
from gradwire._torch.node_layout import WORD, try_words
from gradwire.errors import GraphError

_CopySlices = private("_functions.CopySlices", "graphs")
_SEARCHED_WORDS = 16
_NODE_WORDS = 128
# torch::autograd::functionToPyObject, for each kind of pointer that torch has kept its nodes in.
_TO_PYTHON = (
    "_ZN5torch8autograd18functionToPyObjectERKN3c1013intrusive_ptrINS0_4NodeENS1_6detail34"
    "intrusive_target_default_null_typeIS3_EEEE",
    "_ZN5torch8autograd18functionToPyObjectERKSt10shared_ptrINS0_4NodeEE",
    "_ZN5torch8autograd18functionToPyObjectERKNSt3__110shared_ptrINS0_4NodeEEE",
)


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


def _address_of(node: Any) -> int:
    return _word(id(node) + node_layout.calibrate().node_in_native).value


def _copy_slices_probe() -> Any:
    probe = _probe_leaf().clone()
    probe[0].sin_()
    return probe.grad_fn


@cache
def _inner_node_access() -> tuple[int, Callable[[int], Any]] | None:
    """Where a CopySlices points to its op's node, and what makes a Python object of that."""
    with _torch.unobserved(), _torch.building_graph():
        # In one probe, unused bytes could hold such a pointer by chance.
        probes, plain = [_copy_slices_probe() for _ in range(8)], _probe_leaf().sin()
    vtable = try_words(_address_of(plain.grad_fn), 1)
    columns = zip(*(try_words(_address_of(node), _NODE_WORDS) for node in probes), strict=True)
    folder, name = os.path.split(os.fsdecode(_torch.LIBRARY_PATH))
    for index, words in enumerate(columns):
        if len(set(words)) == len(words) and all(try_words(word, 1) == vtable for word in words):
            for symbol in _TO_PYTHON:
                with suppress(AttributeError, OSError):
                    library = ctypes.PyDLL(os.path.join(folder, name.replace("_cpu", "_python")))
                    to_python = library[symbol]
                    to_python.argtypes, to_python.restype = [ctypes.c_void_p], ctypes.py_object
                    return index * WORD, to_python
    return None


def raw_saved_tensors(node: Any) -> list[Any]:
    """Those that Python can reach. For an in-place op on a view, they are another node's."""
    while type(node) is _CopySlices and (access := _inner_node_access()) is not None:
        node = access[1](_address_of(node) + access[0])
    return [] if node is None else _torch.raw_saved_of(node)
