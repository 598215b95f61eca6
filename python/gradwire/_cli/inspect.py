"""Show what a file or a checkpoint's folder holds, and which of its bytes disclose what.

Only the metadata is read and checked, so this is quick on any size of file, and safe on any bytes.
Use verify to check the data and the signature.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from gradwire._cli.reading import FILE_OR_FOLDER_HELP, Source, checkpoint_folder
from gradwire._format import appended, files
from gradwire._format.inspection import checkpoints, records
from gradwire._format.inspection.folder_summary import summarize_folder
from gradwire._format.inspection.summary import ROLES, join_appended, summarize
from gradwire._format.inspection.text import (
    count_text,
    printable,
    shape_text,
    size_text,
    table_lines,
)

_MOST_ROWS = 20
_METADATA = "shapes, names, ops, layer settings, plain values and checksums"
_GRAPHS = {
    None: "none: values only",
    "lifted": "with its saved tensors",
    "recorded": "as a record, which the reader computes again",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=files.expand, help=FILE_OR_FOLDER_HELP)
    parser.add_argument("--all", action="store_true", help="list every tensor, op and class")
    parser.add_argument("--json", action="store_true", help="print all of it as JSON")


def run(arguments: argparse.Namespace) -> int:
    if (folder := checkpoint_folder(arguments.file)) is not None:
        summary = summarize_folder(folder)
    else:
        with Source(arguments.file) as source:
            summary = _summarize_file(source)
    if arguments.json:
        print(json.dumps(summary, indent=2))
    else:
        print("\n".join(map(printable, _lines(summary, None if arguments.all else _MOST_ROWS))))
    return 0


def _summarize_file(source: Source) -> dict[str, Any]:
    """Summarizes all messages of a file, or only the first of a pipe, which cannot seek."""
    if source.size < 0:
        return summarize(source.read_metadata(), source.header)
    starts, _, truncation = appended.find_messages(source.fileno(), source.size)
    summaries = []
    for number, start in enumerate(starts, 1):
        source.seek(start)
        with appended.naming_errors(number, start):
            summaries.append(summarize(source.read_metadata(), source.header))
    if truncation is not None:
        print(f"gradwire inspect: {truncation}", file=sys.stderr)
    return join_appended(summaries)


def _facts(summary: dict[str, Any], most: int | None) -> Iterator[tuple[str, str]]:
    def listed(items: list[str]) -> str:
        return ", ".join(items[:most]) + (", ..." if items[most or len(items) :] else "")

    yield "Size", f"{size_text(summary['size'])}, format {summary['version']}"
    yield "Messages", str(summary.get("messages", ""))
    yield "Signed", "yes, but not checked here" if summary["signed"] else "no"
    # A record or a stage is a program too, so a file that has one does not hold only values.
    if summary["graph"] or not (summary["records"] or summary["stages"]):
        yield "Graph", _GRAPHS[summary["graph"]]
    if summary["part_of_folder"]:
        yield "Holds", "only a part of a checkpoint: inspect its folder for the whole"
    elif summary["checkpoint"] is not None:
        yield "Holds", f"a checkpoint of {listed(summary['checkpoint'])}"
    yield "Ranks", str(summary.get("ranks", ""))
    yield "Stages", listed(summary["stages"])
    for record in summary["records"][:most]:
        ops = ", ".join(f"{count:,} {phase}" for phase, count in record["ops"].items()) or "no"
        results = "with" if record["values"] else "without"
        yield "Record", f"{ops} ops, {results} values, from torch {record['torch']}"
        yield "Sources", listed(record["source_files"])
    yield "Codecs", listed(summary["codecs"])
    yield "Ops", listed([f"{count} {name}" for name, count in summary["ops"].items()])
    classes = Counter(item["class"] for item in summary["modules"])
    yield "Modules", listed([f"{count} {name}" for name, count in classes.most_common()])


def _titles(tensors: list[dict[str, Any]]) -> dict[tuple[str | None, int], str]:
    """The title of each tensor, by its file and row. Only a folder's tensors name a file."""
    titles = {(item.get("file"), item["row"]): item["name"] or item["path"] for item in tensors}
    for item in tensors:
        file, row = item.get("file"), item["row"]
        if owner := titles.get((file, item["grad_of"])):
            titles[file, row] = titles[file, row] or f"{owner}.grad"
    return {(file, row): title or f"row {row}" for (file, row), title in titles.items()}


def _tensor_row(tensor: dict[str, Any], title: str) -> list[str]:
    return [
        title,
        "digest only" if tensor["by_reference"] else ", ".join(tensor["roles"]),
        shape_text(tensor["shape"]),
        tensor["dtype"],
        "" if tensor["device"] in ("cpu", None) else tensor["device"],
        size_text(tensor["bytes"]),
    ]


def _lines(summary: dict[str, Any], most: int | None) -> Iterator[str]:
    yield from (f"{title:9}{text}" for title, text in _facts(summary, most) if text)
    usual = ROLES if summary["checkpoint"] is None else checkpoints.ROLES
    usual = records.ROLES if summary["records"] else usual
    meanings = {**ROLES, **usual, "metadata": _METADATA}
    shares = (
        [role, size_text(size), f"{size / summary['size']:.1%}", meanings[role]]
        for role, size in summary["bytes"].items()
        if size or role in usual
    )
    yield ""
    yield from table_lines(("Bytes of", ">Size", ">Share", "Meaning"), shares)
    tensors = sorted(summary["tensors"], key=lambda item: (item["path"] is None, -item["bytes"]))
    if tensors:
        yield ""
        header = ("Tensor", "Role", "Shape", "Dtype", "Device", ">Size")
        titles = _titles(tensors)
        rows = (_tensor_row(item, titles[item.get("file"), item["row"]]) for item in tensors[:most])
        yield from table_lines(header, rows)
    if most is not None and len(tensors) > most:
        yield f"and {count_text(len(tensors) - most, 'more tensor')}; --all lists them"
