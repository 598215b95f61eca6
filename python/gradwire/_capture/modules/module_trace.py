"""The module trace of a recorded block. C logs its ops and marks its nodes (csrc/binding/modules),
and this follows its module calls."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwire import _C, _torch
from gradwire._capture.modules.observations import Observation, Surroundings, copy_of, watch
from gradwire._capture.modules.settings import settings_of
from gradwire._format.outline import MAX_DEPTH, NO_CALL, CallRow, ModuleRow, Outline, ValueShape
from gradwire._format.steps import INPUT, NONE, Geometry
from gradwire._objects.signatures import forward_names

ORIGIN_KEY = "gradwire.origin"
"""The key of a node's NodeOrigin in its metadata."""

_DEEPEST_CONTAINER = 8
_DEEPEST_NAME = 3
_MOST_ARGUMENTS = 32
_TARGETS = {"label", "labels", "target", "targets"}

running: set["ModuleTrace"] = set()


class ModuleCall(NamedTuple):
    module: int
    parent: int
    """A call, or NO_CALL."""
    inputs: list[int]
    """The values of the tensors that it was given."""
    outputs: list[int]
    first_op: int


def shape_of(tensor: Tensor) -> ValueShape:
    """A nested tensor has no sizes, and neither has a lazy module's parameter."""
    has_sizes = not (nn.parameter.is_lazy(tensor) or tensor.is_nested)
    sizes = tuple(map(int, tensor.shape)) if has_sizes else None
    return ValueShape(str(tensor.dtype).removeprefix("torch."), sizes)


def geometry_of(tensor: Tensor) -> Geometry:
    dtype, sizes = shape_of(tensor)
    strides = None if sizes is None or tensor.layout != torch.strided else tensor.stride()
    return Geometry(dtype, sizes, strides, tensor.device.type)  # type: ignore[arg-type]


def _members(nested: Any) -> Iterable[Any]:
    """What a container or a dataclass holds. No code of the user's is called for a container."""
    if isinstance(nested, tuple | list):
        return nested
    if isinstance(nested, dict):
        return dict.values(nested)
    fields = getattr(type(nested), "__dataclass_fields__", ())
    return [getattr(nested, name, None) for name in fields]


def _paths(nested: Any, path: tuple[Any, ...]) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """The id of each tensor, and the keys that lead to it."""
    if isinstance(nested, Tensor):
        yield id(nested), path
    elif isinstance(nested, dict | list | tuple) and len(path) < _DEEPEST_NAME:
        for key, item in dict.items(nested) if isinstance(nested, dict) else enumerate(nested):
            if isinstance(key, int | str):
                yield from _paths(item, (*path, key))


