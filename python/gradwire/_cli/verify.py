"""Check every byte of some files, and run nothing from them.

A file may hold several appended messages. A checkpoint's folder stands for every file of its last
complete save. If GRADWIRE_KEY is set, each message must be signed with it. The exit status is 1 if
any file is damaged, wrongly signed or cannot be read. Large files show a progress bar.
"""

import argparse
import json
import sys
from typing import Any

from gradwire import _C
from gradwire._cli.reading import (
    FILE_OR_FOLDER_HELP,
    Source,
    checkpoint_folder,
    key_from_environment,
)
from gradwire._format import appended, files, folders, steps
from gradwire._format.inspection import listings
from gradwire._format.inspection.text import printable
from gradwire._format.signing import SignatureCheck
from gradwire.errors import Error, FormatError

_PROGRESS_FROM = 1 << 26


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=files.expand, nargs="+", help=FILE_OR_FOLDER_HELP)
    parser.add_argument("--json", action="store_true", help="print a JSON list, with a row a file")
    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="on standard error (default: for large files, on a terminal)",
    )


def run(arguments: argparse.Namespace) -> int:
    rows = []
    for path in arguments.file:
        row: dict[str, Any] = {"file": path, "ok": True, "signature": None, "error": None}
        try:
            if (folder := checkpoint_folder(path)) is not None:
                signatures = _verify_folder(folder, arguments.progress)
            else:
                signatures = _verify(path, arguments.progress)
            row["signature"] = "absent" if "absent" in signatures else signatures[0]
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


def _verify_folder(folder: str, progress: bool | None) -> list[str]:
    def verified(path: str) -> Any:
        try:
            signatures.extend(_verify(path, progress))
        except (Error, OSError) as error:
            raise FormatError(f"{path}: {_reason(error)}") from None
        return folders.listing_of(path)

    signatures: list[str] = []
    manifest = folders.parse_manifest(folder, verified(folders.manifest_path(folder)))
    for rank in range(manifest.ranks):
        for path in manifest.files_of(rank):
            manifest.check_label(verified(path), rank, path)
    return signatures


def _verify(path: str, progress: bool | None) -> list[str]:
    """Returns the state of each message's signature."""
    key, start = key_from_environment(), 0
    signatures: list[str] = []
    with Source(path) as source, _progress_bar(printable(path), source.size, progress) as bar:
        source.listeners["progress"] = lambda piece: bar.update(len(piece))
        while True:
            with appended.naming_errors(len(signatures) + 1, start):
                try:
                    signatures.append(_verify_next(source, key))
                except EOFError:
                    if not signatures:
                        raise
                    return signatures
            start += _C.read_header(source.header).size


def _verify_next(source: Source, key: bytes | None) -> str:
    check = None if key is None else SignatureCheck(key)
    if check is not None:
        source.listeners["signature"] = check.update
    message = source.read_metadata()
    signed = _C.read_header(source.header).is_signed
    if check is not None and not signed:
        raise FormatError("the message has no signature, and GRADWIRE_KEY demands one")
    message.verify()
    # A record has tables of its own, which must fit its program.
    list(steps.listed_in(listings.object_of(message)))
    if check is None:
        return "unchecked" if signed else "absent"
    check.finish()
    return "valid"


def _progress_bar(title: str, size: int, is_wanted: bool | None) -> Any:
    from tqdm import tqdm  # type: ignore[import-untyped]

    if is_wanted is None:
        is_wanted = size >= _PROGRESS_FROM and sys.stderr.isatty()
    in_bytes = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
    return tqdm(desc=title, total=max(size, 0), leave=False, disable=not is_wanted, **in_bytes)
