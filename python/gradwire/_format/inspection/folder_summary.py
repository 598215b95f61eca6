"""Summarizes a checkpoint's folder, by adding up the files of its last complete save."""

from collections.abc import Iterator
from typing import Any

from gradwire import _C
from gradwire._format import files, folders
from gradwire._format.inspection import checkpoints
from gradwire._format.inspection.summary import add_up, summarize


def summarize_folder(folder: str) -> dict[str, Any]:
    path = folders.manifest_path(folder)
    manifest = folders.parse_manifest(folder, folders.listing_of(path))
    parts = {path: _summarize_file(path)}
    with folders.reading_checkpoint(TypeError, ValueError):
        roles = checkpoints.leading_roles(_stored_roles(manifest))
        for rank in range(manifest.ranks):
            description, data = manifest.files_of(rank)
            pieces = folders.listing_of(data)["pieces"]
            rows = [(term.details, roles[name]) for (name, _), term in pieces.items()]
            parts[description] = _summarize_file(description)
            parts[data] = _summarize_file(data, rows)
            names = {term.details: _title(*key) for key, term in pieces.items()}
            for tensor in parts[data]["tensors"]:
                tensor["path"] = names.get(tensor["row"], tensor["path"])
    summaries = list(parts.values())
    return add_up(summaries) | {
        "checkpoint": list(
            dict.fromkeys(x for each in summaries for x in each["checkpoint"] or ())
        ),
        "tensors": [row | {"file": path} for path in parts for row in parts[path]["tensors"]],
        "ranks": manifest.ranks,
        "part_of_folder": False,
    }


def _summarize_file(path: str, roles: list[tuple[int, str]] | None = None) -> dict[str, Any]:
    with open(path, "rb") as file, files.reading(path) as message:
        return summarize(message, file.read(_C.HEADER_SIZE), roles)


def _stored_roles(manifest: folders.Manifest) -> Iterator[tuple[str, str]]:
    """Yields the name of each stored tensor with each of its roles."""
    for rank in range(manifest.ranks):
        paths = manifest.files_of(rank)
        description, data = map(folders.listing_of, paths)
        manifest.check_label(description, rank, paths.description)
        manifest.check_label(data, rank, paths.data)
        for path, role in checkpoints.roles_by_path(description):
            yield data["names"][path], role


def _title(name: str, offsets: tuple[int, ...]) -> str:
    path = folders.path_in(name)
    return f"{path} from {list(offsets)}" if any(offsets) else path
