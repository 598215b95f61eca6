"""Send a PyTorch tensor to another process with its backward graph."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradwire.errors import Error, FormatError, GraphError, LimitError, LinkError, LinkTimeout
from gradwire.limits import Limits

if TYPE_CHECKING:
    from gradwire._link.client.remote import Remote
    from gradwire._link.links import Link, Ticket
    from gradwire._link.listening import Listener, connect, listen
    from gradwire._link.server.serving import serve
    from gradwire.capture.origins import module_of
    from gradwire.capture.record import Record, record
    from gradwire.checkpoints import load_checkpoint, save_checkpoint
    from gradwire.collectors import leaves
    from gradwire.description import Description, describe
    from gradwire.messages import dumps, load, loads, save
    from gradwire.parcel import Parcel
    from gradwire.replies import backward, dumps_grads
    from gradwire.stages import Stage, merge, split, stage

__all__ = [
    "Description",
    "Error",
    "FormatError",
    "GraphError",
    "LimitError",
    "Limits",
    "Link",
    "LinkError",
    "LinkTimeout",
    "Listener",
    "Parcel",
    "Record",
    "Remote",
    "Stage",
    "Ticket",
    "backward",
    "connect",
    "describe",
    "dumps",
    "dumps_grads",
    "leaves",
    "listen",
    "load",
    "load_checkpoint",
    "loads",
    "merge",
    "module_of",
    "record",
    "save",
    "save_checkpoint",
    "serve",
    "split",
    "stage",
]

# These are imported at first use, so that reading a file's metadata does not import torch.
_EXPORTS = {
    "capture.origins": ("module_of",),
    "capture.record": ("Record", "record"),
    "checkpoints": ("load_checkpoint", "save_checkpoint"),
    "collectors": ("leaves",),
    "description": ("Description", "describe"),
    "_link.links": ("Link", "Ticket"),
    "_link.listening": ("Listener", "connect", "listen"),
    "_link.client.remote": ("Remote",),
    "_link.server.serving": ("serve",),
    "messages": ("dumps", "load", "loads", "save"),
    "parcel": ("Parcel",),
    "replies": ("backward", "dumps_grads"),
    "stages": ("Stage", "merge", "split", "stage"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _EXPORTS.items():
            if name in names:
                globals()[name] = getattr(import_module(f"gradwire.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'gradwire' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
