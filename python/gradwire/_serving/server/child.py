"""The server that `spawn` starts in a `ChildProcess`."""

import contextlib
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from gradwire._messages.public import load, loads
from gradwire._serving.server.serve import ParentAddress, serve
from gradwire._sessions.children.process import REQUEST_FILE
from gradwire.limits import Limits

importing: list[str] = []
"""The factory whose module this process is importing, if any."""


def main(path: str, ready: Callable[[str], object]) -> None:
    request_path = os.path.join(os.path.dirname(path), REQUEST_FILE)
    request = load(request_path, allow=[Limits])
    os.unlink(request_path)
    # They come last, so that nothing in them hides a library of this environment.
    sys.path += request["folders"]
    importing.append(request["factory"])
    factory = pkgutil.resolve_name(request["factory"])
    importing.clear()
    options = request["options"] | {"allow": _find_allowed(request["classes"]) + request["ops"]}
    args = loads(request.pop("args"), allow=options["allow"])
    if isinstance(factory, nn.Module) and args:
        raise TypeError(f"{request['factory']} is a module, and no factory that takes args=")
    module = factory if isinstance(factory, nn.Module) else factory(*args)
    del args
    if options.get("optimizer") is not None:
        options["optimizer"] = pkgutil.resolve_name(options["optimizer"])(module)
    serve(module, ParentAddress(path, None), ready=ready, **options)


def _find_allowed(names: list[str]) -> list[Any]:
    """The caller may allow classes that this environment lacks."""
    found = []
    for name in names:
        with contextlib.suppress(AttributeError, ImportError, ValueError):
            found.append(pkgutil.resolve_name(name))
    return found
