"""`record`: notes a forward pass, so that a message can hold its ops and not its saved tensors."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from gradwire.capture.recorder import Recorder


class Record:
    """The ops of a forward pass, for `dumps(record=...)`.

    It holds the pass's inputs and random draws, and none of its intermediate results.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self.model = model
        self.recorder = Recorder()


@contextmanager
def record(model: nn.Module | None = None, *, values: bool = False) -> Iterator[Record]:
    """Records the ops that this thread runs inside the `with` block."""
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    result = Record(model)
    try:
        with result.recorder:
            yield result
    finally:
        result.recorder.stop()
