"""One description of a network, from a tensor, a record, a stage or a file.

Every source is read into the same model, a `Network`: values flow between ops, and ops belong to
calls of modules. Sources know different things. A file has no activations, and a bare autograd
graph has no modules. So a field may be None, and `Network.notes` says what is missing. Nothing
after the reading depends on the kind of source.

- `network`: the model.
- `sources`: a reader for each kind of source, which fills in what that source knows.
- `analysis`: derives the rest, such as the tree of calls, their totals and the cost of each cut.
- `flops` counts one op's work, and `statistics` sums up one tensor.
- `findings`: looks for NaNs, dead units and the like.
- `views`: shows a network as a table, rows of data, Graphviz source or a page.
- `description`: `Description`, the public class over all of these.
"""

import mmap
import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from gradwire._capture.recorder.record import Record, StoredRecord
from gradwire._describe.description import Description
from gradwire._describe.sources.example import example_of, read_call
from gradwire._describe.sources.message import read_message
from gradwire._describe.sources.nodes import read_nodes
from gradwire._describe.sources.record import read_record
from gradwire._describe.sources.stage import read_stages
from gradwire._describe.sources.step import read_step
from gradwire._format import files
from gradwire._format.signing import Key
from gradwire._objects.walking import tensors_in
from gradwire._stages import Stage
from gradwire.limits import Limits

__all__ = ["Description", "describe"]


def describe(
    source: Any,
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    values: bool = False,
    model: nn.Module | None = None,
    key: Key | None = None,
    limits: Limits | None = None,
) -> Description:
    """Joins a network's topology, modules, shapes, settings and values in one description.

    Args:
        source: A model; a record; a tensor, or any nesting of tensors; a stage, or a sequence of
            them; or a message, as a path, a binary file or bytes. No op of a message is run, nor
            of a stage that is given no example.
        example_args, example_kwargs: For a model, what to call it with. Its buffers and the random
            state are left as they were.
        values: For a model, keeps its activations, as `record` does.
        model: For tensors that were computed with no record: names their parameters, and the
            modules that those reveal.
        key, limits: For a message, as in `load`.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if example_args is not None or example_kwargs is not None:
        if not isinstance(source, nn.Module):
            raise TypeError(f"example arguments are for an nn.Module, not {type(source).__name__}")
        return Description(read_call(source, example_of(example_args, example_kwargs), values))
    if values:
        raise TypeError("values=True is for a model and its example. Otherwise pass it to record")
    if isinstance(source, StoredRecord):
        return Description(read_step(source._to_step()))
    if isinstance(source, Record):
        return Description(read_record(source))
    if isinstance(source, bytes | bytearray | memoryview | mmap.mmap):
        return Description(read_message(files.from_buffer(source, key, limits)))
    if isinstance(source, str | os.PathLike) or hasattr(source, "read"):
        with files.reading(source, key=key, limits=limits) as message:
            return Description(read_message(message))
    is_sequence = isinstance(source, list | tuple | nn.Sequential)
    parts: list[Any] = list(source) if is_sequence else [source]
    if parts and all(isinstance(part, Stage) for part in parts):
        return Description(read_stages(parts))
    if isinstance(source, nn.Module):
        raise TypeError(
            "a module has no topology until it runs: pass example arguments, as in "
            "`describe(model, (x,))`, or describe a `gradwire.record(model)` of a call"
        )
    tensors = list(tensors_in(source))
    if not tensors:
        raise TypeError(
            f"describe takes a tensor, a record, a stage or a file, not {type(source).__name__}"
        )
    return Description(read_nodes(tensors, model))
