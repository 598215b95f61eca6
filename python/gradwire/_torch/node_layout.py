"""Reads what Python cannot ask an autograd node: its hooks, and whether it materializes gradients.

The hooks of an intermediate tensor live in its node, with no accessor. Running the engine to see
whether one fires would run it, costs 40 us a node, and misses C callables. So the offsets of those
fields are found once, by experiment: register a hook on a node of our own, and see which words
change. Every read during the experiment goes through the kernel, so a wrong guess cannot crash,
and a torch in which the experiment fails gets a GraphError. Nothing is ever written.
"""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from gradwire import _C, _torch
from gradwire.errors import GraphError

WORD = 8
_NODE_WORDS = 64


class _HookKind(NamedTuple):
    vector: int
    """The offset in a node of its std::vector of hooks."""
    vtable: int
    """Marks the hooks that hold a dict of Python callables in their second word."""


class _Layout(NamedTuple):
    node_in_native: int
    node_in_python: int
    materialize: int
    hooks: tuple[_HookKind, ...]


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()


def _try_read(address: int, size: int) -> bytes:
    """Zeros where the memory is not mapped."""
    reader, writer = os.pipe()
    try:
        os.write(writer, (ctypes.c_char * size).from_address(address))
        return os.read(reader, size).ljust(size, b"\0")
    except OSError:
        return bytes(size)
    finally:
        os.close(reader)
        os.close(writer)


def try_words(address: int, count: int) -> list[int]:
    return memoryview(_try_read(address, count * WORD)).cast("Q").tolist() if address else []


# The ways to put a hook on a tensor's node.
_REGISTRATIONS: tuple[Callable[[Any], Any], ...] = (
    lambda tensor: tensor.register_hook(print),
    lambda tensor: tensor.grad_fn.register_prehook(print),
    lambda tensor: tensor.grad_fn.register_hook(print),
)


def _find_hooks(tensor: Any, address: int, register: Callable[[Any], Any]) -> _HookKind | None:
    before = try_words(address, _NODE_WORDS)
    hooks = register(tensor).hooks_dict_ref()
    after = try_words(address, _NODE_WORDS)
    for index in range(len(after) - 1):
        if before[index] == 0 and after[index] and after[index + 1] == after[index] + WORD:
            hook = try_words(try_words(after[index], 1)[0], 2)
            if hook and hook[1] == id(hooks):
                return _HookKind(index * WORD, hook[0])
    return None


def _find_node(
    make: Callable[[], Any], size: int, known: tuple[_HookKind, ...] = ()
) -> tuple[int, tuple[_HookKind, ...]]:
    """Tries each word of a node's Python object as the pointer to the node.

    A word that points to the node's neighbour on the heap finds the hooks too, at other offsets
    than the `known` ones.
    """
    for offset in range(object.__basicsize__, size, WORD):
        tensor = make()
        node = tensor.grad_fn
        address = try_words(id(node) + offset, 1)[0]
        kinds = [_find_hooks(tensor, address, register) for register in _REGISTRATIONS]
        if all(kinds) and known in ((), tuple(kinds)):
            return offset, tuple(kind for kind in kinds if kind)
    raise LookupError("no word points to a node")


def _find_materialize(node: Any) -> int:
    size = _torch.PythonNode.__basicsize__
    before = _try_read(id(node), size)
    node.set_materialize_grads(False)
    after = _try_read(id(node), size)
    offsets = range(object.__basicsize__, size)
    return [offset for offset in offsets if (before[offset], after[offset]) == (1, 0)][0]  # noqa: RUF015


def _find_sequence(nodes: list[Any], node_in_native: int) -> int:
    """The offset of a node's sequence number, or 0 if it is not found.

    Without it, recording is only slower.
    """
    addresses = [try_words(id(node) + node_in_native, 1)[0] for node in nodes]
    columns = list(zip(*(try_words(address, _NODE_WORDS) for address in addresses), strict=True))
    numbers = tuple(map(_torch.sequence_of, nodes))
    return columns.index(numbers) * WORD if numbers in columns else 0


def _experiment() -> _Layout:
    """Finds the layout, and gives the extension the parts that it needs."""
    leaf = torch.zeros((), device=_torch.CPU, requires_grad=True)
    in_native, hooks = _find_node(leaf.clone, type(leaf.clone().grad_fn).__basicsize__)
    in_python, _ = _find_node(lambda: _Probe.apply(leaf), _torch.PythonNode.__basicsize__, hooks)
    probed = _Probe.apply(leaf)
    materialize = _find_materialize(probed.grad_fn)
    sequence = _find_sequence([leaf.clone().grad_fn for _ in range(3)], in_native)
    # Python sees every C++ node without a type of its own as this one.
    custom_cpp_type = type(_torch.delayed_error(leaf).grad_fn)
    vectors = tuple(kind.vector for kind in hooks)
    _C.set_node_layout(in_native, in_python, vectors, sequence, custom_cpp_type)
    return _Layout(in_native, in_python, materialize, hooks)


@cache
def calibrate() -> _Layout:
    try:
        with _torch.unobserved(), _torch.building_graph():
            return _experiment()
    except LookupError as error:
        raise GraphError(
            f"gradwire cannot find the hooks of a graph in torch {torch.__version__}, so only cuts "
            "(graph=False) can travel; upgrade gradwire"
        ) from error


def word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def address_of(node: Any) -> int:
    """The address of the C++ node behind a Python object."""
    layout = calibrate()
    is_python = isinstance(node, _torch.PythonNode)
    return word_at(id(node) + (layout.node_in_python if is_python else layout.node_in_native))


def hooks_of(node: Any) -> list[object]:
    """The hooks that would run with a node. One written in C++ is given as None."""
    address = address_of(node)
    found: list[object] = []
    for kind in calibrate().hooks if address else ():
        start, end = word_at(address + kind.vector), word_at(address + kind.vector + WORD)
        for item in range(start, end, WORD):
            hook = word_at(item)
            if word_at(hook) == kind.vtable:
                by_handle: Any = ctypes.py_object.from_address(hook + WORD).value
                found.extend(by_handle.values())
            else:
                found.append(None)
    return found


def materializes_gradients(node: Any) -> bool:
    """Whether a Python node's backward gets zeros, and not None, for an unused output."""
    return ctypes.c_bool.from_address(id(node) + calibrate().materialize).value
