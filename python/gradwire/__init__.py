"""Send a PyTorch tensor to another process with its backward graph."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradwire.errors import Error, FormatError, GraphError, LimitError, LinkError, LinkTimeout
from gradwire.limits import Limits

if TYPE_CHECKING:
    from gradwire._capture.modules.origins import module_of
    from gradwire._capture.recorder.record import Record, record
    from gradwire._checkpoints import load_checkpoint, save_checkpoint
    from gradwire._describe import Description, describe
    from gradwire._diff import Diff, diff, replay
    from gradwire._links.link import Link, Ticket
    from gradwire._links.listener import Listener, connect, listen
    from gradwire._messages.collectors import leaves
    from gradwire._messages.parcel import Parcel
    from gradwire._messages.public import dumps, load, loads, save
    from gradwire._messages.replies import backward, dumps_grads
    from gradwire._messages.store import Store
    from gradwire._messages.store import open as open
    from gradwire._objects.classes import register
    from gradwire._offload.offload import Offload, offload
    from gradwire._offload.pretrained import offload_pretrained
    from gradwire._offload.worker.main import worker
    from gradwire._plan import Plan, plan
    from gradwire._serving.client.remote import Remote
    from gradwire._serving.server.serve import serve
    from gradwire._serving.spawn import spawn
    from gradwire._stages import Stage, merge, split, stage

# `open` is public too, but `from gradwire import *` must not replace the built-in one.
__all__ = [
    "Description",
    "Diff",
    "Error",
    "FormatError",
    "GraphError",
    "LimitError",
    "Limits",
    "Link",
    "LinkError",
    "LinkTimeout",
    "Listener",
    "Offload",
    "Parcel",
    "Plan",
    "Record",
    "Remote",
    "Stage",
    "Store",
    "Ticket",
    "backward",
    "connect",
    "describe",
    "diff",
    "dumps",
    "dumps_grads",
    "leaves",
    "listen",
    "load",
    "load_checkpoint",
    "loads",
    "merge",
    "module_of",
    "offload",
    "offload_pretrained",
    "plan",
    "record",
    "register",
    "replay",
    "save",
    "save_checkpoint",
    "serve",
    "spawn",
    "split",
    "stage",
    "worker",
]

# Such a Python would load an extension that was built for another, and crash in it.
if "t" in getattr(sys, "abiflags", ""):
    raise ImportError("gradwire does not support free-threaded Python; use a build with the GIL")

# A pickle names modules, and stored ones must open wherever the code has moved since.
__path__.append(f"{__path__[0]}/_pickled_names")

# These are imported at first use, so that reading a file's metadata does not import torch.
_EXPORTS = {
    "_capture.modules.origins": ("module_of",),
    "_capture.recorder.record": ("Record", "record"),
    "_checkpoints": ("load_checkpoint", "save_checkpoint"),
    "_messages.collectors": ("leaves",),
    "_describe": ("Description", "describe"),
    "_diff": ("Diff", "diff", "replay"),
    "_links.link": ("Link", "Ticket"),
    "_links.listener": ("Listener", "connect", "listen"),
    "_serving.client.remote": ("Remote",),
    "_serving.server.serve": ("serve",),
    "_serving.spawn": ("spawn",),
    "_offload.offload": ("Offload", "offload"),
    "_offload.pretrained": ("offload_pretrained",),
    "_offload.worker.main": ("worker",),
    "_messages.public": ("dumps", "load", "loads", "save"),
    "_objects.classes": ("register",),
    "_messages.parcel": ("Parcel",),
    "_messages.replies": ("backward", "dumps_grads"),
    "_messages.store": ("Store", "open"),
    "_plan": ("Plan", "plan"),
    "_stages": ("Stage", "merge", "split", "stage"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _EXPORTS.items():
            if name in names:
                globals()[name] = getattr(import_module(f"gradwire.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'gradwire' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "open"]
