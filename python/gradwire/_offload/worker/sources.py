"""Finds and opens the weights that a client has the worker read: on its disk, or on the hub."""

import importlib
import io
import json
import os
import re
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm  # type: ignore[import-untyped]

from gradwire import _C
from gradwire._messages.public import load
from gradwire._remote_tensors.tensor import Geometry
from gradwire._sessions.threads import start_thread
from gradwire._transport.frames import describe_error
from gradwire.errors import GraphError

HUB_PREFIX = "hf://"
# What transformers and diffusers call a model's weights.
_STEMS = ("model", "diffusion_pytorch_model")
_HUB_OPTIONS = ("revision", "subfolder", "local_files_only", "force_download")
_CONFIGS = ("config.json", "generation_config.json")

Find = Callable[[str], Path | None]
"""Gives the path of a model's file of this name, if the model has one."""


class Access(NamedTuple):
    """What a worker's clients may have it read."""

    folder: Path | None
    """Relative sources are inside it."""
    hub: bool
    is_confined: bool = True
    """Whether nothing outside that folder may be read."""

    def resolve(self, path: str | Path) -> Path:
        """It checks a path after following its links, and before seeing whether it exists."""
        if self.folder is None:
            raise GraphError("this worker reads no files: start it with --weights FOLDER")
        found = Path(os.path.realpath(self.folder / os.path.expanduser(path)))
        if self.is_confined and not found.is_relative_to(self.folder):
            raise GraphError("it leads out of the folder that the worker has as --weights")
        return found


class Location(NamedTuple):
    """The body of an OpenSource request. All but the first two are as in `from_pretrained`."""

    name: str
    is_pretrained: bool = False
    """Whether it may name a model on the hub without a prefix, and its configs are wanted."""
    revision: str | None = None
    subfolder: str | None = None
    variant: str | None = None
    local_files_only: bool | None = None
    force_download: bool | None = None


class Weight(NamedTuple):
    mapped: Tensor
    """No session may keep it, since a mapping changes or vanishes if its file is overwritten."""
    path: Path
    file_id: Hashable
    start: int | None
    """Where its bytes begin in a safetensors file."""

    def read(self) -> Tensor:
        """Returns a contiguous copy on the CPU."""
        copy = torch.empty(self.mapped.shape, dtype=self.mapped.dtype, device="cpu")
        _C.prefer_huge_pages(copy)
        with self.path.open("rb") as file:
            if self.start is not None:
                file.seek(self.start)
                file.readinto(_C.memory_of(copy))
            elif _id_of(self.path) == self.file_id:
                copy.copy_(self.mapped)
        if _id_of(self.path) != self.file_id:
            raise GraphError(f"{self.path.name} has changed while its weights were being read")
        return copy


def _id_of(path: Path) -> Hashable:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def contiguous_geometry(shape: Sequence[int], dtype: torch.dtype) -> Geometry:
    return Geometry.of(torch.empty(shape, dtype=dtype, device="meta"))


