"""What a child interpreter runs first. It is run by its path, and may not have gradwire.

Its arguments are the descriptor for reports, the server's folder, the seconds that the server gets
to stop, a module, and more arguments for that module's `main`. A report is a line of JSON. Pythons
that are too old for gradwire must be able to parse this file, in order to say so.
"""

import sys

# Python has put this file's folder there, whose modules could hide others.
if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]

import contextlib
import faulthandler
import importlib
import importlib.util
import json
import os
import select
import shutil
import signal
import threading
import traceback

_LAST_BYTES = 8000
# How long the rest of the server's output is waited for. What it started may hold the pipe open.
_OUTPUT_SECONDS = 0.25


def _report(descriptor: int, **members: object) -> None:
    with contextlib.suppress(OSError):
        os.write(descriptor, json.dumps(members).encode() + b"\n")


def _lack(module: str) -> str:
    """What this interpreter lacks to run `module`, if anything."""
    if sys.version_info < (3, 11):  # noqa: UP036
        return f"{sys.executable} is Python {sys.version.split()[0]}, and gradwire needs 3.11"
    if missing := [name for name in ("torch", "gradwire") if not importlib.util.find_spec(name)]:
        return f"{sys.executable} lacks {' and '.join(missing)}, which must be installed for it too"
    try:
        if importlib.util.find_spec(module):
            return ""
    except ModuleNotFoundError as error:
        if not module.startswith(f"{error.name}."):
            raise
    return f"{sys.executable} has another release of gradwire: install the same one for both"


def _serve(reports: int, folder: str, module: str, arguments: "list[str]") -> None:
    def ready(_: str) -> None:
        _report(reports, ready=True)
        os.close(reports)  # So that the caller notices if the guard is killed.

    faulthandler.enable()
    del sys.argv[1:]
    try:
        if problem := _lack(module):
            sys.exit(problem)
        main = importlib.import_module(module).main
        main(os.path.join(folder, "socket"), ready, *arguments)
    except BaseException as error:
        if isinstance(error, SystemExit):
            print(error, file=sys.stderr)
        else:
            traceback.print_exc()
        # An ordinary exit would wait for any thread that the user's code has started.
        os._exit(1)


def _pass_on(errors: int, last: bytearray) -> None:
    while piece := os.read(errors, 1 << 16):
        last[:] = (last + piece)[-_LAST_BYTES:]
        with contextlib.suppress(OSError):
            while piece:
                piece = piece[os.write(2, piece) :]


def _guard(server: int, errors: int, reports: int, seconds: float) -> None:
    """It is a process of its own, so it acts even if the server never lets go of the GIL."""
    last = bytearray()
    passing = threading.Thread(target=_pass_on, args=(errors, last), daemon=True)
    passing.start()
    threading.Thread(target=_end_with_caller, args=(server, seconds), daemon=True).start()
    status = os.waitpid(server, 0)[1]
    passing.join(_OUTPUT_SECONDS)
    code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    _report(reports, status=code, output=last.decode(errors="replace"))


def _end_with_caller(server: int, seconds: float) -> None:
    while os.read(0, 1):
        pass
    with contextlib.suppress(ProcessLookupError):
        os.kill(server, signal.SIGTERM)
        select.select([], [], [], seconds)
        os.kill(server, signal.SIGKILL)


def main(reports: int, folder: str, seconds: float, module: str, arguments: "list[str]") -> None:
    os.set_inheritable(reports, False)
    # If the caller ignores these, so would this process and the server.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    errors, server_errors = os.pipe()
    if (server := os.fork()) == 0:
        for descriptor, number in (os.open(os.devnull, os.O_RDONLY), 0), (server_errors, 2):
            os.dup2(descriptor, number)
            os.close(descriptor)
        os.close(errors)
        return _serve(reports, folder, module, arguments)
    try:
        # A job's scheduler signals every process, and the server may need its time to stop.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.close(server_errors)
        _guard(server, errors, reports, seconds)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        # The caller made this group for the server, so it also holds whatever that has started.
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]), sys.argv[4], sys.argv[5:])
