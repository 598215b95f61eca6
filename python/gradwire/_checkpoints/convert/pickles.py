"""Reads a torch.save file with `weights_only=True`, whichever classes it names.

Trainers save their settings beside the weights, and one such object would stop the whole file. So
each class that torch refuses gets a stand-in, which only keeps what the pickle gives it, and is
never imported. `resolve` then makes real values of those that are plain data. Any other stops the
conversion, but only if it is in the part that is converted.
"""

import argparse
import collections
import datetime
import pickle
import re
import types
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from gradwire._checkpoints.convert.losses import Losses
from gradwire._format.inspection.text import some_of
from gradwire._objects.walking import tensors_in
from gradwire._torch import versions_of, with_versions
from gradwire.errors import FormatError

_MOST_CLASSES = 500
_CONTAINERS = (dict, collections.OrderedDict, collections.Counter, list, tuple, set)
# An attribute of the OrderedDict that stands for a dict's subclass.
_CLASS_OF = "class in the file"
_TRUST = "If you trust it, load it in Python and pass its state dict to gw.save"


class _ListOf(NamedTuple):
    """The first item of the list that stands for a deque, or for a list's subclass."""

    name: str


def items_of(sequence: Sequence[Any]) -> Sequence[Any]:
    return sequence[1:] if sequence and type(sequence[0]) is _ListOf else sequence


class StandIn:
    """Takes the place of a class that a pickle names, and keeps its arguments and state.

    Each class name gets its own subclass.
    """

    name: str
    holds: type | None = None  # dict or list, once the pickle has tried to put items into one.
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Self:
        made: Any
        if cls.holds is list:  # torch puts items only into the containers that it knows.
            made = [_ListOf(cls.name)]
        elif cls.holds is dict:
            made = collections.OrderedDict()
            vars(made)[_CLASS_OF] = cls.name
        else:
            made = super().__new__(cls)
            made.arguments = arguments
        return made  # type: ignore[no-any-return]

    def __setstate__(self, state: Any) -> None:
        self.state = state


def read(source: Path) -> Any:
    """Loads the file, and adds a stand-in for each class that torch refuses.

    torch names one unknown class at each attempt, and stops before it reads any tensor.
    """
    is_zip = _check_archive(source)
    stand_ins: dict[str, type[StandIn]] = {}
    while True:
        try:
            with torch.serialization.safe_globals([(cls, cls.name) for cls in stand_ins.values()]):
                return _load(source, is_zip)
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # A damaged pickle fails in many ways.
            if not (isinstance(error, pickle.UnpicklingError) and _adapt(stand_ins, str(error))):
                raise _refusal(source, error, list(stand_ins)) from error


def _check_archive(source: Path) -> bool:
    if not zipfile.is_zipfile(source):
        return False
    try:
        with zipfile.ZipFile(source) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise FormatError(f"{source} is not a valid torch.save file: {error}") from error
    if "constants.pkl" in names:
        raise FormatError(
            f"{source} is TorchScript, which is code. If you trust it, pass "
            "torch.jit.load(file).state_dict() to gw.save"
        )
    if "data.pkl" not in names:
        raise FormatError(f"{source} is a zip archive, but not one that torch.save wrote")
    return True


def _load(source: Path, is_zip: bool) -> Any:
    with warnings.catch_warnings(action="ignore"), source.open("rb") as file:
        # Only a path can be mapped, but torch believes a path's suffix.
        if is_zip and source.suffix != ".safetensors":
            return torch.load(source, "cpu", weights_only=True, mmap=True)
        return torch.load(file, "cpu", weights_only=True)


def _adapt(stand_ins: dict[str, type[StandIn]], complaint: str) -> bool:
    """Adds or changes the stand-in that torch's complaint calls for, if there is one."""
    if found := re.search(r"GLOBAL (\S+) was not an allowed global", complaint):
        name = found[1] if "." in found[1] else f"builtins.{found[1]}"
        if name in stand_ins or len(stand_ins) == _MOST_CLASSES:
            return False
        stand_ins[name] = type(name, (StandIn,), {"name": name})
        return True
    if found := re.search("Can only (SETITEM|append|extend)", complaint):
        for cls in stand_ins.values():
            if repr(cls) in complaint and cls.holds is None:
                cls.holds = dict if found[1] == "SETITEM" else list
                return True
    return False


def _refusal(source: Path, error: Exception, unknown: list[str]) -> FormatError:
    complaint = str(error)
    named = re.findall(r"GLOBAL (\S+)", complaint) or re.findall(r"to load (DTensor)s", complaint)
    named = named or [name for name in unknown if re.search(re.escape(name) + "[' ]", complaint)]
    if not named and isinstance(error, AttributeError | TypeError):
        named = [name for name in unknown if name not in _BUILDERS]
    if listed := some_of(named):
        return FormatError(f"{source} holds {listed}, and reading it would run code. {_TRUST}")
    if "Unsupported operand 149" in complaint:  # Pickle's FRAME opcode.
        return FormatError(
            f"{source} has pickle protocol 4 or 5, which torch reads only by running code. {_TRUST}"
        )
    lines = complaint.rpartition("WeightsUnpickler error:")[2].strip().splitlines()
    return FormatError(f"{source} is not a valid torch.save file: {(lines or [repr(error)])[0]}")


def _numpy_dtype(arguments: Any, state: Any) -> Any:
    import numpy

    # Objects and records are left out, since their bytes could be taken for pointers.
    if not re.fullmatch(r"[biufcSU]\d+", arguments[0]):
        raise ValueError("it holds more than numbers or text")
    return numpy.dtype(arguments[0]).newbyteorder(state[1])


