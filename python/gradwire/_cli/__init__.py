"""The `gradwire` command.

Each command is a module of this package, named in COMMANDS. Its docstring is its help,
`configure(parser)` declares its arguments and `run(arguments)` returns the exit status, or calls
`arguments.usage_error`. `main` prints a gradwire error or an OSError as one line, with no
traceback.

Every command's module is imported to build the parser, and torch takes seconds to import. So a
command imports torch inside `run`, if at all, and `inspect` and `verify` never do. Importing
`gradwire` itself is quick, since it imports each public name at its first use.

- `reading`: expands a path, opens a message, and reads the signing key from the environment.
- `planning`: the options of `plan` and `split`. `factories` makes their model, and `serve`'s.
- `tier`: the body of `serve`. A tier is one server in a chain of stages.
- `hosting`: the signals and the connection options of `serve`, `worker` and `status`.
- `tier_files`: the files that `serve` resumes from and writes.
- `demo`: a package, since it has a file for each of its two processes, `sender` and `receiver`.
"""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from gradwire._format.inspection.text import printable
from gradwire.errors import Error

COMMANDS = [
    "demo",
    "plan",
    "split",
    "serve",
    "worker",
    "status",
    "inspect",
    "verify",
    "graph",
    "diff",
    "replay",
    "convert",
]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status: 0, 1 for a failure, 2 for wrong usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot encode is escaped, as it is on standard error.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # A reader such as `head` has left. Python would flush once more on exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Error, OSError) as error:
        print(printable(f"gradwire {arguments.command}: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


class _Version(argparse.Action):
    """argparse's own action would have every command pay for reading the package's metadata."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"gradwire {version('gradwire')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gradwire",
        description="Send a PyTorch tensor to another process with its backward graph.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            name, help=description.partition("\n")[0], description=description
        )
        module.configure(command)
        command.set_defaults(run=module.run, usage_error=command.error)
    return parser
