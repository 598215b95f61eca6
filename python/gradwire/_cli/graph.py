"""Show the network in a file, as a table, a page, a picture or data.

It reads a graph or a stage from the file's metadata, and runs none of its ops. The output's suffix
gives its format: .txt, .json, .dot or .html, or with Graphviz installed, .svg, .png or .pdf.
If GRADWIRE_KEY is set, the file must be signed with it.
"""

import argparse
import json
import shutil
import subprocess
import sys

import gradwire as gw
from gradwire._cli.reading import key_from_environment, refuse_overwriting, source_of, user_path
from gradwire._format import files

_PICTURES = ("svg", "png", "pdf")
_FORMATS = ("txt", "json", "dot", "html", *_PICTURES)
_SECONDS_TO_DRAW = 300


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=files.expand, help="a gradwire file, or - for standard input")
    parser.add_argument(
        "-o", "--output", type=user_path, help="the file to write (default: standard output)"
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--format", choices=_FORMATS, help="whatever the suffix (default: txt)")
    formats.add_argument(
        "--json", dest="format", action="store_const", const="json", help="as --format json"
    )
    parser.add_argument("--ops", action="store_true", help="show the ops inside each layer")
    parser.add_argument("--depth", type=int, help="show modules only down to this depth")
    parser.add_argument(
        "--full", action="store_true", help="fold no rows of the table, and let it be of any width"
    )


def run(arguments: argparse.Namespace) -> int:
    output = arguments.output
    kind = arguments.format or ("txt" if output is None else output.suffix[1:].lower())
    if kind not in _FORMATS:
        arguments.usage_error(f"{output} ends in none of {', '.join(_FORMATS)}: give --format")
    if arguments.depth is not None and arguments.depth < 0:
        arguments.usage_error("--depth cannot be negative")
    refuse_overwriting(arguments, output, [arguments.file])
    if kind in _PICTURES and shutil.which("dot") is None:
        raise gw.Error(f"{kind} needs Graphviz's dot program; install that, or write html")
    description = gw.describe(source_of(arguments.file), key=key_from_environment())
    content = _render(description, kind, arguments)
    if output is None and kind == "txt":
        print(content.decode(), end="")  # A table is for the terminal, in that one's encoding.
    else:
        files.write_all(sys.stdout.buffer if output is None else output, content)
    return 0


def _render(description: "gw.Description", kind: str, arguments: argparse.Namespace) -> bytes:
    if kind == "txt":
        table = description.to_table(ops=arguments.ops, depth=arguments.depth, full=arguments.full)
        return f"{table}\n".encode()
    if kind == "json":
        return f"{json.dumps(description.to_dict())}\n".encode()
    if kind == "html":
        return description.to_html().encode()
    source = description.to_dot(ops=arguments.ops, depth=arguments.depth).encode()
    if kind == "dot":
        return source
    try:
        command = ["dot", f"-T{kind}"]
        return subprocess.check_output(command, input=source, timeout=_SECONDS_TO_DRAW)
    except subprocess.SubprocessError as error:
        raise gw.Error(f"{error} Try a smaller --depth, or write html") from error
