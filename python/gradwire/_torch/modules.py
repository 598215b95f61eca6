"""A module's own tables and hooks, and the private methods that a subclass must override."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import nn

# Keys of a module's `__dict__`, and so of its pickled state.
PARAMETERS_KEY, BUFFERS_KEY = "_parameters", "_buffers"
CHILDREN_KEY, LOAD_HOOKS_KEY = "_modules", "_load_state_dict_post_hooks"
# Where a state dict keeps its modules' versions.
VERSIONS_ATTRIBUTE = "_metadata"


def module_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], set[str]]:
    """A module's own tables of parameters and of buffers, and its non-persistent buffers' names."""
    return module._parameters, module._buffers, module._non_persistent_buffers_set


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """A module's own table of children. A child that has two names is under both."""
    return module._modules


# The modules that only run another, and the attribute under which each holds that one.
_WRAPPERS = {
    ("torch._dynamo.eval_frame", "OptimizedModule"): "_orig_mod",
    ("torch.nn.parallel.distributed", "DistributedDataParallel"): "module",
    ("torch.nn.parallel.data_parallel", "DataParallel"): "module",
    ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper"): (
        "_checkpoint_wrapped_module"
    ),
}


def wrapped_child(module: nn.Module) -> str | None:
    """The name of the child that a wrapper such as DDP runs, or None for any other module."""
    found = (_WRAPPERS.get((cls.__module__, cls.__name__)) for cls in type(module).__mro__)
    return next(filter(None, found), None)


WRAPPED_CHILDREN = {name: child for (_, name), child in _WRAPPERS.items()}


def hook_all_modules(
    before: Callable[..., None], after: Callable[..., None], undo: ExitStack
) -> None:
    """Adds global forward hooks, until `undo` is closed.

    Global hooks are stored in no module, so a module can still be copied.
    """
    registry = torch.nn.modules.module
    undo.enter_context(registry.register_module_forward_pre_hook(before))
    handle = registry.register_module_forward_hook(after, with_kwargs=True, always_call=True)
    # The handle leaves this entry behind, and torch would go on believing in a global hook.
    undo.callback(registry._global_forward_hooks_with_kwargs.pop, handle.id, None)
    undo.enter_context(handle)


def backward_hooks(owner: torch.nn.Module | torch.Tensor | None) -> list[Any]:
    """The backward hooks on a module or a leaf; for None, those on every module."""
    found: list[Any]
    if owner is None:
        hooks = torch.nn.modules.module
        found = [hooks._global_backward_hooks, hooks._global_backward_pre_hooks]
    elif isinstance(owner, torch.Tensor):
        found = [owner._backward_hooks, owner._post_accumulate_grad_hooks]
    else:
        found = [owner._backward_hooks, owner._backward_pre_hooks]
    return [getattr(hook, "hook", hook) for table in found for hook in (table or {}).values()]


def loads_itself(module: torch.nn.Module) -> bool:
    """Whether `load_state_dict` runs code of this module's, beyond what torch.nn's layers have."""
    kind = type(module)
    methods = kind._load_from_state_dict, kind.load_state_dict, kind.set_extra_state
    return bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks) or any(
        not method.__module__.startswith("torch.nn.modules.") for method in methods
    )


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """A module's own table of parameters, with None for an absent one, such as a bias.

    It is empty before the module's `__init__` has run.
    """
    table: dict[str, Any] = vars(module).get("_parameters", {})
    return table


def replace_tables(module: nn.Module, make: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Replaces each of a module's tables of parameters, buffers and children with `make(table)`.

    torch writes to those tables directly, and not only through the module's methods.
    """
    for key in (PARAMETERS_KEY, BUFFERS_KEY, CHILDREN_KEY):
        vars(module)[key] = make(vars(module)[key])


def display_name(module: nn.Module) -> str:
    return str(module._get_name())


def load_own_tensors(cls: type[nn.Module], module: nn.Module, *arguments: Any) -> None:
    """Loads a module's part of a state dict as that class would, which may upgrade an old one."""
    cls._load_from_state_dict(module, *arguments)


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """A module's own table of buffers, with None for one that is registered and absent."""
    return module._buffers


def versions_of(state: Any) -> dict[str, Any]:
    """What each module noted of its own version in a state dict, by the module's path."""
    versions = getattr(state, VERSIONS_ATTRIBUTE, None)
    return versions if isinstance(versions, dict) else {}


def with_versions(items: dict[Any, Any], versions: Any) -> dict[Any, Any]:
    """A state dict with these entries and versions. Without versions, it is `items` itself."""
    if not versions:
        return items
    state = OrderedDict(items)
    vars(state)[VERSIONS_ATTRIBUTE] = versions
    return state


class ConvertibleModule(nn.Module):
    """What `.to()` and `repr()` ask of each module of a tree.

    torch has no public way to take part in these. Subclasses override the first two methods.
    """

    def _convert_tensors(self, convert: Callable[..., Any], recurse: bool) -> None:
        super()._apply(convert, recurse)

    def _name_to_display(self) -> str:
        return type(self).__name__

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        self._convert_tensors(fn, recurse)
        return self

    def _get_name(self) -> str:
        return self._name_to_display()


class OverridableModule(ConvertibleModule):
    """Adds what `state_dict()` and `parameters()` ask. Subclasses override the first three methods.

    `loads_itself` is true of every such module.
    """

    def _save_own_state(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)

    def _load_own_state(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The rest are the metadata, `strict`, and lists for missing keys, others and errors."""
        nn.Module._load_from_state_dict(self, state_dict, prefix, *rest)

    def _before_listing_tensors(self) -> None:
        pass

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._save_own_state(destination, prefix, keep_vars)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._load_own_state(*arguments)

    def _named_members(self, *args: Any, **kwargs: Any) -> Any:
        self._before_listing_tensors()
        return super()._named_members(*args, **kwargs)


class ConversionHook:
    """Has one module's `.cpu()`, `.to()` and the like run within a context, until it is removed.

    torch has no hook for these. A copy or a pickle of the module gets its class's own method.
    """

    def __init__(self, module: nn.Module, context: Callable[[], Any]) -> None:
        self._module, self._context = module, context
        vars(module)["_apply"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._context():
            return type(self._module)._apply(self._module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (type(self._module)._apply, self._module)

    def remove(self) -> None:
        vars(self._module).pop("_apply", None)
