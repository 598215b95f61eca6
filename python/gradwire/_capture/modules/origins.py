"""`module_of`: from an autograd node to the module that made it."""

import logging
import re
import weakref
from typing import Any

from torch import Tensor, nn

from gradwire import _torch
from gradwire._capture.modules.module_trace import ORIGIN_KEY, ModuleTrace, running
from gradwire._contract import NodeOrigin
from gradwire._format.outline import NO_CALL, Outline
from gradwire._objects.keras import named_layers, own_parameters

logger = logging.getLogger("gradwire")

Tree = ModuleTrace | Outline
"""The module calls of a record, or those of a loaded message."""

_IDENTITY_KEY = "gradwire.identity"

# The result of one of these nodes on a weight still counts as that weight.
_REARRANGING = re.compile(r"(Expand|Permute|T|ToCopy|Transpose|Unsqueeze|View)Backward0")

live_trees: weakref.WeakSet[Tree] = weakref.WeakSet()
"""The trees that nodes may be marked with. If there are none, no node has a module."""
_models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_owners: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
_tied: set[int] = set()
"""The ids of the parameters that several modules have. `_owners` has only the first of those."""


def remember(model: nn.Module | None) -> None:
    """Lets `module_of` and `describe` find the owners of a model's parameters."""
    if model is not None:
        _models[id(model)] = model


def known_models() -> list[nn.Module]:
    return list(_models.values())


def flush() -> None:
    """Marks the newest nodes of any record that is still open."""
    for item in list(running):
        item.flush()


def origin_of(node: Any) -> NodeOrigin | None:
    """The call that made a node, which is NO_CALL outside the model. None if nobody watched."""
    origin: NodeOrigin | None = node.metadata.get(ORIGIN_KEY)
    return origin


def _weights_of(node: Any) -> list[Tensor]:
    """The parameters that a node takes, as they are or merely rearranged."""
    found = []
    for following, _ in node.next_functions:
        while following is not None and _REARRANGING.fullmatch(following.name()):
            following = following.next_functions[0][0]
        if isinstance(following, _torch.AccumulateGrad):
            found.append(following.variable)
    return [leaf for leaf in found if isinstance(leaf, nn.Parameter)]


def _known_owner(leaf: Tensor) -> nn.Module | None:
    reference, name = _owners.get(id(leaf), (None, ""))
    owner = None if reference is None else reference()
    return owner if owner is not None and own_parameters(owner).get(name) is leaf else None


def _owner(leaf: Tensor) -> nn.Module | None:
    if isinstance(leaf, nn.Parameter) and _known_owner(leaf) is None:
        _owners.clear()
        _tied.clear()
        for model in known_models():
            for _, module in named_layers(model):
                for name, parameter in own_parameters(module).items():
                    first, _ = _owners.setdefault(id(parameter), (weakref.ref(module), name))
                    if first() is not module:
                        _tied.add(id(parameter))
    return _known_owner(leaf)


def module_of(grad_fn: Any, *, model: nn.Module | None = None) -> nn.Module | None:
    """The module that made an autograd node, after `record(model)` or `loads(model=...)`.

    That is the innermost module of the model that was running, and None outside all of them. A
    parameter's accumulator belongs to the parameter's owner.

    For a graph that was built with no record, pass `model`. A node that takes the parameters of
    just one module is then taken to be that module's. Any other is unknown, and gives None. So does
    one that takes a tied weight.

    The logger "gradwire" says at the level INFO why an answer is None.
    """
    is_node = not isinstance(grad_fn, Tensor) and hasattr(grad_fn, "next_functions")
    if grad_fn is not None and not is_node:
        raise TypeError(f"expected a node, such as tensor.grad_fn, not {type(grad_fn).__name__}")
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    remember(model)
    module, reason = _find_module(grad_fn, model)
    if module is None:
        logger.info("module_of gives None for %s: %s", grad_fn and grad_fn.name(), reason)
    return module


def _find_module(node: Any, model: nn.Module | None) -> tuple[nn.Module | None, str]:
    """The module, and the reason that holds if it is None."""
    if node is None:
        return None, "the tensor has no grad_fn, since it is a leaf or needs no gradient"
    if isinstance(node, _torch.AccumulateGrad):
        return _owner(node.variable), "its leaf is no parameter of a known model; pass model="
    if ORIGIN_KEY not in node.metadata:
        flush()
    if (origin := origin_of(node)) is None:
        weights = [] if model is None else _weights_of(node)
        owners = {id(owner): owner for owner in map(_owner, weights)}
        is_certain = len(owners) == 1 and _tied.isdisjoint(map(id, weights))
        return owners.popitem()[1] if is_certain else None, (
            "it was not made under gw.record(model). With model=, such a node has a module only if "
            "it takes the parameters of just one"
        )
    if origin.call == NO_CALL:
        return None, "it was made outside the model's modules, as a loss is, or by model.forward()"
    return origin.tree.module_at(origin.call), (
        "its module is not in this process. Keep the model alive, or load the graph with model="
    )


def keys_of(node: Any) -> list[object]:
    """What a description knows a node by, without keeping it alive.

    The first key is for a description of a graph, and the second for one of a record.
    """
    keys = [node.metadata.setdefault(_IDENTITY_KEY, object())]
    if (origin := origin_of(node)) is not None and isinstance(origin.tree, ModuleTrace):
        keys.append((origin.tree.identity, origin.tree.result_of(node)))
    return keys
