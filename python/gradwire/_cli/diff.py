"""Find where two recorded runs part, and whether it is only rounding.

Both records are replayed in float64, so compare only files from a sender that you trust. With one
file, each op's recorded result is checked. The exit status is 0 if the runs are equal or differ by
rounding, and 3 for any other difference. If GRADWIRE_KEY is set, the files must be signed with it.
"""

import argparse
import json
import sys

import gradwire as gw
from gradwire._cli.reading import key_from_environment, refuse_overwriting, source_of, user_path
from gradwire._format import files

RECORD_HELP = "a file with a record, or - for standard input"
_DIFFERENT = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=files.expand, help=RECORD_HELP)
    parser.add_argument("b", type=files.expand, nargs="?", help="the record to compare with it")
    parser.add_argument("-o", "--output", type=user_path, help="also write .html, .json or .txt")
    parser.add_argument("--json", action="store_true", help="print all of it as JSON")
    parser.add_argument("--case", metavar="FOLDER", help="save the blamed op for a bug report")
    add_allow(parser)


def add_allow(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow", action="append", default=[], metavar="OP", help="an op beyond the built-in list"
    )


def run(arguments: argparse.Namespace) -> int:
    paths = [path for path in (arguments.a, arguments.b) if path is not None]
    output = arguments.output
    if output is not None and output.suffix.lower() not in (".html", ".json", ".txt"):
        arguments.usage_error(f"{output} ends in none of .html, .json and .txt")
    refuse_overwriting(arguments, output, paths)
    found = gw.diff(*map(source_of, paths), allow=arguments.allow, key=key_from_environment())
    views = {".txt": found.__repr__, ".json": lambda: json.dumps(found.to_dict(), indent=2)}
    print(views[".json" if arguments.json else ".txt"]())
    if output is not None:
        files.write_all(output, f"{views.get(output.suffix.lower(), found.to_html)()}\n".encode())
    if arguments.case is not None and found.op is None:
        print("gradwire diff: no single op is blamed, so no case was saved", file=sys.stderr)
    elif arguments.case is not None:
        found.save_case(arguments.case)
    return 0 if found.kind in ("equal", "rounding") else _DIFFERENT
