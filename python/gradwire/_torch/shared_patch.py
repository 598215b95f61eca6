"""A change to the whole process that several threads may need at the same time."""

import threading
from collections.abc import Callable
from contextlib import ExitStack


class SharedPatch:
    """A context manager: the first to enter it calls `apply`, and the last to leave undoes that.

    `apply` puts whatever undoes its changes on the ExitStack that it is given.
    """

    def __init__(self, apply: Callable[[ExitStack], None]) -> None:
        self._apply = apply
        self._lock = threading.RLock()
        self._users = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                with ExitStack() as undo:
                    self._apply(undo)
                    self._undo = undo.pop_all()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()
