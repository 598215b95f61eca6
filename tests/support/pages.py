"""Follows a page of the manual as its reader would, in an empty folder.

The page's fenced blocks are taken in order:

- A `python` block whose first line is a comment with a file's name, such as `# server.py`, is
  written to that file.
- The other `python` blocks form one script, which runs where the last of them stands.
- An `sh` block runs in a shell of its own, and each of its commands must succeed.
- In a `console` block, the commands follow `$ `. The other lines must be what they print on
  standard output, where `...` stands for any text and all white space is alike.
- A block after the line `<!-- background -->` is another terminal: it starts, and the page goes on.
  What it prints is not compared. It must not fail, and it is killed when the page ends.
- The line `<!-- interrupt -->` presses Ctrl-C in those terminals, and waits for them.

Blocks in other languages, such as `text`, are only shown. `python`, `gradwire` and `torchrun` are
those of this interpreter, and each port after `127.0.0.1:` is replaced by a free one.

Importing torch is most of a short script's time. So the page's script, and a block that only runs
scripts with `python`, run in forks that have imported it, unless `forks` is false.
"""

import contextlib
import doctest
import io
import os
import re
import runpy
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from support.processes import in_fresh_process

STEP = re.compile(
    r"^<!-- interrupt -->$|(?P<background><!-- background -->\s*)?"
    r"^ *```(?P<language>python|sh|console)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
FILE_NAME = re.compile(r"# (\w+\.py)\n")
PORT = re.compile(r"(?<=127\.0\.0\.1:)[1-9]\d+")
PROMPTED = re.compile(r"^\$ ((?:.*\\\n)*.*\n)", re.MULTILINE)
ONLY_SCRIPTS = re.compile(r"(python \w+\.py[\w ]*\n)+")
PROGRAMS = {"python": "", "gradwire": "-m gradwire", "torchrun": "-m torch.distributed.run"}
TIMEOUT = 240


def has_examples(text):
    return STEP.search(text) is not None


def follow(text, folder, forks=True):
    """Runs the page's examples in `folder`. A failure names the page's line."""
    text = _with_free_ports(text)
    steps = list(STEP.finditer(text))
    script_blocks = [step for step in steps if _is_part_of_script(step)]
    script, running = "", []
    with tempfile.TemporaryDirectory() as programs, contextlib.ExitStack() as terminals:
        environment = _environment(Path(programs))
        for step in steps:
            if step["language"] is None:
                while running:
                    running.pop().interrupt()
                continue
            line = text.count("\n", 0, step.start("code"))
            code, expected = textwrap.dedent(step["code"]), None
            if step["language"] == "console":
                code, expected = "".join(PROMPTED.findall(code)), PROMPTED.sub("", code)
            elif step["language"] == "python":
                if name := FILE_NAME.match(code):
                    (folder / name[1]).write_text(code)
                    continue
                # Blank lines give each line of code the number that it has in the page.
                if step["background"]:
                    file, code = f"background_{line}.py", "\n" * line + code
                else:
                    script += "\n" * (line - script.count("\n")) + code
                    if step is not script_blocks[-1]:
                        continue
                    file, code = "page.py", script
                (folder / file).write_text(code)
                code = f"python {file}\n"
            if forks and not step["background"] and ONLY_SCRIPTS.fullmatch(code):
                printed = _run_in_forks(code, folder, beside=running)
                assert _matches(expected, printed), (
                    f"the block at line {line + 1} printed\n{printed}"
                )
                continue
            terminal = terminals.enter_context(_Terminal(code, line + 1, folder, environment))
            if step["background"]:
                running.append(terminal)
            else:
                terminal.finish(expected, beside=running)
        for terminal in running:
            terminal.check()


def _run_in_forks(commands, folder, beside):
    try:
        return "".join(
            in_fresh_process(_run_as_main, folder, command.split()[1:], timeout=TIMEOUT)
            for command in commands.splitlines()
        )
    finally:
        for terminal in beside:
            terminal.check()


def _run_as_main(folder, arguments):
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    sys.argv = arguments
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(folder / arguments[0]), run_name="__main__")
    return printed.getvalue()


def _matches(expected, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return expected is None or doctest.OutputChecker().check_output(expected, printed, flags)


def _is_part_of_script(step):
    if step["language"] != "python" or step["background"]:
        return False
    return not FILE_NAME.match(textwrap.dedent(step["code"]))


def _with_free_ports(text):
    with contextlib.ExitStack() as sockets:
        free = {
            port: sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in set(PORT.findall(text))
        }
    return PORT.sub(lambda port: str(free[port[0]]), text)


def _environment(programs):
    for name, arguments in PROGRAMS.items():
        path = programs / name
        path.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        path.chmod(0o755)
    return {**os.environ, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}


class _Terminal(contextlib.AbstractContextManager):
    """A block's commands, in a process group of their own."""

    def __init__(self, commands, line, folder, environment):
        self.commands, self.line = commands, line
        self.files = contextlib.ExitStack()
        self.output, self.errors = (
            self.files.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
            for _ in range(2)
        )
        self.process = subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", commands],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=self.errors,
            start_new_session=True,
        )

    def __exit__(self, *exception):
        # torchrun's ranks have groups of their own, and it ends them on SIGTERM.
        if any(exception) and self.process.poll() is None:
            self._signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
        self._signal(signal.SIGKILL)
        self.process.wait()
        self.files.close()

    def finish(self, expected, beside):
        """Waits for the commands. A server that fails is reported at once, and not its client."""
        for _ in range(TIMEOUT * 2):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0.5)
                break
            for terminal in beside:
                terminal.check()
        assert self.process.poll() == 0, self._report(f"has status {self.process.returncode}")
        assert _matches(expected, _read(self.output)), self._report(f"should print\n{expected}")

    def check(self):
        assert not self.process.poll(), self._report(f"has status {self.process.returncode}")

    def interrupt(self):
        self.check()
        self._signal(signal.SIGINT)
        status = self.process.wait(TIMEOUT)
        assert status in (0, 128 + signal.SIGINT, -signal.SIGINT), self._report("failed on Ctrl-C")

    def _signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def _report(self, problem):
        printed = _read(self.output) + _read(self.errors)
        return f"the block at line {self.line} {problem}\n$ {self.commands}\n{printed}"


def _read(file):
    file.seek(0)
    return file.read()
