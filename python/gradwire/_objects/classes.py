"""Which class a name in a message stands for.

A message can never cause an arbitrary import. A class is rebuilt if its reader has named it, by
`allow=`, `register` or torch's pytree registry, or if this file lists it.
"""

import enum
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from gradwire._objects.kinds import class_name
from gradwire._torch import pytree

# The classes of these packages are data. Those that the reader has loaded are rebuilt.
_LISTED_PACKAGES = ("tensordict.", "tokenizers.", "torchao.", "transformers.")
# These modules are imported for a class, but only if the user has imported their package.
_LISTED_MODULES = {
    "torch.nested._internal.nested_tensor",
    "torch.nn.utils.rnn",
    "transformers.cache_utils",
    "transformers.feature_extraction_sequence_utils",
    "transformers.feature_extraction_utils",
    "transformers.generation.utils",
    "transformers.image_processing_base",
    "transformers.modeling_outputs",
    "transformers.tokenization_utils_base",
}
# And these are rebuilt only if they are loaded.
_LISTED_CLASSES = {"torch.distributed.tensor.DTensor"}


class Registration(NamedTuple):
    to_state: Callable[[Any], Any]
    from_state: Callable[[Any], Any]


registrations: dict[type, Registration] = {}


def register(cls: type, to_state: Callable[[Any], Any], from_state: Callable[[Any], Any]) -> None:
    """Lets the instances of a class travel. Call it at both ends.

    `to_state(instance)` returns any value that can travel, tensors with their graphs included, and
    `from_state(state)` makes an instance of it. A subclass needs a registration of its own.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, not {cls!r}")
    if not (callable(to_state) and callable(from_state)):
        raise TypeError("register takes two functions: to_state and from_state")
    if cls.__module__ in ("builtins", "torch", "torch.nn.parameter"):
        raise ValueError(f"{class_name(cls)} cannot be registered: register a subclass of it")
    registrations[cls] = Registration(to_state, from_state)


def _loaded(name: str) -> type | None:
    """The class with this name, if its module has been imported.

    It looks in each `__dict__`, because `getattr` would make a lazy module import something.
    """
    module, path = name, list[str]()
    while module and module not in sys.modules:
        module, _, last = module.rpartition(".")
        path.insert(0, last)
    found: Any = sys.modules.get(module)
    for part in path:
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and class_name(found) == name else None


def _listed(name: str) -> type | None:
    module = name.rpartition(".")[0]
    if module in _LISTED_MODULES and name.partition(".")[0] in sys.modules:
        importlib.import_module(module)
    elif not (name.startswith(_LISTED_PACKAGES) or name in _LISTED_CLASSES):
        return None
    return _loaded(name)


def find(name: str, allowed: Mapping[str, type]) -> type | None:
    if name in allowed:
        return allowed[name]
    # If a class has been defined twice, as in a notebook, the later one counts.
    for cls in (*reversed(registrations), *reversed(pytree.SUPPORTED_NODES)):
        if isinstance(cls, type) and cls.__name__ in name and class_name(cls) == name:
            return cls
    return _listed(name)


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in reversed(cls.__subclasses__()):
        yield subclass
        yield from _subclasses(subclass)


def find_enum(name: str, allowed: Mapping[str, type]) -> type | None:
    """Finds an enum by name. Any loaded enum is allowed, since its members exist already."""
    found = allowed.get(name) or _loaded(name)
    return found or next((cls for cls in _subclasses(enum.Enum) if class_name(cls) == name), None)
