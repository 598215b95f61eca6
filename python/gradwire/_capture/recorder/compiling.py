"""Keeps `torch.compile` eager while a record is open."""

import threading
from contextlib import ExitStack, suppress

import torch

from gradwire import _torch


class _Eagerly:
    """Under a mode, a compiled function would fall back on eager code for the rest of its life.

    The compiler's stance is that of the whole process, so the last record to end restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records = 0
        self._stance = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._records += 1
            if self._records == 1 and _torch.compiler_is_loaded():
                # torch refuses this inside a compiled function.
                with suppress(RuntimeError):
                    self._stance.enter_context(torch.compiler.set_stance("force_eager"))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._records -= 1
            if self._records == 0:
                self._stance.close()


eagerly = _Eagerly()
