"""Send a PyTorch tensor to another process with its backward graph."""

import ast
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from gradwire import errors, limits  # noqa: F401

# Such a Python would load an extension that was built for another, and crash in it.
if "t" in getattr(sys, "abiflags", ""):
    raise ImportError("gradwire does not support free-threaded Python; use a build with the GIL")

# A pickle names modules, and stored ones must open wherever the code has moved since.
__path__.append(f"{__path__[0]}/_pickled_names")

# `__init__.pyi` lists the public names. Each is imported at its first use, so that reading a file's
# metadata does not import torch.
_STUB = ast.parse(Path(__file__).with_suffix(".pyi").read_text())
_MODULES = {
    alias.name: statement.module
    for statement in _STUB.body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}

# `open` is public too, but `from gradwire import *` must not replace the built-in one.
__all__ = sorted(_MODULES.keys() - {"open"})


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'gradwire' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_MODULES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*_MODULES]
