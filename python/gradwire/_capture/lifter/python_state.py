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
        self._assignments: list[tuple[dict[str, Any], str, Any, Any]] = []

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
        self._assignments.append((vars(module), name, vars(module).get(name, _UNSET), value))

    def restore(self) -> None:
        while self._rewinds:
            self._rewinds.pop()()
        while self._assignments:
            attributes, name, old, assigned = self._assignments.pop()
            if attributes.get(name, _UNSET) is not assigned:
                continue  # It is no plain attribute, or another thread has set it since.
            if old is _UNSET:
                del attributes[name]
            else:
                attributes[name] = old
