"""The files that a source stands for: itself, the shards of an index, or the model in a folder."""

import dataclasses
import json
import re
from pathlib import Path, PurePath

from gradwire._format.folders import MANIFEST, folder_of
from gradwire._format.foreign import format_by_suffix
from gradwire._format.inspection.text import some_of
from gradwire.errors import Error, FormatError

# What Hugging Face's libraries call a model's weights. They prefer the first of each pair, and a
# file to its index. A folder that has names of two pairs has two sets of weights.
_USUAL_NAMES = [
    ("model.safetensors", "pytorch_model.bin"),
    ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    ("adapter_model.safetensors", "adapter_model.bin"),
]
# It matches model.bin.index.json, model.fp16.bin.index.json and model.bin.index.fp16.json.
_INDEX = re.compile(r".*\.index(\.\w+)?\.json", re.IGNORECASE)
_SHARD = re.compile(r"(.*\D|)(\d+)-of-(\d+)(\D.*)")
_LARGEST_INDEX = 1 << 28


@dataclasses.dataclass
class Source:
    path: Path  # What errors name: the file, the index, or the folder of shards that have none.
    files: list[Path]
    is_sharded: bool = False
    # Each tensor's shard, as the index lists it. It is empty for shards that have no index.
    places: dict[str, Path] = dataclasses.field(default_factory=dict)
    is_checkpoint_folder: bool = False  # Whether `save_checkpoint(group=)` wrote it.


def find(path: Path) -> Source:
    if (folder := folder_of(str(path))) is not None:
        return Source(Path(folder), _files_in(Path(folder)), is_checkpoint_folder=True)
    return _in_folder(path) if path.is_dir() else _of_file(path)


def _files_in(checkpoint: Path) -> list[Path]:
    """All files of a checkpoint's folder, none of which the target may overwrite."""
    return [*checkpoint.glob(MANIFEST), *checkpoint.glob("save-*/*.gw")]


def _of_file(path: Path) -> Source:
    with path.open("rb") as file:
        start = file.read(64)
    # The length at the start of a safetensors file may look like a brace, but has zero bytes.
    if (start.lstrip().startswith(b"{") and b"\0" not in start) or _INDEX.fullmatch(path.name):
        return _of_index(path)
    return Source(path, [path])


def _of_index(path: Path) -> Source:
    try:
        with path.open("rb") as file:
            names = json.loads(file.read(_LARGEST_INDEX))["weight_map"]
        shards = {name: PurePath(shard) for name, shard in names.items()}
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise FormatError(f"{path} is not valid JSON, as an index of shards is: {error}") from error
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(
            f'{path} is not an index of shards, which is JSON with a "weight_map": {error!r}'
        ) from error
    for shard in shards.values():
        if shard.is_absolute() or ".." in shard.parts:
            raise FormatError(f"{path} names a shard outside its folder: {shard}")
    places = {name: path.parent / shard for name, shard in shards.items()}
    if not places:
        raise FormatError(f"{path} lists no tensor")
    files = list(dict.fromkeys(places.values()))
    if missing := [file.relative_to(path.parent) for file in files if not file.is_file()]:
        raise FormatError(f"{path} names shards that are missing: {some_of(missing)}")
    return Source(path, files, True, places)


def _in_folder(folder: Path) -> Source:
    if (folder / ".metadata").exists() and any(folder.glob("*.distcp")):
        raise Error(
            f"{folder} was written by torch.distributed.checkpoint. Make one file of it first: "
            "python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER FILE"
        )
    present = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
    files = {each.name: each for each in present if not each.is_dir()}
    usual = ([x + end for x in pair for end in ("", ".index.json")] for pair in _USUAL_NAMES)
    choices = [name for names in usual if (name := next(filter(files.get, names), None))]
    choices = choices or [name for name in files if _INDEX.fullmatch(name)]
    if not choices:
        choices = [name for name, file in files.items() if format_by_suffix(file)]
        if shards := _numbered_shards(folder, choices):
            return Source(folder, shards, True)
    if len(choices) == 1:
        return _of_file(files[choices[0]])
    if choices:
        raise Error(f"{folder} holds several sets of weights; name one: {some_of(choices, 10)}")
    inner = some_of((each.name for each in present if each.is_dir()), 10)
    advice = f"; try one of its folders: {inner}" if inner else ""
    raise Error(f"{folder} holds no file of weights and no index of shards{advice}")


def _numbered_shards(folder: Path, names: list[str]) -> list[Path]:
    """The files of the only series such as model-00001-of-00003.bin, which must be complete."""
    found = [match for name in names if (match := _SHARD.fullmatch(name))]
    if len({match.group(1, 3, 4) for match in found}) != 1:
        return []
    if len(found) != int(found[0][3]):
        raise FormatError(f"{folder} holds {len(found)} of {int(found[0][3])} shards")
    shards = {int(match[2]): folder / match[0] for match in found}
    if sorted(shards) not in ([*range(len(found))], [*range(1, len(found) + 1)]):
        raise FormatError(f"{folder} has shards whose numbers are not 1 to {len(found)}")
    return [shards[number] for number in sorted(shards)]
