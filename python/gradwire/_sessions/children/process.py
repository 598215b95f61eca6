"""Starts a server in a child process, hears how it ends, and ends it."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import IO, Any

from gradwire._sessions.children import environment
from gradwire._sessions.threads import start_thread
from gradwire._transport.address import Address
from gradwire.errors import LinkError, LinkTimeout

REQUEST_FILE = "request"

_LAUNCHER = os.path.join(os.path.dirname(__file__), "launcher.py")
# Importing torch and loading a model takes longer than a short link's timeout.
_START_SECONDS = 300.0
# For the guard to reap a server that it has killed.
_REAP_SECONDS = 10.0

_children: "weakref.WeakSet[ChildProcess]" = weakref.WeakSet()


def _disown_after_fork() -> None:
    """A DataLoader's worker that kept the pipe open would keep the server alive."""
    for child in _children:
        child.disown()


os.register_at_fork(after_in_child=_disown_after_fork)


class _Watcher:
    """Reads the launcher's reports, and reaps it. It does not keep its `ChildProcess` alive."""

    def __init__(self, process: subprocess.Popen[bytes], reports: IO[bytes], folder: str) -> None:
        self.is_ready = False
        self.fate: str | None = None
        self.has_news = threading.Event()
        self._process, self._reports, self._folder = process, reports, folder
        self.thread = start_thread("child", self._watch)

    def _watch(self) -> None:
        report: dict[str, Any] = {}
        with self._reports, contextlib.suppress(ValueError):
            while "status" not in report and (line := self._reports.readline()):
                report = json.loads(line)
                if "ready" in report:
                    self.is_ready = True
                    self.has_news.set()
        self.kill()
        status = self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
        self.fate = _describe(report.get("status", status), report.get("output", "").strip())
        self.has_news.set()

    def kill(self) -> None:
        """Until the launcher is reaped, no other group can have its number."""
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)


def _describe(status: int, output: str) -> str:
    how = f"exited with status {status}"
    if status < 0:
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
    if status == -signal.SIGKILL:
        how += ", as happens when memory runs out"
    return f"{how}. It last printed:\n{output}" if output else how


class ChildProcess(Address):
    """Runs `module.main(path, ready, *arguments)`, which serves on the Unix socket at `path`.

    This object is that socket's address, so a session that dials it keeps the child alive. The
    child ends when this is closed or dropped, or this process ends. `request` is left beside the
    socket, in REQUEST_FILE. After SIGTERM, the server has `stop_seconds` before it is killed.
    """

    def __init__(
        self,
        name: str,
        module: str,
        arguments: Sequence[object] = (),
        *,
        timeout: float,
        python: environment.Python = None,
        request: bytes = b"",
        stop_seconds: float = 0.0,
    ) -> None:
        interpreter = environment.find_interpreter(python)
        self._name, self._stop_seconds, self._is_own = name, stop_seconds, True
        with contextlib.ExitStack() as unless_started:
            folder = tempfile.mkdtemp(prefix="gradwire-", dir=environment.folder_for_sockets())
            unless_started.callback(shutil.rmtree, folder, ignore_errors=True)
            super().__init__(os.path.join(folder, "socket"), None)
            with open(os.path.join(folder, REQUEST_FILE), "wb") as file:
                file.write(request)
            own_end, its_end = os.pipe()
            reports = unless_started.enter_context(open(own_end, "rb"))
            launch = _LAUNCHER, its_end, folder, stop_seconds, module, *arguments
            try:
                process = subprocess.Popen(
                    [interpreter, "-u", *map(str, launch)],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    pass_fds=[its_end],
                    env=environment.variables_for(interpreter),
                    # Ctrl-C is for the user's program, which may go on to save the weights.
                    start_new_session=True,
                )
            except OSError as error:
                raise LinkError(f"{name} could not be started: {error}") from None
            finally:
                os.close(its_end)
            unless_started.pop_all()
        assert process.stdin is not None
        # At exit, the last step must get through first. The system then closes the pipe.
        weakref.finalize(self, process.stdin.close).atexit = False
        self._lifeline = process.stdin
        _children.add(self)
        self._watcher = _Watcher(process, reports, folder)
        try:
            self._wait_until_ready(max(timeout, _START_SECONDS))
        except BaseException:
            self.close()
            raise

    def _wait_until_ready(self, seconds: float) -> None:
        if not self._watcher.has_news.wait(seconds):
            raise LinkTimeout(f"{self._name} was not ready in {seconds:g} s: raise timeout=")
        if not self._watcher.is_ready:
            raise LinkError(f"{self._name} did not start: it {self._watcher.fate}")

    def resolve(self, *, has_token: bool) -> list[tuple[socket.AddressFamily, Any]]:
        """Once the child has ended, whoever dials it is told how, and stops trying."""
        if not self._is_own:
            if not os.path.exists(self.host):
                raise LinkError(f"{self._name} has ended")
        elif self._lifeline.closed:
            raise LinkError(f"{self._name} has been closed")
        elif self._watcher.fate is not None:
            raise LinkError(f"{self._name} {self._watcher.fate}")
        return super().resolve(has_token=has_token)

    def close(self) -> None:
        """Returns once the process has ended."""
        if self._is_own:
            self._lifeline.close()
            self._watcher.thread.join(self._stop_seconds + _REAP_SECONDS)
            self._watcher.kill()

    def disown(self) -> None:
        self._is_own = False
        self._lifeline.close()
