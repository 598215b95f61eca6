"""Looks into a CopySlices, the node that an in-place op on a view gives to the view's base.

It holds the op's own node, and where the view lies in the base. Python can ask for neither. As in
`node_layout`, their places are found by experiment, and are only read. If the experiment fails,
the functions here answer None.
"""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch

from gradwire import _torch
from gradwire._torch.lookup import private
from gradwire._torch.node_layout import WORD, address_of, try_words

CopySlices = private("_functions.CopySlices", "graphs")
_NODE_WORDS = 128
# An at::TensorGeometry has a std::vector each of sizes and strides, an offset, and two more words.
_GEOMETRY_WORDS = 9
# Before the inner node come the geometries of the base and the view, and a function or null.
_FIELD_WORDS = 2 * _GEOMETRY_WORDS + 1
# torch::autograd::functionToPyObject, for each kind of pointer that torch has kept its nodes in.
_TO_PYTHON = (
    "_ZN5torch8autograd18functionToPyObjectERKN3c1013intrusive_ptrINS0_4NodeENS1_6detail34"
    "intrusive_target_default_null_typeIS3_EEEE",
    "_ZN5torch8autograd18functionToPyObjectERKSt10shared_ptrINS0_4NodeEE",
    "_ZN5torch8autograd18functionToPyObjectERKNSt3__110shared_ptrINS0_4NodeEEE",
)


class Geometry(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def _probe() -> tuple[Any, tuple[Geometry, ...]]:
    leaf = torch.zeros((), device=_torch.CPU, requires_grad=True)
    base = torch.zeros(200, device=_torch.CPU).as_strided((3, 5, 7), (1, 21, 3), 11).detach()
    view = base.copy_(leaf)[1, 2:, ::2].sin_()
    return base.grad_fn, tuple(
        Geometry(tuple(item.shape), item.stride(), int(item.storage_offset()))
        for item in (base, view)
    )


@cache
def _inner_access() -> tuple[int, Callable[[int], Any]] | None:
    """The offset of the inner node in a CopySlices, and the function that wraps it for Python."""
    with _torch.unobserved(), _torch.building_graph():
        # In one probe, unused bytes could hold such a pointer by chance.
        probes = [_probe()[0] for _ in range(8)]
        plain = torch.zeros((), device=_torch.CPU, requires_grad=True).sin()
    vtable = try_words(address_of(plain.grad_fn), 1)
    columns = zip(*(try_words(address_of(node), _NODE_WORDS) for node in probes), strict=True)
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


def inner_node(node: Any) -> Any:
    """The node of the op itself. None once a backward has freed it."""
    access = _inner_access()
    return None if access is None else access[1](address_of(node) + access[0])


def _words(address: int, count: int) -> list[int]:
    return (ctypes.c_int64 * count).from_address(address)[:] if count else []


def _read_geometries(
    address: int, read: Callable[[int, int], list[int]]
) -> tuple[Geometry, Geometry] | None:
    def vector(start: int, end: int) -> tuple[int, ...]:
        count = (end - start) // WORD
        return tuple(read(start, count)) if 0 <= count <= _NODE_WORDS else (-1,)

    def geometry(words: list[int]) -> Geometry:
        return Geometry(vector(*words[0:2]), vector(*words[3:5]), words[6])

    fields = read(address, _FIELD_WORDS)
    if fields[-1]:
        return None
    base, view = geometry(fields), geometry(fields[_GEOMETRY_WORDS:])
    # A symbolic size is stored as a negative number.
    numbers = *base.sizes, *base.strides, base.offset, *view.sizes, *view.strides, view.offset
    return (base, view) if min(numbers) >= 0 else None


@cache
def _fields_offset() -> int | None:
    if (access := _inner_access()) is None:
        return None
    offset = access[0] - _FIELD_WORDS * WORD
    with _torch.unobserved(), _torch.building_graph():
        plain, expected = _probe()
        base = torch.zeros(2, dtype=torch.complex64, device=_torch.CPU, requires_grad=True).clone()
        torch.view_as_real(base).sin_()
    found = [
        _read_geometries(address_of(node) + offset, try_words) for node in (plain, base.grad_fn)
    ]
    return offset if found == [expected, None] else None


def geometries(node: Any) -> tuple[Geometry, Geometry] | None:
    """The geometries of a CopySlices' base and view.

    It returns None if strides cannot express the view, as with `z.real`.
    """
    offset = _fields_offset()
    return None if offset is None else _read_geometries(address_of(node) + offset, _words)
