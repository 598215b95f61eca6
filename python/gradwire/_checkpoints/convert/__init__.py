"""Moves content between gradwire, torch.save and safetensors files, and notes what is lost.

No code or op from a source is run. Content is found, read, narrowed to one entry if that was asked
for, fitted to the target's format, and written.

- `finding`: the files that a source stands for, which may be a folder or an index of shards.
- `sources`: knows a file's format by its content, and reads it.
- `pickles`: reads a torch.save file, with inert stand-ins for the classes that it names.
- `safetensors_files`: reads and writes that format.
- `entries`: `--select`, and the model in a checkpoint.
- `targets`: what each format can hold, and writing it.
- `losses`: the list of what was left out.
"""

from typing import Any

from gradwire._checkpoints import is_checkpoint, missing_classes
from gradwire._checkpoints.convert import entries, pickles, sources
from gradwire._checkpoints.convert.finding import Source, find
from gradwire._checkpoints.convert.losses import Losses
from gradwire._checkpoints.convert.targets import fit, write

__all__ = ["Losses", "find", "fit", "read", "write"]


def read(
    source: Source, losses: Losses, key: bytes | None, select: str | None = None
) -> tuple[str, Any]:
    """Returns the source's format, and its content or the entry that `select` names."""
    source_format, content = sources.read(source, losses, key)
    if select is not None:
        content = entries.select(content, select, losses)
    elif source.is_checkpoint_folder:
        content = entries.model_of(content, losses)
    if source_format == "torch":
        content = pickles.resolve(content, source.path, select, losses)
    elif not is_checkpoint(content):  # Of a checkpoint, only the model is needed.
        missing_classes.refuse_any(content)
    return source_format, content
