"""Values whose class the reader lacks. They are an error only in the parts that it wants.

So a run's weights can be had without the library of its optimizer.
"""

from typing import Any

from gradwire._replay.context import LoadContext
from gradwire.errors import GraphError


class Unbuilt:
    def __init__(self, error: GraphError) -> None:
        self.error = error


class DeferringContext(LoadContext):
    """Gives an `Unbuilt` for a value whose class is missing, and does not raise.

    An object that holds such a value becomes `Unbuilt` too, so they appear only in plain
    containers.
    """

    # A rank reads the others' files too, and a checkpoint itself says which members hold parts.
    refuses_parts = False
    _has_deferred = False

    def rebuild(self, kind: str, payload: Any) -> Any:
        if self._has_deferred and (inner := first_in(payload)) is not None:
            return inner
        try:
            return super().rebuild(kind, payload)
        except GraphError as error:
            self._has_deferred = True
            return Unbuilt(error)


def first_in(value: Any) -> Unbuilt | None:
    pending = [value]
    for each in pending:
        if isinstance(each, Unbuilt):
            return each
        if isinstance(each, dict):
            pending += [*each, *each.values()]
        elif isinstance(each, list | tuple | set | frozenset):
            pending += each
    return None


def refuse_any(value: Any) -> None:
    if (found := first_in(value)) is not None:
        raise found.error
