"""Undoes the commonest changes that a block makes to Python's state when it is run again.

The sender's backward will run it once more, and must find what it would have found.
"""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from gradwire._torch import diverting

_UNSET = object()


class PythonState:
    def __init__(self) -> None:
        self._rewinds: list[Callable[[], None]] | None = None
        self._assignments: dict[tuple[int, str], tuple[dict[str, Any], Any, Any]] = {}
        """For each attribute: the dict that has it, its original value and its latest."""

    def note_generators(self) -> None:
        """Those of `random` and NumPy. Beside other threads, which would repeat their draws, they
        are not wound back."""
        if self._rewinds is not None:
            return
        self._rewinds = []
        if diverting.is_only_thread():
            self._rewinds.append(partial(random.setstate, random.getstate()))
            if (numpy := sys.modules.get("numpy.random")) is not None:
                self._rewinds.append(partial(numpy.set_state, numpy.get_state(legacy=False)))

    def note_assignment(self, module: nn.Module, name: str, value: Any) -> None:
        key, attributes = (id(vars(module)), name), vars(module)
        _, original, _ = self._assignments.get(key, (None, attributes.get(name, _UNSET), None))
        self._assignments[key] = attributes, original, value

    def restore(self) -> None:
        while self._rewinds:
            self._rewinds.pop()()
        while self._assignments:
            (_, name), (attributes, original, latest) = self._assignments.popitem()
            # A new attribute may be a new module's, and another value may be another thread's.
            if original is not _UNSET and attributes.get(name, _UNSET) is latest:
                attributes[name] = original
