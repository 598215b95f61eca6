"""Check every byte of some files, and run nothing from them.

A checkpoint's folder stands for every file of its last complete save. If GRADWIRE_KEY is set, each
file must be signed with it. The exit status is 1 if any file is damaged, wrongly signed or cannot
be read. Large files show a progress bar.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gradwire import _C
from gradwire._cli.reading import Source, checkpoint_folder, key_from_environment, opened
from gradwire._format import folders
from gradwire._format.inspection.text import printable
from gradwire._format.signing import SignatureCheck
from gradwire.errors import Error, FormatError

_PROGRESS_FROM = 1 << 26


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="file", help="or a checkpoint's folder, or - for standard input"
    )
    parser.add_argument("--json", action="store_true", help="print a JSON list, with a row a file")
    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="on standard error (default: for large files, on a terminal)",
    )


def run(arguments: argparse.Namespace) -> int:
    rows = []
    for path in arguments.files:
        row: dict[str, Any] = {"file": path, "ok": True, "signature": None, "error": None}
        try:
            if (folder := checkpoint_folder(path)) is not None:
                row["signature"] = _verify_folder(folder, arguments.progress)
            else:
                row["signature"] = _verify(path, arguments.progress)
        except (Error, OSError) as error:
            row.update(ok=False, error=_reason(error))
        rows.append(row)
        if not arguments.json:
            text = f"ok, signature {row['signature']}" if row["ok"] else row["error"]
            print(printable(f"{path}: {text}"), file=sys.stdout if row["ok"] else sys.stderr)
    if arguments.json:
        print(json.dumps(rows, indent=2))
    return 0 if all(row["ok"] for row in rows) else 1


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _verify_folder(folder: str, progress: bool | None) -> str:
    """Its signature is absent if that of any file is."""

    def verified(path: str) -> Any:
        try:
            signatures.append(_verify(path, progress))
        except (Error, OSError) as error:
            raise FormatError(f"{path}: {_reason(error)}") from None
        return folders.listing_of(path)

    signatures: list[str] = []
    manifest = folders.parse_manifest(folder, verified(folders.manifest_path(folder)))
    for rank in range(manifest.ranks):
        for path in manifest.files_of(rank):
            manifest.check_label(verified(path), rank, path)
    return "absent" if "absent" in signatures else signatures[0]


def _verify(path: str, progress: bool | None) -> str:
    """Returns the state of the signature."""
    key = key_from_environment()
    check = None if key is None else SignatureCheck(key)
    with opened(path) as source:
        if check is not None:
            source.listeners.append(check.update)
        message = source.read_metadata()
        size, signed, _ = _C.read_header(source.header)
        if check is not None and not signed:
            raise FormatError("the message has no signature, and GRADWIRE_KEY demands one")
        if progress is None:
            progress = size >= _PROGRESS_FROM and sys.stderr.isatty()
        with _showing_progress(source, printable(path), size, progress):
            message.verify()
        if source.readinto(memoryview(bytearray(1))):
            raise FormatError("more bytes follow the message")
    if check is None:
        return "unchecked" if signed else "absent"
    check.finish()
    return "valid"


@contextmanager
def _showing_progress(source: Source, title: str, size: int, wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return
    from tqdm import tqdm  # type: ignore[import-untyped]

    with tqdm(
        desc=title, total=size, unit="B", unit_scale=True, unit_divisor=1024, leave=False
    ) as bar:
        source.listeners.append(lambda piece: bar.update(len(piece)))
        yield
