"""The module trace of a recorded pass. It is C (csrc/binding/modules), with these callbacks."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwire import _C, _torch
from gradwire._capture.modules import observations
from gradwire._capture.modules.settings import settings_of
from gradwire._capture.modules.surroundings import Line, Surroundings, copy_of
from gradwire._contract import ValueShape
from gradwire._format.outline import MAX_DEPTH, NO_CALL, CallRow, ModuleRow, Outline
from gradwire._objects.signatures import forward_names

ORIGIN_KEY = "gradwire.origin"
"""In a node's metadata: its NodeOrigin."""

_DEEPEST_NAME = 3
_MOST_ARGUMENTS = 32
_TARGETS = {"label", "labels", "target", "targets"}

running: set["ModuleTrace"] = set()


class NodeKind(NamedTuple):
    name: str
    saved: tuple[str, ...]
    """The names of the op's arguments and results that the node keeps for backward."""


def shape_of(tensor: Tensor) -> ValueShape:
    has_sizes = not (nn.parameter.is_lazy(tensor) or tensor.is_nested)
    sizes = tuple(map(int, tensor.shape)) if has_sizes else None
    return ValueShape(str(tensor.dtype).removeprefix("torch."), sizes)


def _class_name(value: object) -> str:
    return type(value).__name__


@cache
def _effect(overload: Any) -> str:
    """Whether an op's results have values of their own, those of its first argument, or none."""
    schema = _torch.schema_of(overload)
    if schema is None:
        return "own"
    if overload is torch.ops.aten.detach.default:
        return "detach"
    if "empty" in schema.name:
        return "none"
    aliases = [result.alias_info for result in schema.returns if result.alias_info]
    return "view" if aliases and not aliases[0].is_write else "own"


def _paths(nested: Any, path: tuple[Any, ...]) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """The id of each tensor, and the keys that lead to it. Nothing of the user's is called."""
    if isinstance(nested, Tensor):
        yield id(nested), path
    elif isinstance(nested, dict | list | tuple) and len(path) < _DEEPEST_NAME:
        for key, item in dict.items(nested) if isinstance(nested, dict) else enumerate(nested):
            if isinstance(key, int | str):
                yield from _paths(item, (*path, key))


class ModuleTrace(_C.ModuleTrace):
    shape_of = staticmethod(shape_of)

    def __init__(self, modules: list[tuple[str, nn.Module]], values: bool) -> None:
        # A module may keep a tensor, whose node keeps this. No collector sees that cycle.
        self.modules = [(path, type(item), weakref.ref(item)) for path, item in modules]
        self.identity = object()
        """What descriptions know it by. They do not keep it alive."""
        self.kinds: dict[int, NodeKind] = {}
        self.observations: dict[int, observations.Observation] = {}
        self.surroundings = Surroundings()
        self.given: dict[int, tuple[Any, ...]] = {}
        """For each value that the model was called with: its position or keyword, and its keys."""
        self.latest_copies: dict[int, Tensor] = {}
        """By the id of each result of the latest op: its copy, which the step log shares."""
        self.on_return: Callable[[dict[str, Tensor], list[Tensor]], None] | None = None
        """Gets the named arguments and the outputs of each call of the model itself."""
        self._outline: Outline | None = None
        detach = torch.ops.aten.detach.default
        members = [item for _, item in modules]
        super().__init__(members, values, ORIGIN_KEY, detach, _torch.current_task, _class_name)

    @contextmanager
    def listening(self) -> Iterator[None]:
        running.add(self)
        remove = _torch.hook_all_modules(self.enter, self.leave) if self.modules else None
        try:
            yield
        finally:
            if remove is not None:
                remove()
            running.discard(self)
            self.stop()

    def module_at(self, call: int) -> nn.Module | None:
        return self.modules[self.calls[call].module][2]()

    def outline(self) -> Outline:
        if self._outline is not None:
            return self._outline
        shapes = self.value_shapes()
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
        outline = Outline(rows, calls, self.shapes)
        outline.references = {index: module[2] for index, module in enumerate(self.modules)}
        if self not in running:
            self._outline = outline
        return outline

    def examine_node(self, kind: int, node: Any) -> bool:
        if isinstance(node, _torch.PythonNode) or "CopySlices" in node.name():
            return False
        with _torch.unobserved():
            self.kinds[kind] = NodeKind(node.name(), tuple(_torch.saved_tensors_of(node)))
        return True

    def note_arguments(self, values: list[int], args: Any, kwargs: Any) -> None:
        """A tensor that is given twice, as `input_ids` and as `labels`, is named after what feeds
        the model: the first argument in the signature that is no target."""
        names = forward_names(self.modules[0][1], _MOST_ARGUMENTS) if len(kwargs) > 1 else []
        in_order = dict.fromkeys(name for name in names if name in kwargs)
        found = _paths(dict(enumerate(args)) | in_order | kwargs, ())
        paths = dict(sorted(found, key=lambda item: item[1][-1] in _TARGETS)[::-1])
        for value in values:
            if (path := paths.get(id(self.tensor(value)))) is not None:
                self.given.setdefault(value, path)
        if self.on_return is not None:
            call = next(call for call in reversed(self.calls) if call.inputs is values)
            named = self.input_names(values)
            arguments: dict[str, Any] = {name: self.tensor(value) for value, name in named.items()}
            outputs: list[Any] = list(map(self.tensor, call.outputs))
            self.on_return(arguments, outputs)

    def input_names(self, values: list[int] | None = None) -> dict[int, str]:
        """What the model's forward calls each value that it was given, or each of these."""
        wanted = self.given if values is None else values
        given = {at: self.given[at] for at in wanted if at in self.given}
        if not given:
            return {}
        count = max(
            (place + 1 for place, *_ in given.values() if isinstance(place, int)), default=0
        )
        positional = forward_names(self.modules[0][1], count)
        return {
            value: (positional[place] if isinstance(place, int) else place)
            + "".join(f"[{key!r}]" for key in keys)
            for value, (place, *keys) in given.items()
        }

    def _keep(self, value: int, line: Line | None) -> None:
        tensor = self.tensor(value)
        if tensor is not None and not nn.parameter.is_lazy(tensor):
            self.observations[value] = observations.Observation(copy_of(tensor), line)

    def keep_input(self, value: int) -> None:
        tensor = self.tensor(value)
        if tensor is not None:
            self.surroundings.note_leaf(tensor)
        if not isinstance(tensor, nn.Parameter):
            self._keep(value, _torch.user_line(self.surroundings.thread))

    def keep_results(self, overload: Any, argument: int, first: int, count: int) -> None:
        """Views of weights are left out, and so is memory that nothing has written to yet."""
        effect = _effect(overload)
        self.latest_copies.clear()
        source = self.observations.get(argument)
        if effect == "detach" and source is not None:
            self.observations[first] = observations.Observation(source.activation, source.line)
        elif effect == "own" or (effect == "view" and source is not None):
            line = _torch.user_line(self.surroundings.thread)
            for value in range(first, first + count):
                self._keep(value, line)
                if value in self.observations:
                    self.latest_copies[id(self.tensor(value))] = self.observations[value].activation

    def watch_gradient(self, value: int, node: Any) -> None:
        tensor = self.tensor(value)
        if tensor is not None and value in self.observations:
            observations.watch(node, tensor.output_nr, self.observations[value], self.surroundings)
