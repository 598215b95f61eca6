"""Two ops that exist only in traces, to carry facts that torch.export would not record.

`note` marks a position: a module is entered or left, or a custom Function's forward or backward
begins or ends. `fresh` makes a tensor that the tracer takes for a new one. Each carries the index
of an `Event`, which tells lowering what it stands for. Lowering removes both.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

_library = torch.library.Library("gradwire", "FRAGMENT")
_library.define("note(Tensor anchor, Tensor?[] tensors, int event) -> ()")
_library.define("fresh(Tensor like, Tensor[] causes, int event) -> Tensor")
_library.impl("note", lambda anchor, tensors, event: None, "CompositeExplicitAutograd")
_library.impl(
    "fresh", lambda like, causes, event: torch.empty_like(like), "CompositeExplicitAutograd"
)
NOTE = torch.ops.gradwire.note.default
FRESH = torch.ops.gradwire.fresh.default
torch.fx.node.has_side_effect(NOTE)


@dataclasses.dataclass(frozen=True)
class Event:
    kind: str
    details: Any = None


class Markers:
    """The events of one trace."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.anchor = torch.empty(0)  # The trace replaces it: an op needs a tensor to be seen.

    def note(self, kind: str, details: Any = None, tensors: Sequence[Any] = ()) -> None:
        NOTE(self.anchor, list(tensors), self._add(kind, details))

    def fresh(
        self, kind: str, like: torch.Tensor, causes: Sequence[torch.Tensor] = ()
    ) -> torch.Tensor:
        """A tensor that requires grad if `like` or one of `causes` does.

        Kinds: "same" and "resized" stand for the first cause, or without one for `like`;
        "data" is its `.data`; "gradient" is a Function's incoming gradient, and "output" is its
        result.
        """
        tensor: torch.Tensor = FRESH(like, list(causes), self._add(kind, None))
        return tensor

    def _add(self, kind: str, details: Any) -> int:
        self.events.append(Event(kind, details))
        return len(self.events) - 1
