"""Two ops that exist only in traces, to carry facts that torch.export would not record.

`note` marks a position: a module is entered or left, or a custom Function's forward or backward
begins or ends. `fresh` makes a tensor that the tracer takes for a new one. In the trace, each has
an argument that tells lowering what it stands for. Lowering removes both.
"""

from collections.abc import Sequence
from typing import Any

import torch

_library = torch.library.Library("gradwire", "FRAGMENT")
_library.define("note(Tensor anchor, Tensor?[] tensors, int event) -> ()")
_library.define("fresh(Tensor like, Tensor[] causes, str kind) -> Tensor")
_EVERY_DEVICE = "CompositeExplicitAutograd"
_library.impl("note", lambda anchor, tensors, event: None, _EVERY_DEVICE)
_library.impl("fresh", lambda like, causes, kind: torch.empty_like(like), _EVERY_DEVICE)
NOTE = torch.ops.gradwire.note.default
FRESH = torch.ops.gradwire.fresh.default
torch.fx.node.has_side_effect(NOTE)


class Markers:
    """The events of one trace. Make it inside the traced function."""

    def __init__(self) -> None:
        self.events: list[tuple[str, Any]] = []  # The kind of each, and its details.
        self._anchor = torch.empty(0)  # The tracer sees only ops that have a traced tensor.

    def note(self, kind: str, details: Any = None, tensors: Sequence[Any] = ()) -> None:
        """Marks this position in the trace.

        | Kind | Details | Tensors |
        |---|---|---|
        | "enter" | The module's path | |
        | "leave" | Its path, and the number of this call of it | Its outputs |
        | "forward" | The `graph.Function` | Its inputs |
        | "backward" | The same | Its forward's outputs |
        | "applied" | The same | Its backward's results, with None for no gradient |
        """
        self.events.append((kind, details))
        NOTE(self._anchor, list(tensors), len(self.events) - 1)


def fresh(kind: str, like: torch.Tensor, causes: Sequence[torch.Tensor] = ()) -> Any:
    """Returns an uninitialized tensor with the form of `like`, which lowering replaces.

    The op has no derivative, so torch's fallback makes the result require grad if `like` or one of
    `causes` does. `kind` says what the result stands for:

    - "same": the first of `causes`, or `like` if there is none.
    - "resized": the first of `causes`, which takes the shape of `like`. An RNN is traced on one
      time step, and this gives its output the whole sequence's length.
    - "data": `like.data`. The caller has detached `like`.
    - "gradient": the gradient that a custom Function's backward gets for its output `like`.
    - "output": what the Function's `apply` returns for that output. `causes` are its inputs.
    """
    return FRESH(like, list(causes), kind)
