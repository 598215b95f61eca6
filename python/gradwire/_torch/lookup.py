"""Finds torch's private names. One that is missing fails only the feature that uses it."""

import pkgutil
from typing import Any, NoReturn

import torch

from gradwire.errors import Error


class UnsupportedTorch(Error, ImportError):
    """Its one argument says what this version of torch lacks."""

    def __str__(self) -> str:
        return (
            f"gradwire does not work with torch {torch.__version__} here: {self.args[0]}. It needs "
            "torch 2.11 or later; if this one is newer, upgrade gradwire"
        )


class _Missing:
    """Stands for a name that this torch lacks.

    It raises if it is called, indexed, subclassed, asked for an attribute or given to `isinstance`.
    """

    def __init__(self, name: str, feature: str) -> None:
        self._problem = f"{name} is missing, which gradwire needs for {feature}"

    def _fail(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedTorch(self._problem)

    __call__ = __getattr__ = __getitem__ = __instancecheck__ = __mro_entries__ = _fail


def private(name: str, feature: str) -> Any:
    """Looks up a private name of torch's, or returns a stand-in that raises when it is used.

    `name` is "module:attribute", "module:" for a whole module, or an attribute of `torch._C`.
    `feature` goes into that error.
    """
    name = name if ":" in name else f"torch:_C.{name}"
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return _Missing(name.replace(":", ".").rstrip("."), feature)


class _NoContext:
    """A context manager that does nothing, for the guards in this package that are not needed.

    `nullcontext` has two methods in Python, which would take 5% of a small `loads`. `"".format` is
    written in C, takes any arguments, and returns a false value, so exceptions pass through.
    """

    __enter__ = __exit__ = staticmethod("".format)


NO_CONTEXT: Any = _NoContext()
