"""Finds the modules behind a served function, so that they can follow a client's modes."""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from gradwire import _torch
from gradwire.errors import GraphError

# How many functions, objects and containers may lie between a served function and a module.
_DEPTH = 4
_MOST_ITEMS = 1000


def root_for(function: Callable[..., Any]) -> nn.Module:
    """The module that it is a method of, or a new one with those that it refers to as children."""
    if isinstance(owner := getattr(function, "__self__", None), nn.Module):
        return owner
    root, seen = nn.Module(), {id(function)}
    children = _torch.children_of(root)
    level: list[tuple[str, Any]] = [("", function)]
    for _ in range(_DEPTH):
        found = [item for name, value in level for item in _referred_to(name, value)]
        level = []
        for name, value in found:
            if id(value) not in seen:
                seen.add(id(value))
                if isinstance(value, nn.Module):
                    is_free = name not in children and not hasattr(root, name)
                    children[name if is_free else f"{name}_{len(children)}"] = value
                else:
                    level.append((name, value))
    root.training = all(child.training for child in children.values())
    return root


def _referred_to(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        code = value.__code__
        for variable, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has not been assigned yet.
                yield variable, cell.cell_contents
        for variable in sorted(_names(code) & value.__globals__.keys()):
            yield variable, value.__globals__[variable]
        for parameter in inspect.signature(value, follow_wrapped=False).parameters.values():
            yield parameter.name, parameter.default
    elif isinstance(value, types.MethodType):
        yield from ((name or "self", value.__self__), (name, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((name or "function", value.func), (name or "argument", value.args))
        yield from value.keywords.items()
    elif isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{name}_{key}".replace(".", "_"), item) for key, item in items)
    elif not isinstance(value, type | types.ModuleType):
        yield from getattr(value, "__dict__", {}).items()


def _names(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names, inner))


@functools.cache
def _has_modes(cls: type) -> bool:
    """Whether any method of a class of module, or of one that it inherits, reads `training`."""
    members = (x for base in cls.__mro__ if base is not nn.Module for x in vars(base).values())
    functions = map(inspect.unwrap, filter(inspect.isfunction, members))
    return any("training" in _names(x.__code__) for x in functions if inspect.isfunction(x))


@contextlib.contextmanager
def refuse_modes(found: list[nn.Module], training: bool) -> Iterator[None]:
    """Raises if this thread calls a module that was not found, and that is in the other mode."""
    thread, known = threading.get_ident(), set(map(id, found))

    def check(module: nn.Module, _: object) -> None:
        is_unknown = threading.get_ident() == thread and id(module) not in known
        if is_unknown and module.training != training and _has_modes(type(module)):  # type: ignore[arg-type]
            raise GraphError(
                f"the served function calls a {type(module).__name__} that cannot follow the "
                f"client's {'train' if training else 'eval'}(): serve a module that holds it"
            )

    with nn.modules.module.register_module_forward_pre_hook(check):
        yield
