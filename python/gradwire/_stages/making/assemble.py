"""Puts the pieces of every program, and the tensors that they use, together into stages."""

import dataclasses
from typing import Any

import torch

from gradwire._stages.making.emit import pattern_of, variant_payload
from gradwire._stages.making.functional_module import SlotKind
from gradwire._stages.making.graph import Graph, Op, Variable
from gradwire._stages.making.partition import Flow, Piece, partition
from gradwire._stages.making.specializer import Corner, ModePrograms, Specializer
from gradwire._stages.module import Stage
from gradwire._stages.patterns import Pattern
from gradwire.errors import GraphError

# If its input's shapes cannot tell a later stage which program the first stage chose, the dict that
# it receives has that choice under this key.
_CORNER_KEY = "sizes of 1"


@dataclasses.dataclass
class TracedMode:
    """One mode's `training` flag for each submodule, and its programs."""

    training: dict[str, bool]
    programs: ModePrograms

    def graphs(self) -> list[Graph]:
        corners = self.programs.corners.values()
        return [self.programs.general, *(each for each in corners if isinstance(each, Graph))]


class Assembly:
    """Builds the stages. Throughout, `part` is the number of a stage."""

    def __init__(
        self, specializer: Specializer, modes: list[TracedMode], parts: dict[Op, int]
    ) -> None:
        self._specializer = specializer
        self._functional = specializer.functional
        self._modes = modes
        self._graphs = [graph for mode in modes for graph in mode.graphs()]
        self._count = len(self._graphs[0].cuts) + 1
        self._pieces = {id(graph): partition(graph, parts, self._count) for graph in self._graphs}
        for graph in self._graphs:
            _refuse_remote_writes(graph, self._pieces[id(graph)])
        self._scopes = [
            {op.scope for pieces in self._pieces.values() for op in pieces[part].ops}
            for part in range(self._count)
        ]
        self._names = self._share_names()
        self._tagged = [part > 0 and self._needs_tag(part) for part in range(self._count)]

    def tied(self) -> list[str]:
        """The slots that more than one stage holds."""
        slots = self._functional.slots
        return [slot for slot in slots if sum(slot in names for names in self._names) > 1]

    def stages(self, state: dict[str, torch.Tensor], training: dict[str, bool]) -> list[Stage]:
        return [self._stage(part, state, training) for part in range(self._count)]

    def _share_names(self) -> list[dict[str, list[str]]]:
        """For each stage, the slots that it holds and its names for each."""
        readers: dict[str, set[int]] = {slot: set() for slot in self._functional.slots}
        writers: dict[str, set[int]] = {slot: set() for slot in self._functional.slots}
        for graph in self._graphs:
            for part, piece in enumerate(self._pieces[id(graph)]):
                for variable in graph.state.keys() & piece.ambient:
                    readers[graph.state[variable]].add(part)
                for key in piece.updates:
                    writers[key].add(part)
        shares: list[dict[str, list[str]]] = [{} for _ in range(self._count)]
        for key, slot in self._functional.slots.items():
            holders = sorted(readers[key] | writers[key])
            if writers[key] and len(holders) > 1:
                raise GraphError(f"{key} is read on one side of a cut and replaced on the other")
            if not holders and slot.kind is not SlotKind.ATTRIBUTE:
                holders = [self._nearest(key)]  # Unused, but the merged state dict needs it.
            for name in slot.names if holders else ():
                owners = [part for part in holders if _parent(name) in self._scopes[part]]
                for part in owners or holders[:1]:
                    shares[part].setdefault(key, []).append(name)
            for part in holders:
                shares[part].setdefault(key, [key])
        return shares

    def _nearest(self, name: str) -> int:
        """The last stage to run anything in the closest module around `name`."""
        while name := _parent(name):
            for part in reversed(range(self._count)):
                if any(f"{scope}.".startswith(f"{name}.") for scope in self._scopes[part]):
                    return part
        return self._count - 1

    def _ones(self, general: Graph, corner: Corner) -> frozenset[Any]:
        """The symbols of the sizes that are 1 in a corner."""
        return frozenset((general.inputs[index].shape or ())[axis] for index, axis in corner)

    def _reveals_corner(self, general: Graph, corner: Corner, part: int) -> bool:
        """Whether a stage's input has every size of the corner among its own."""
        inputs = self._pieces[id(general)][part].inputs.values()
        return self._ones(general, corner) <= {size for each in inputs for size in each.shape or ()}

    def _needs_tag(self, part: int) -> bool:
        """Whether the shapes handed to a stage fail to tell it which corner the call is in."""

        def shapes(graph: Graph, ones: frozenset[Any]) -> list[Any]:
            inputs = self._pieces[id(graph)][part].inputs
            layouts = [pattern_of(inputs[key], ones).get("shape", ()) for key in sorted(inputs)]
            return [[size if isinstance(size, int) else None for size in each] for each in layouts]

        for mode in self._modes:
            general = mode.programs.general
            for corner, graph in mode.programs.corners.items():
                if isinstance(graph, Graph) and (
                    not self._reveals_corner(general, corner, part)
                    or shapes(graph, frozenset()) != shapes(general, self._ones(general, corner))
                ):
                    return True
        return False

    def _inputs(self, part: int, piece: Piece, tag: str, ones: frozenset[Any]) -> Pattern:
        """The pattern of a stage's arguments, with the sizes in `ones` fixed at 1."""
        items = {key: pattern_of(variable, ones) for key, variable in piece.inputs.items()}
        if part == 0:
            return self._specializer.example.pattern(list(items.values()))
        if self._tagged[part]:
            items[_CORNER_KEY] = {"kind": "constant", "value": tag}
        only = self._only_tensor(part, piece.inputs)
        value = {"kind": "dict", "items": items} if only is None else pattern_of(only, ones)
        return {"kind": "dict", "items": {"input": value}}

    def _only_tensor(self, part: int, crossing: dict[str, Variable]) -> Variable | None:
        """The tensor that a stage receives, if it receives one tensor and no dict."""
        values = list(crossing.values())
        bare = len(values) == 1 and values[0].shape is not None and not self._tagged[part]
        return values[0] if bare else None

    def _variant(self, part: int, graph: Graph, tag: str) -> dict[str, Any]:
        piece = self._pieces[id(graph)][part]
        outputs = piece.outputs
        if part + 1 < self._count:
            tags = {_CORNER_KEY: tag} if self._tagged[part + 1] else {}
            outputs = self._only_tensor(part + 1, outputs) or outputs | tags
        names = {slot: names[0] for slot, names in self._names[part].items()}
        inputs = self._inputs(part, piece, tag, frozenset())
        return variant_payload(graph, piece, inputs, outputs, names)

    def _variants(self, part: int, programs: ModePrograms) -> list[dict[str, Any]]:
        """A stage's variants for one mode, from the most specific to the general one."""
        general = programs.general
        piece = self._pieces[id(general)][part]
        variants = []
        for corner in sorted(programs.corners, key=len, reverse=True):
            found, tag = programs.corners[corner], self._specializer.corner_name(corner)
            refusal = f"when {tag}, the stage takes only the example's other sizes"
            if isinstance(found, Graph):
                variants.append(self._variant(part, found, tag))
            else:
                refusal = found
            # Refuse other inputs with these sizes of 1: the general program is wrong for them.
            if self._reveals_corner(general, corner, part):
                inputs = self._inputs(part, piece, "", self._ones(general, corner))
                variants.append({"inputs": inputs, "refusal": refusal})
        return [*variants, self._variant(part, general, "")]

    def _stage(self, part: int, state: dict[str, torch.Tensor], training: dict[str, bool]) -> Stage:
        functional, shares = self._functional, self._names[part]
        slot_of = {name: slot for slot, names in shares.items() for name in names}
        names = [name for name in functional.order if name in slot_of]
        wanted = {""}
        for path in [*self._scopes[part], *map(_parent, names)]:
            while path not in wanted:
                wanted.add(path)
                path = _parent(path)
        paths = [path for path in functional.layers if path in wanted]
        slots = {name: functional.slots[slot_of[name]] for name in names}
        tied = set(self.tied())
        plan: dict[str, Any] = {
            "arguments": ["input"] if part else list(self._specializer.example.arguments),
            "modules": {path: type(functional.layers[path]).__name__ for path in paths},
            "parameters": [name for name in names if slots[name].kind is SlotKind.PARAMETER],
            "buffers": {
                name: slot.names[name]
                for name, slot in slots.items()
                if slot.kind is not SlotKind.PARAMETER
            },
            "aliases": {alias: first for first, *others in shares.values() for alias in others},
            "tied": {name: list(slots[name].names) for name in names if slot_of[name] in tied},
            "modes": [
                {
                    "training": [mode.training[path] for path in paths],
                    "routes": self._variants(part, mode.programs),
                }
                for mode in self._modes
            ],
        }
        if self._specializer.refuses_autocast:
            plan["refuses_autocast"] = True
        tensors = {name: state[slot_of[name]] for name in names}
        return Stage(plan, tensors, [training[path] for path in paths])


def _refuse_remote_writes(graph: Graph, pieces: list[Piece]) -> None:
    """Across processes, a write through a view of another stage's buffer would reach a copy."""
    flow = Flow(graph)
    owners = {flow.memory.find(variable): name for variable, name in graph.state.items()}
    for piece in pieces[1:]:
        handed = {flow.memory.find(variable) for variable in piece.inputs.values()}
        for op in piece.ops:
            for memory in handed & owners.keys() & set(map(flow.memory.find, op.writes)):
                raise GraphError(
                    f"{op.scope or 'the forward'} changes {owners[memory]} through a view made "
                    "before the cut. Cut elsewhere"
                )


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