class ModuleTrace(_C.ModuleTrace):
    """A module may be given a tensor that no op has read. That is no part of the trace's program,
    and has a negative value. If an op reads it later, `aliases` leads to the value that it gets."""

    def __init__(self, modules: list[tuple[str, nn.Module]], keeps_values: bool) -> None:
        # A module may keep a tensor, whose node keeps this trace. No collector sees that cycle.
        self.modules = [(path, type(item), weakref.ref(item)) for path, item in modules]
        self.keeps_values = keeps_values
        self.identity = object()
        """What descriptions know the trace by, since they must not keep it alive."""
        self.calls: list[ModuleCall] = []
        self.geometries: dict[Geometry, int] = {}
        self.kinds: dict[int, tuple[str, tuple[str, ...]]] = {}
        """For each kind of op: its node's name, and the arguments and results that this saves."""
        self.observations: dict[int, Observation] = {}
        self.surroundings = Surroundings()
        self.aliases: dict[int, int] = {}
        self._unread: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        """By a negative value: its tensor and its geometry."""
        self._unread_by_id: dict[int, int] = {}
        self._given: dict[int, str] = {}
        """For each value that the model was called with, a name such as "batch['mask']"."""
        self._module_numbers = {id(item): index for index, (_, item) in enumerate(modules)}
        self._outline: Outline | None = None

    def listen(self, step_log: Any, undo: ExitStack) -> None:
        """Follows this thread's ops and module calls, until `undo` is closed."""
        self.start(step_log, ORIGIN_KEY, bool(self.modules), self.keeps_values)
        undo.callback(self.stop)
        self._step_log = step_log
        # Nodes keep the trace alive, and must not keep the step's tensors.
        undo.callback(delattr, self, "_step_log")
        running.add(self)
        undo.callback(running.discard, self)
        if self.modules:
            _torch.hook_all_modules(self._enter, self._leave, undo)

    def _enter(self, module: nn.Module, args: Any) -> None:
        """Both hooks are global, so they hear of every module in every thread."""
        index = self._module_numbers.get(id(module))
        if index is not None and self.catch_up():
            inputs = self._collect(args, [])
            self.calls.append(ModuleCall(index, self.call, inputs, [], len(self.ops)))
            self.call = len(self.calls) - 1

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        """After an exception, torch passes no output, and no keywords either."""
        index = self._module_numbers.get(id(module))
        # A call was never entered if it began before the trace did, or an earlier hook failed.
        if self.call == NO_CALL or self.calls[self.call].module != index or not self.catch_up():
            return
        call = self.calls[self.call]
        if kwargs:
            self._collect(kwargs, call.inputs)
        self._collect(output, call.outputs)
        self.call = call.parent
        if call.module == 0 and call.parent == NO_CALL and isinstance(kwargs, dict):
            self._name_arguments(call, args, kwargs)

    def _collect(self, nested: Any, found: list[int], depth: int = 0) -> list[int]:
        """Appends the value of each tensor in `nested` to `found`, and returns that."""
        if isinstance(nested, Tensor):
            value = self.use(nested)
            found.append(self._unread_value(nested) if value == NONE else value)
        elif nested is not None and depth < _DEEPEST_CONTAINER:
            for item in _members(nested):
                self._collect(item, found, depth + 1)
        return found

    def _find_unread(self, tensor: Tensor) -> int | None:
        value = self._unread_by_id.get(id(tensor))
        return value if value is not None and self.tensor(value) is tensor else None

    def _unread_value(self, tensor: Tensor) -> int:
        if (value := self._find_unread(tensor)) is None:
            value = self._unread_by_id[id(tensor)] = NONE - 1 - len(self._unread)
            self._unread[value] = weakref.ref(tensor), self.add_geometry(tensor)
            self._observe_input(tensor, value)
        return value

    def note_input(self, tensor: Tensor, value: int) -> None:
        """An op reads a tensor that no op has made."""
        if (unread := self._find_unread(tensor)) is None or unread in self.aliases:
            self._observe_input(tensor, value)
            return
        self.aliases[unread] = value
        if unread in self.observations:
            self.observations[value] = self.observations[unread]

    def _observe_input(self, tensor: Tensor, value: int) -> None:
        if self.keeps_values:
            self.surroundings.note_leaf(tensor)
            if not isinstance(tensor, nn.Parameter):
                self.observe(tensor, value)

    def observe(self, tensor: Tensor, value: int) -> None:
        if not nn.parameter.is_lazy(tensor):
            line = _torch.user_line(self.surroundings.thread)
            self.observations[value] = Observation(copy_of(tensor), line)

    def tensor(self, value: int) -> Tensor | None:
        return self._unread[value][0]() if value < 0 else super().tensor(value)

    def add_geometry(self, tensor: Tensor) -> int:
        return self.geometries.setdefault(geometry_of(tensor), len(self.geometries))

    def value_geometries(self) -> dict[int, int]:
        """For each value, the number of its geometry, or NONE for a result that is no tensor."""
        unread = {value: geometry for value, (_, geometry) in self._unread.items()}
        return {value: row[0] for value, row in enumerate(self.values())} | unread

    def shapes(self) -> list[ValueShape]:
        """The dtype and the sizes of each geometry."""
        return [ValueShape(*geometry[:2]) for geometry in self.geometries]

    def module_at(self, call: int) -> nn.Module | None:
        return self.modules[self.calls[call].module][2]()

    def outline(self) -> Outline:
        if self._outline is not None:
            return self._outline
        shapes = self.value_geometries() if self.calls else {}
        numbers: Counter[int] = Counter()
        calls: list[CallRow] = []
        depths = {NO_CALL: 0}
        for module, parent, inputs, outputs, _ in self.calls:
            # A recursive model may go deeper than a message may. Such calls become siblings.
            parent = calls[parent].parent if depths[parent] == MAX_DEPTH else parent
            depths[len(calls)] = depths[parent] + 1
            numbers[module] += 1
            ports = [shapes[value] for value in inputs], [shapes[value] for value in outputs]
            calls.append(CallRow(module, parent, numbers[module], *ports))
        rows = [
            ModuleRow(path, cls.__name__, {} if (item := find()) is None else settings_of(item))
            for path, cls, find in self.modules
        ]
        outline = Outline(rows, calls, self.shapes())
        outline.references = {index: module[2] for index, module in enumerate(self.modules)}
        if self not in running:
            self._outline = outline
        return outline

    def examine_node(self, kind: int, node: Any) -> bool:
        if isinstance(node, _torch.PythonNode) or "CopySlices" in node.name():
            return False
        with _torch.unobserved():
            self.kinds[kind] = node.name(), tuple(_torch.saved_tensors_of(node))
        return True

    def watch_gradient(self, value: int, tensor: Tensor, node: Any) -> None:
        if value in self.observations:
            watch(node, tensor.output_nr, self.observations[value], self.surroundings)

    def _name_arguments(self, call: ModuleCall, args: Any, kwargs: Any) -> None:
        """A tensor that is given twice, as `input_ids` and as `labels`, is named after what feeds
        the model: the first argument in the signature that is no target."""
        names = forward_names(self.modules[0][1], max(len(args), _MOST_ARGUMENTS))
        in_order = dict.fromkeys(name for name in names if name in kwargs)
        found = _paths(dict(zip(names, args, strict=False)) | in_order | kwargs, ())
        paths = dict(sorted(found, key=lambda item: item[1][-1] in _TARGETS)[::-1])
        for value in call.inputs:
            if (path := paths.get(id(tensor := self.tensor(value)))) is not None:
                name = path[0] + "".join(f"[{key!r}]" for key in path[1:])
                self._step_log.name(tensor, INPUT, self._given.setdefault(value, name))
        self._step_log.note_outputs(map(self.tensor, call.outputs))

    def input_names(self) -> dict[int, str]:
        """What the model's forward calls each value that it was given."""
        return {self.aliases.get(value, value): name for value, name in self._given.items()}


_torch.never_compile(ModuleTrace._enter)
_torch.never_compile(ModuleTrace._leave)
