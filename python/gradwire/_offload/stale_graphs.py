"""Refuses a backward through a graph that was made before its weights moved.

Such a graph leads to a weight's old contents, whose hook `refuse` raises. But with `inputs=`,
autograd runs only the nodes that lead to the weight's new contents, and would find it unused. So
while an old graph is alive, an offloaded weight's class is a subclass that inspects those calls.
"""

import functools
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._objects.nodes import nodes_under
from gradwire._objects.walking import tensors_in
from gradwire.errors import GraphError

# By the id of the weight. An entry lasts for as long as a graph or a view holds the old contents.
_old_contents: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def refuse(gradient: object) -> NoReturn:
    raise GraphError(
        "this graph was made before offload() or recall() moved its weights, so their gradients "
        "would be lost: run the forward again"
    )


def watch(weight: Tensor, old: Tensor) -> None:
    """Call it once a weight has become remote, with the tensor that has its old contents."""
    if old.requires_grad and _torch.has_other_holders(old):
        _old_contents[id(weight)] = old
        weight.__class__ = _watching_class(type(weight))


@functools.cache
def _watching_class(cls: type) -> type:
    return type(cls.__name__, (cls,), {"__torch_function__": property(_find_torch_function)})


def _find_torch_function(weight: Tensor) -> Any:
    usual = _C.find_torch_function(weight)
    if id(weight) not in _old_contents:
        weight.__class__ = type(weight).__bases__[0]
    return _check_and_call if usual is _C.catch_remote else usual


def _check_and_call(function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
    if function is torch.autograd.grad or function is torch.autograd.backward:
        leaves = {
            id(x.variable) for x in nodes_under(tensors_in(args[0])) if hasattr(x, "variable")
        }
        if any(id(_old_contents.get(id(each))) in leaves for each in tensors_in((args, kwargs))):
            refuse(None)
    return _C.catch_remote(function, types, args, kwargs)


_torch.never_compile(_find_torch_function)
_torch.never_compile(_check_and_call)