class Source:
    """It opens on a thread of its own, so that a download holds up no other client."""

    def __init__(self, access: Access, location: Location) -> None:
        self.weights: dict[str, Weight] = {}
        self._access, self._location = access, location
        self._configs: dict[str, str] = {}
        self._download: Any = None
        self._problem: str | None = None
        self._network_problem = ""
        self._thread = start_thread("source", self._open)

    def answer(self) -> dict[str, Any]:
        """The shapes and dtypes of its weights, or until it has those, the download's progress."""
        self._thread.join(0.01)
        if self._thread.is_alive():
            bar = self._download
            return {"progress": None if bar is None else (bar.desc, bar.n, bar.total)}
        if self._problem is not None:
            raise GraphError(f"{self._location.name} cannot be read: {self._problem}")
        listed = {name: (tuple(x.mapped.shape), x.mapped.dtype) for name, x in self.weights.items()}
        return {"weights": listed, "configs": self._configs}

    def _open(self) -> None:
        try:
            for path in self._paths():
                weights = _open_file(path)
                if repeated := weights.keys() & self.weights.keys():
                    raise GraphError(f"more than one of its files has {min(repeated)}")
                self.weights |= weights
        except Exception as error:
            self._problem = describe_error(error)

    def _paths(self) -> list[Path]:
        name, is_pretrained, _, _, variant, *_ = self._location
        if any(re.search(r"^/|(^|/)\.\.(/|$)", each or "") for each in self._location[2:5]):
            raise GraphError('a revision, subfolder or variant may not begin with "/" or have ".."')
        access, subfolder = self._access, self._location.subfolder or ""
        may_be_on_hub = is_pretrained and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
        is_here = access.folder is not None and not name.startswith(HUB_PREFIX)
        if name.startswith(HUB_PREFIX) or (
            may_be_on_hub and not (is_here and access.resolve(name).exists())
        ):
            find, others = self._on_hub(name.removeprefix(HUB_PREFIX)), []
        elif (path := access.resolve(Path(name, subfolder))).is_file():
            return [path]
        elif path.is_dir():
            others = [x.name for x in sorted(path.iterdir()) if x.suffix in (".safetensors", ".gw")]

            def find(file: str) -> Path | None:
                return found if (found := access.resolve(path / file)).is_file() else None
        else:
            raise GraphError("the worker has no such file or folder")
        for file in _CONFIGS if is_pretrained else ():
            if config := find(file):
                self._configs[file] = config.read_text("utf-8")
        if is_pretrained and find("adapter_config.json"):
            raise GraphError("it has an adapter: load its base, then PeftModel.from_pretrained")
        # `from_pretrained` reads only the usual names. With others, it would draw what they lack.
        suffix = f".{variant}" if variant else ""
        files = _weight_files(find, suffix) or ([] if is_pretrained or variant else others)
        paths = {file: find(file) for file in files or [f"model{suffix}.safetensors"]}
        if missing := [file for file, path in paths.items() if path is None]:
            raise GraphError(f"it has no {missing[0]}{self._network_problem}")
        return list(filter(None, paths.values()))

    def _on_hub(self, repository: str) -> Find:
        if not self._access.hub:
            raise GraphError("this worker does not have it, and downloads only if it has --hub")
        hub, source = _optional("huggingface_hub"), self

        class Download(tqdm):  # type: ignore[misc]
            def __init__(self, **options: Any) -> None:
                known = {name: options.get(name) for name in ("desc", "total")}
                super().__init__(file=io.StringIO(), initial=options.get("initial", 0), **known)
                source._download = self

        def find(file: str) -> Path | None:
            place = {key: getattr(self._location, key) for key in _HUB_OPTIONS}
            try:
                return Path(hub.hf_hub_download(repository, file, tqdm_class=Download, **place))
            except hub.errors.RepositoryNotFoundError as error:
                advice = "For a gated or private model, run `hf auth login` on the worker"
                raise GraphError(f"{advice}. {error}") from None
            except hub.errors.EntryNotFoundError as error:
                # Without a network, any file that is not in the cache is such an error.
                if isinstance(error, hub.errors.LocalEntryNotFoundError):
                    self._network_problem = f". {error}"
                return None

        return find


def _weight_files(find: Find, variant: str) -> list[str]:
    for stem in _STEMS:
        if find(single := f"{stem}{variant}.safetensors"):
            return [single]
        if index := find(f"{stem}.safetensors.index{variant}.json"):
            return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    return []


def _optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise GraphError(f'{error}: install gradwire\'s extra "hub" for the worker') from None


def _open_file(path: Path) -> dict[str, Weight]:
    file_id, starts = _id_of(path), {}
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        # A file in the hub's cache has no suffix. A safetensors file has a size, and then JSON.
        if file.peek(1).startswith(b"{") or path.suffix == ".safetensors":
            tensors = _optional("safetensors.torch").load_file(path)  # It checks the header.
            header = json.loads(file.read(size))
            starts = {name: file.tell() + header[name]["data_offsets"][0] for name in tensors}
        else:
            tensors = load(path, mmap=True, graph=False, map_location="cpu")
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise GraphError("it is not a dict of tensors. For a checkpoint, see `gradwire convert`")
    return {key: Weight(x.detach(), path, file_id, starts.get(key)) for key, x in tensors.items()}
