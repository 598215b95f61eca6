"""The reader's choices, as the extension asks for them while it decodes and replays."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import torch

from gradwire import _C, _torch
from gradwire._contract import ResolvedOp
from gradwire._format import devices, steps
from gradwire._objects import registry
from gradwire._objects.kinds import class_name
from gradwire._objects.subclasses import OnlyAPart
from gradwire._replay import moving, ops
from gradwire.errors import Error, FormatError, GraphError, LimitError

Place = torch.device | str | int
MapLocation = Place | Mapping[Any, Place] | Callable[[torch.device], Place | None] | None


def _refuse_step(*_: object, **__: object) -> None:
    raise GraphError("a record's program runs only through gradwire.replay and gradwire.diff")


class _StepResolver:
    """Loading a record runs none of its ops, so they are looked up only when it is replayed."""

    def resolve(self, names: list[str]) -> tuple[ResolvedOp, ...]:
        return (ResolvedOp(_refuse_step, None),) * len(names)


STEP_RESOLVER = _StepResolver()


class LoadContext:
    refuses_parts = True
    """Whether one rank's part of a DTensor is refused in place of the whole."""

    def __init__(self, map_location: MapLocation = None, allow: Iterable[Any] = ()) -> None:
        """`allow` holds classes to rebuild, and further ops to run, as objects or by name."""
        self._map_location = map_location
        self._devices: dict[str, torch.device] = {}
        self._classes: dict[str, type] = {}
        self._ops: set[str] = set()
        for item in [allow] if isinstance(allow, str | type) else allow:
            if isinstance(item, type):
                self._classes[class_name(item)] = item
            else:
                self._ops.add(op_name(item))

    def for_message(self, message: _C.Message) -> "LoadContext":
        """If `map_location` is one accelerator and the sender used an accelerator too, the sender's
        CPU tensors stay on the CPU, since some kernels read them there."""
        leaving_cpu = self._leaving_cpu
        return leaving_cpu if leaving_cpu and devices.uses_accelerator(message) else self

    @cached_property
    def _leaving_cpu(self) -> "LoadContext | None":
        if not isinstance(self._map_location, Place):
            return None
        target = _device(self._map_location)
        if target.type in ("cpu", "meta"):
            return None
        context = copy.copy(self)
        context._map_location = lambda source: source if source.type == "cpu" else target
        context._devices = {}
        return context

    def device(self, name: str) -> torch.device:
        """Where the tensors go that were on the device with this name."""
        if name == "cpu" and self._map_location is None:
            return _torch.CPU
        if name not in self._devices:
            self._devices[name] = self._place(name)
        return self._devices[name]

    def _place(self, name: str) -> torch.device:
        try:
            source = torch.device(name)
        except RuntimeError as error:
            raise FormatError(f"the message names a device, {name!r}, that torch lacks") from error
        target: Any = self._map_location
        if isinstance(target, Mapping):
            target = {_device(old): new for old, new in target.items()}.get(source)
        elif callable(target):
            target = target(source)
        # A meta tensor has no values to put anywhere else.
        device = source if target is None or source.type == "meta" else _device(target)
        if device.type == "cpu":
            return _torch.CPU
        try:
            return torch.empty(0, device=device).device
        except (AssertionError, ImportError, RuntimeError) as error:
            raise GraphError(
                f"the message's tensors would go to {device}, which is not available here; "
                'choose another device, as with map_location="cpu"'
            ) from error

    def rebuild(self, kind: str, payload: Any) -> Any:
        try:
            return registry.rebuild(kind, payload, self._classes)
        except OnlyAPart as found:
            problem, part, is_forbidden = found.args
        if self.refuses_parts:
            if is_forbidden:
                raise GraphError(problem)
            warnings.warn(f"{problem}. This older file loads as that part", stacklevel=2)
        return part

    def resolve(self, names: list[str]) -> tuple[ResolvedOp, ...]:
        """Looks up all of a program's ops, and reports all that it may not or cannot run."""
        return STEP_RESOLVER.resolve(names) if steps.INPUT_OP in names else self.find_all(names)

    def find_all(self, names: list[str]) -> tuple[ResolvedOp, ...]:
        if refused := [name for name in names if not self._permits(name)]:
            raise GraphError(
                f"the graph uses ops that are not allowed: {', '.join(map(repr, refused))}; "
                "if you trust its sender, name them in allow="
            )
        found = [self._find(name) for name in names]
        if missing := [name for name, pair in zip(names, found, strict=True) if pair is None]:
            raise GraphError(
                f"the graph uses ops that torch {torch.__version__} does not have here: "
                f"{', '.join(map(repr, missing))}"
            )
        return tuple(pair for pair in found if pair is not None)

    def _permits(self, name: str) -> bool:
        return ops.is_allowed(name) or name in self._ops or name.partition(".")[0] in self._ops

    def _find(self, name: str) -> ResolvedOp | None:
        if not ops.is_allowed(name):
            overload = ops.find_overload(name)
            return None if overload is None else ResolvedOp(overload, overload)
        resolved = ops.resolve_allowed(name)
        if resolved is None or self._map_location is None or not name.startswith("aten::"):
            return resolved
        return moving.after_moves(resolved, self._devices)

    def explain(self, index: int, name: str, cause: BaseException) -> BaseException:
        """The exception to raise for an op that failed."""
        passing = Error | MemoryError | torch.OutOfMemoryError | Warning
        if isinstance(cause, passing) or not isinstance(cause, Exception):
            return cause
        # The CPU's allocator has no exception type of its own.
        kind = LimitError if "can't allocate memory" in str(cause) else GraphError
        error = kind(f"op {index} of the graph, {name}, failed: {cause}")
        error.__cause__ = cause
        return error


def _device(place: Place) -> torch.device:
    try:
        return torch.device(place)
    except RuntimeError as error:
        raise ValueError(f"map_location names {place!r}, which is not a device") from error


def op_name(op: Any) -> str:
    if isinstance(op, str):
        name = op if "::" in op else op.replace(".", "::", 1)
        return name.removesuffix(".default")
    if (qualified := _torch.qualified_name(op)) is not None:
        return qualified
    raise TypeError(f"allow= takes classes, ops and the names of ops, not {op!r}")


DEFAULT_CONTEXT = LoadContext()
