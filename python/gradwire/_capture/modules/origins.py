"""`module_of`: from an autograd node to the module that made it."""

import weakref
from typing import Any

from torch import Tensor, nn

from gradwire import _torch
from gradwire._capture.modules.module_trace import ORIGIN_KEY, ModuleTrace, running
from gradwire._contract import NodeOrigin
from gradwire._format.outline import NO_CALL, Outline

Tree = ModuleTrace | Outline

# Through these, a weight is still that weight.
_REARRANGING = {
    f"{name}Backward0"
    for name in ("Expand", "Permute", "T", "ToCopy", "Transpose", "Unsqueeze", "View")
}

_models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_trees: weakref.WeakSet[Tree] = weakref.WeakSet()
_owners: dict[int, tuple[weakref.ref[nn.Module], str]] = {}


def remember(model: nn.Module | None, tree: Tree | None = None) -> None:
    """Makes a model's parameters known, and a tree with which nodes are marked."""
    if model is not None:
        _models[id(model)] = model
    if tree is not None:
        _trees.add(tree)


def known_models() -> list[nn.Module]:
    return list(_models.values())


def any_node_has_a_module() -> bool:
    return bool(_trees)


def flush() -> None:
    """Marks the newest nodes of any record that is still open."""
    for item in list(running):
        item.flush()


def origin_of(node: Any) -> NodeOrigin | None:
    """The call that made a node, which is NO_CALL outside the model. None if nobody watched."""
    origin: NodeOrigin | None = node.metadata.get(ORIGIN_KEY)
    if origin is not None and isinstance(origin.tree, ModuleTrace) and not origin.tree.modules:
        return None
    return origin


def weights_of(node: Any) -> list[Tensor]:
    """The parameters that a node takes, as they are or merely rearranged."""
    found = []
    for following, _ in node.next_functions:
        while following is not None and following.name() in _REARRANGING:
            following = following.next_functions[0][0]
        if isinstance(following, _torch.AccumulateGrad):
            found.append(following.variable)
    return [leaf for leaf in found if isinstance(leaf, nn.Parameter)]


def _known_owner(leaf: Tensor) -> nn.Module | None:
    reference, name = _owners.get(id(leaf), (None, ""))
    owner = None if reference is None else reference()
    return owner if owner is not None and _torch.parameter_table(owner).get(name) is leaf else None


def _owner(leaf: Tensor) -> nn.Module | None:
    if isinstance(leaf, nn.Parameter) and _known_owner(leaf) is None:
        found: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        for model in known_models():
            for module in model.modules():
                for name, parameter in _torch.parameter_table(module).items():
                    found.setdefault(id(parameter), (weakref.ref(module), name))
        _owners.clear()
        _owners.update(found)
    return _known_owner(leaf)


def module_of(grad_fn: Any, *, model: nn.Module | None = None) -> nn.Module | None:
    """The module that made an autograd node, after `record(model)` or `loads(model=...)`.

    That is the innermost module of the model that was running, and None outside all of them. A
    parameter's accumulator belongs to the parameter's owner.

    For a graph that was built with no record, pass `model`. A node that takes the parameters of
    just one module is then taken to be that module's, and any other is unknown: None.
    """
    if grad_fn is None:
        return None
    if isinstance(grad_fn, Tensor) or not hasattr(grad_fn, "next_functions"):
        raise TypeError(f"expected a node, such as tensor.grad_fn, not {type(grad_fn).__name__}")
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    remember(model)
    if isinstance(grad_fn, _torch.AccumulateGrad):
        return _owner(grad_fn.variable)
    if ORIGIN_KEY not in grad_fn.metadata:
        flush()
    if (origin := origin_of(grad_fn)) is not None:
        tree: Tree = origin.tree
        return None if origin.call == NO_CALL else tree.module_at(origin.call)
    owners = {id(owner): owner for owner in map(_owner, weights_of(grad_fn))}
    return owners.popitem()[1] if len(owners) == 1 else None
