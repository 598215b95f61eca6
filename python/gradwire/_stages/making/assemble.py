"""Puts the pieces of every program, and the tensors that they use, together into stages."""

from typing import Any

from gradwire._stages.making.bench import Bench
from gradwire._stages.making.cuts import check_cuts
from gradwire._stages.making.emit import pattern_of, variant_payload
from gradwire._stages.making.example import Corner
from gradwire._stages.making.functional_module import FunctionalModule, Mode
from gradwire._stages.making.graph import Graph, Variable
from gradwire._stages.making.partition import Flow, Piece, partition, place_exits
from gradwire._stages.making.specializer import Specializer
from gradwire._stages.making.trials import Tensors
from gradwire._stages.module import Stage
from gradwire._stages.patterns import Pattern
from gradwire.errors import GraphError

# If its input's shapes cannot tell a later stage which program the first stage chose, the dict that
# it receives has that choice under this key.
_CORNER_KEY = "sizes of 1"


class Assembly:
    """Builds the stages. Throughout, `part` is the number of a stage."""

    def __init__(self, bench: Bench, modes: list[Specializer]) -> None:
        self._functional, self._example = bench.functional, bench.example
        self._modes, self._flags = modes, bench.flags
        found = (each for mode in modes for each in (mode.general, *mode.corners.values()))
        self.graphs = [each for each in found if isinstance(each, Graph)]
        check_cuts(bench.cuts, [list(graph.cuts) for graph in self.graphs])
        _settle_updates(self._functional, self.graphs)
        self._count = len(bench.cuts) + 1
        self._pieces: dict[Graph, list[Piece]] = {}
        for graph in self.graphs:
            place_exits(graph)
            self._pieces[graph] = partition(graph, self._count)
            _refuse_remote_writes(graph, self._pieces[graph])
        self._scopes = [
            {op.scope for pieces in self._pieces.values() for op in pieces[part].ops}
            for part in range(self._count)
        ]
        self.tied: list[str] = []  # The slots that more than one stage holds, in order.
        self._names = self._share_names()
        self._tagged = [part > 0 and self._needs_tag(part) for part in range(self._count)]

    def stages(self, state: Tensors, mode: Mode) -> list[Stage]:
        return [self._stage(part, state, mode) for part in range(self._count)]

    def _share_names(self) -> list[dict[str, list[str]]]:
        """For each stage, the slots that it holds and its names for each."""
        pieces = [each for pieces in self._pieces.values() for each in enumerate(pieces)]
        users = [(part, {*piece.state.values(), *piece.updates}) for part, piece in pieces]
        shares: list[dict[str, list[str]]] = [{} for _ in range(self._count)]
        for key, slot in self._functional.slots.items():
            holders = sorted({part for part, used in users if key in used})
            if len(holders) > 1:
                self.tied.append(key)
            if len(holders) > 1 and any(key in graph.updates for graph in self.graphs):
                raise GraphError(f"{key} is read on one side of a cut and replaced on the other")
            if not holders and not slot.is_attribute:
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

    def _reveals_corner(self, general: Graph, corner: Corner, part: int) -> bool:
        """Whether a stage's input has every size of the corner among its own."""
        inputs = self._pieces[general][part].inputs.values()
        return general.input_sizes(corner) <= {size for each in inputs for size in each.shape or ()}

    def _needs_tag(self, part: int) -> bool:
        """Whether the shapes handed to a stage fail to tell it which corner the call is in."""

        def shapes(graph: Graph, ones: frozenset[Any]) -> list[Any]:
            inputs = self._pieces[graph][part].inputs
            layouts = [pattern_of(inputs[key], ones).get("shape", ()) for key in sorted(inputs)]
            return [[size if isinstance(size, int) else None for size in each] for each in layouts]

        return any(
            not self._reveals_corner(mode.general, corner, part)
            or shapes(graph, frozenset()) != shapes(mode.general, mode.general.input_sizes(corner))
            for mode in self._modes
            for corner, graph in mode.corners.items()
            if isinstance(graph, Graph)
        )

    def _inputs(self, part: int, piece: Piece, tag: str, ones: frozenset[Any]) -> Pattern:
        """The pattern of a stage's arguments, with the sizes in `ones` fixed at 1."""
        items = {key: pattern_of(variable, ones) for key, variable in piece.inputs.items()}
        if part == 0:
            return self._example.pattern(list(items.values()))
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
        piece = self._pieces[graph][part]
        outputs = piece.outputs
        if part + 1 < self._count:
            tags = {_CORNER_KEY: tag} if self._tagged[part + 1] else {}
            outputs = self._only_tensor(part + 1, outputs) or outputs | tags
        names = {slot: names[0] for slot, names in self._names[part].items()}
        inputs = self._inputs(part, piece, tag, frozenset())
        return variant_payload(graph, piece, inputs, outputs, names)

    def _variants(self, part: int, mode: Specializer) -> list[dict[str, Any]]:
        """A stage's variants for one mode, from the most specific to the general one."""
        general = mode.general
        piece = self._pieces[general][part]
        variants = []
        for corner in sorted(mode.corners, key=len, reverse=True):
            found, tag = mode.corners[corner], self._example.corner_name(corner)
            refusal = f"when {tag}, the stage takes only the example's other sizes"
            if isinstance(found, Graph):
                variants.append(self._variant(part, found, tag))
            else:
                refusal = found
            # Refuse other inputs with these sizes of 1: the general program is wrong for them.
            if self._reveals_corner(general, corner, part):
                inputs = self._inputs(part, piece, "", general.input_sizes(corner))
                variants.append({"inputs": inputs, "refusal": refusal})
        return [*variants, self._variant(part, general, "")]

    def _stage(self, part: int, state: Tensors, mode: Mode) -> Stage:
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
        flags = {each: [self._flags[each][path] for path in paths] for each in self._flags}
        plan: dict[str, Any] = {
            "arguments": ["input"] if part else list(self._example.arguments),
            "modules": {path: type(functional.layers[path]).__name__ for path in paths},
            "parameters": [name for name in names if slots[name].is_parameter],
            "buffers": {name: x.names[name] for name, x in slots.items() if not x.is_parameter},
            "aliases": {alias: first for first, *others in shares.values() for alias in others},
            "tied": {name: list(slots[name].names) for name in names if slot_of[name] in self.tied},
            "modes": [
                {"training": flags[each.mode], "routes": self._variants(part, each)}
                for each in self._modes
            ],
        }
        if any(each.refuses_autocast for each in self._modes):
            plan["refuses_autocast"] = True
        return Stage(plan, {name: state[slot_of[name]] for name in names}, flags[mode])


def _settle_updates(functional: FunctionalModule, graphs: list[Graph]) -> None:
    """Drops updates of attributes that are never read, and refuses updates that change a shape.

    weight_norm, for one, stores its weight in an attribute on each call, which is no state. State
    that is read must keep its shape, because the programs hold that as constants.
    """
    read = {graph.state.get(each) for graph in graphs for op in graph.ops for each in op.reads()}
    for graph in graphs:
        for name, value in list(graph.updates.items()):
            shape = functional.slots[name].tensor.shape
            if name not in read and functional.slots[name].is_attribute:
                del graph.updates[name]
            elif name in read and value.shape != shape:
                raise GraphError(
                    f"the forward changes the shape of {name} from {list(shape)} to "
                    f"{list(value.shape or ())}, and a stage's state has fixed shapes. Pass it as "
                    "an argument and return it, or fix the sizes with free=()"
                )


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
