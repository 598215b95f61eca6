"""Two ops that exist only in traces, to carry facts that torch.export would not record.

`note` marks a position: a module is entered or left, or a custom Function's forward or backward
begins or ends. `fresh` makes a tensor that the tracer takes for a new one. Their last argument
tells lowering what they stand for. Lowering removes both.
"""

from collections.abc import Sequence
from typing import Any

import torch

_library = torch.library.Library("gradwire", "FRAGMENT")
_library.define("note(Tensor anchor, Tensor?[] tensors, int event) -> ()")
_library.define("fresh(Tensor like, Tensor[] causes, str kind) -> Tensor")
_library.impl("note", lambda anchor, tensors, event: None, "CompositeExplicitAutograd")
_library.impl(
    "fresh", lambda like, causes, kind: torch.empty_like(like), "CompositeExplicitAutograd"
)
NOTE = torch.ops.gradwire.note.default
FRESH = torch.ops.gradwire.fresh.default
torch.fx.node.has_side_effect(NOTE)


class Markers:
    """The events of one trace."""

    def __init__(self) -> None:
        self.events: list[tuple[str, Any]] = []  # The kind of each, and its details.
        self.anchor = torch.empty(0)  # The trace replaces it: an op needs a tensor to be seen.

    def note(self, kind: str, details: Any = None, tensors: Sequence[Any] = ()) -> None:
        self.events.append((kind, details))
        NOTE(self.anchor, list(tensors), len(self.events) - 1)


def fresh(kind: str, like: torch.Tensor, causes: Sequence[torch.Tensor] = ()) -> Any:
    """A tensor that requires grad if `like` or one of `causes` does.

    Kinds: "same" and "resized" stand for the first cause, or without one for `like`; "data" is its
    `.data`; "gradient" is a Function's incoming gradient, and "output" is its result.
    """
    return FRESH(like, list(causes), kind)
