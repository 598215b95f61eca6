"""`spawn`: a module in another interpreter, behind a Remote."""

import inspect
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from gradwire._messages.public import dumps
from gradwire._objects.sending import sent_tensors
from gradwire._replay.context import op_name
from gradwire._serving.client.remote import Remote
from gradwire._serving.server import child
from gradwire._serving.server.serve import serve
from gradwire._sessions.children.environment import Python
from gradwire._sessions.children.process import ChildProcess
from gradwire._transport.settings import Options, check_names, make_settings
from gradwire.errors import GraphError, LinkError

FACTORY_NAME = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
# Callbacks and events stay in their process, and only this user can open the child's socket.
_REFUSED = {"module", "address", "ready", "stepped", "stop", "token", "tls", "options"}
# For the child's `finally` blocks and exit handlers.
_STOP_SECONDS = 5.0


def spawn(
    factory: str, *, args: Sequence[Any] = (), python: Python = None, **serve_options: Any
) -> Remote:
    """Starts an interpreter, and serves there what `factory(*args)` returns.

    The child ends when the Remote is closed or dropped, or this process ends.

    Args:
        factory: "package.module:function". The child looks for it in its own environment, then in
            the current folder and beside the running script.
        args: Anything that `dumps` takes. Tensors go as values.
        python: An interpreter, or a virtual environment's folder. It needs torch and gradwire, and
            sees none of this one's libraries. The default is this interpreter, with its `sys.path`.
        serve_options: As for `serve`. `optimizer` is the name of a function that is given the
            module, and returns its optimizer. The Remote's state dict has the trained weights.

    Raises:
        LinkError: The child did not start. The error has its traceback.
    """
    _check(factory, args, serve_options)
    shared = {name: serve_options[name] for name in Options.__annotations__.keys() & serve_options}
    shared.pop("map_location", None)  # It names the child's devices.
    settings = make_settings(**shared)
    classes = [each for each in settings.allow if isinstance(each, type)]
    request = {
        "factory": factory,
        "args": _by_value(args),
        "folders": _script_folders(),
        "options": serve_options | {"allow": None},
        "classes": [f"{each.__module__}:{each.__qualname__}" for each in classes],
        "ops": [op_name(each) for each in settings.allow if not isinstance(each, type)],
    }
    process = ChildProcess(
        f"the process of {factory}",
        child.__name__,
        timeout=settings.timeout,
        python=python,
        request=dumps(request),
        stop_seconds=_STOP_SECONDS,
    )
    try:
        remote = Remote(process, **shared)
        remote._server.after_close = process.close
        # A child with another release of gradwire is refused here, and not at the first call.
        remote._server.describe()
    except BaseException:
        process.close()
        raise
    return remote


def _check(factory: object, args: object, options: dict[str, Any]) -> None:
    _check_name("spawn", factory)
    if options.get("optimizer") is not None:
        _check_name("optimizer=", options["optimizer"])
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or a list, not {type(args).__name__}")
    known = {*inspect.signature(serve).parameters, *Options.__annotations__} - _REFUSED
    check_names("spawn", options, known)
    if factory in child.importing:
        raise LinkError(
            f"importing {factory} spawns it again, without end: put that call under "
            'if __name__ == "__main__"'
        )


def _check_name(taker: str, name: object) -> None:
    if not (isinstance(name, str) and FACTORY_NAME.fullmatch(name)) or name.startswith("__main__:"):
        raise (ValueError if isinstance(name, str) else TypeError)(
            f'{taker} takes a name that another process can import, "package.module:function", '
            f"and not {name!r}"
        )


def _by_value(args: Sequence[Any]) -> bytes:
    if any(each.grad_fn is not None for each in sent_tensors(args)):
        raise GraphError(
            "a tensor in args= has a history, and no gradient could return to it: pass it to the "
            "Remote's calls, or detach it"
        )
    return dumps(list(args), graph=False)


def _script_folders() -> list[str]:
    """Under `python -m`, the script may lie among this environment's libraries."""
    main = sys.modules.get("__main__")
    script = getattr(main, "__file__", None) if getattr(main, "__spec__", None) is None else None
    return [os.getcwd(), *([os.path.dirname(os.path.realpath(script))] if script else [])]