def _numpy_values(dtype: Any, data: bytes) -> Any:
    import numpy

    if not isinstance(dtype, numpy.dtype) or type(data) is not bytes:
        raise ValueError("it has no dtype or no bytes")
    return numpy.frombuffer(data, dtype).astype(dtype.newbyteorder("="))


def _numpy_array(_: Any, state: Any) -> Any:
    _, shape, dtype, is_fortran, data = state
    return _numpy_values(dtype, data).reshape(shape, order="F" if is_fortran else "C")


def _called(function: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    return lambda arguments, _: function(*arguments)


# Each takes a stand-in's arguments and state, which are resolved already.
_BUILDERS: dict[str, Callable[[Any, Any], Any]] = {
    "argparse.Namespace": lambda _, state: argparse.Namespace(**state or {}),
    "types.SimpleNamespace": lambda _, state: types.SimpleNamespace(**state or {}),
    "collections.defaultdict": lambda *_: {},  # An empty one. Others take items.
    "torch.torch_version.TorchVersion": lambda arguments, _: "".join(arguments),
    "builtins.bytes": lambda *_: b"",  # A pickle calls it only for that.
    "builtins.range": _called(range),
    "builtins.slice": _called(slice),
    "builtins.frozenset": lambda arguments, _: frozenset(list.copy(arguments[0])),
    "datetime.date": _called(datetime.date),
    "datetime.datetime": _called(datetime.datetime),
    "datetime.timedelta": _called(datetime.timedelta),
    "numpy.dtype": _numpy_dtype,
}
for _kind in ("Posix", "PurePosix", "Windows", "PureWindows"):
    _BUILDERS[f"pathlib.{_kind}Path"] = _BUILDERS[f"pathlib._local.{_kind}Path"] = _called(Path)
for _module in ("numpy.core.multiarray", "numpy._core.multiarray"):
    _BUILDERS[f"{_module}.scalar"] = lambda arguments, _: _numpy_values(*arguments)[0]
    _BUILDERS[f"{_module}._reconstruct"] = _numpy_array
# These are given a class that their builders do not need.
_WITHOUT_ARGUMENTS = (".defaultdict", "._reconstruct")


class _Stopped(Exception):
    """A stand-in cannot be made a real value. The arguments are its class's name and its path."""


class _Resolver:
    def __init__(self, losses: Losses) -> None:
        self._losses = losses
        self._done: dict[int, tuple[Any, Any]] = {}

    def resolve(self, value: Any, path: str) -> Any:
        if isinstance(value, type) and issubclass(value, StandIn):
            raise _Stopped(value.name, path)
        if isinstance(value, torch.Tensor):
            for name, attribute in list(vars(value).items()):
                try:
                    vars(value)[name] = self.resolve(attribute, f"{path}.{name}")
                except _Stopped as stopped:
                    self._losses.add(f"a tensor's attribute with a {stopped.args[0]}", path)
                    del vars(value)[name]
        if not isinstance(value, StandIn) and type(value) not in _CONTAINERS:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, self._make(value, path)
        return self._done[id(value)][1]

    def _make(self, value: Any, path: str) -> Any:
        def inner(key: Any, item: Any) -> Any:
            return self.resolve(item, f"{path}.{key}" if path else str(key))

        if isinstance(value, StandIn):
            return self._build(value, path)
        if type(value) is list and items_of(value) is not value:
            self._losses.add(f"the class {value[0].name} (written as a list)", path)
            value = items_of(value)
        if not isinstance(value, dict):
            return type(value)(inner(*pair) for pair in enumerate(value))
        made = type(value)()
        for key, item in value.items():
            made[self.resolve(key, path)] = inner(key, item)
        attributes = getattr(value, "__dict__", {})
        if _CLASS_OF in attributes:
            self._losses.add(f"the class {attributes[_CLASS_OF]} (written as a dict)", path)
        return with_versions(made, self.resolve(versions_of(value) or None, path))

    def _build(self, value: StandIn, path: str) -> Any:
        if value.name not in _BUILDERS:
            raise _Stopped(value.name, path)
        arguments = () if value.name.endswith(_WITHOUT_ARGUMENTS) else value.arguments
        try:
            resolved = [self.resolve(each, path) for each in arguments]
            return _BUILDERS[value.name](resolved, self.resolve(value.state, path))
        except (ArithmeticError, ImportError, LookupError, TypeError, ValueError) as error:
            raise _Stopped(value.name, path) from error


def resolve(content: Any, source: Path, selected: str | None, losses: Losses) -> Any:
    """Replaces the stand-ins in `content`, which is the entry `selected` of the source."""
    try:
        return _Resolver(losses).resolve(content, selected or "")
    except RecursionError:
        raise FormatError(f"{source} holds a container that holds itself") from None
    except _Stopped as stopped:
        name, path = stopped.args
        where, advice = f" at {path}" if path else "", _TRUST
        prefix = "" if selected is None else f"{selected}."
        items = content.items() if isinstance(content, dict) else ()
        if others := [f"{prefix}{key}" for key, item in items if _is_worth_selecting(item)]:
            advice = f"Take another entry with --select: {some_of(others, 10)}. {advice}"
        raise FormatError(
            f"{source} holds a {name}{where}, and reading it would run code. {advice}"
        ) from None


def _is_worth_selecting(value: Any) -> bool:
    try:
        resolved = _Resolver(Losses()).resolve(value, "")
    except (RecursionError, _Stopped):
        return False
    return any(True for _ in tensors_in(resolved))
