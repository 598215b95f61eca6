"""Decides which ops each stage runs, and what crosses each cut."""

import collections
import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any

from gradwire._stages.making.functional_module import Slot
from gradwire._stages.making.graph import DEVICE, DTYPE, Graph, Op, Variable, close, variables_in
from gradwire._stages.making.outputs import named_leaves
from gradwire._torch import pytree
from gradwire.errors import GraphError


@dataclasses.dataclass
class Piece:
    """One stage's share of a graph."""

    inputs: dict[str, Variable]  # By key in the dict handed on, or in the first stage by argument.
    ops: list[Op]
    constants: list[Variable]  # Those that it reads.
    state: dict[Variable, str]  # The weights and buffers that it reads, and their names.
    updates: dict[str, Variable]  # The new value of each buffer that it reassigns.
    outputs: Any
    exits: list[str]  # The keys in `outputs` of the model's outputs that it finishes.


class _Groups:
    """Disjoint sets."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def find(self, item: Hashable) -> Hashable:
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item] = self._parents.get(parent, parent)
            item = parent
        return item

    def join(self, items: Iterable[Hashable]) -> None:
        roots = [self.find(item) for item in items]
        for root in roots:
            self._parents[root] = roots[0]


class Flow:
    """Which op makes each value, and which values may share memory."""

    def __init__(self, graph: Graph) -> None:
        self.makers = {result: op for op in graph.ops for result in op.results}
        self.memory = _Groups()
        for op in graph.ops:
            if op.views:
                self.memory.join([*op.views, *op.results])
        self.writers: dict[Hashable, list[Op]] = collections.defaultdict(list)
        for op in graph.ops:
            for variable in op.writes:
                self.writers[self.memory.find(variable)].append(op)

    def sources(self, variable: Variable) -> list[Op]:
        """The ops that make or change a value."""
        if variable.formula is not None:
            return [op for operand in variable.formula.reads() for op in self.sources(operand)]
        maker = [self.makers[variable]] if variable in self.makers else []
        return [*maker, *self.writers.get(self.memory.find(variable), ())]

    def needed_for(self, variables: Iterable[Variable]) -> set[Op]:
        needed: set[Op] = set()
        pending = list(variables)
        while pending:
            for op in self.sources(pending.pop()):
                if op not in needed:
                    needed.add(op)
                    pending.extend(op.reads())
        return needed


def settle_state(graph: Graph, slots: dict[str, Slot]) -> None:
    """Drops ops that nothing depends on, and refuses a graph whose state a stage could not keep.

    Ops on buffers stay, because batch_norm does not declare what it writes.
    """
    flow = Flow(graph)
    slot_of = {variable: slots[name] for variable, name in graph.state.items()}
    stateful = {each for each, slot in slot_of.items() if not slot.is_parameter}
    kept = {op for op in graph.ops if op.random or op.writes or not op.results}
    kept |= {op for op in graph.ops if not stateful.isdisjoint(op.reads())}
    wanted = [*variables_in(pytree.tree_leaves(graph.outputs)), *graph.updates.values()]
    kept |= flow.needed_for([*wanted, *(read for op in kept for read in op.reads())])
    graph.ops = [op for op in graph.ops if op in kept]
    for op in graph.ops:
        for variable in op.reads():
            if variable.formula is not None and flow.writers.get(flow.memory.find(variable)):
                raise GraphError(
                    f"{op.scope or 'the forward'} changes a tensor that is neither a "
                    "parameter nor a buffer. Register it as a buffer"
                )
            slot = slot_of.get(variable)
            if slot and slot.is_attribute and slot.tensor.requires_grad:
                raise GraphError(
                    f"{graph.state[variable]} requires grad but is not a parameter. "
                    "Register it as one, or detach it"
                )


def place_exits(graph: Graph) -> None:
    """Lets a side output, such as an auxiliary classifier's, leave from an earlier stage.

    The ops that only a side output needs are its head, and move to the last stage whose values they
    read. The main outputs are the deepest, in layers, of those that depend on the last cut. A head
    that shares a module with other code stays where it ran, since moving it would tie weights
    across a cut.
    """
    outputs = list(variables_in(pytree.tree_leaves(graph.outputs)))
    if not graph.cuts or len(outputs) < 2:
        return
    flow = Flow(graph)
    at_cuts = variables_in(list(graph.cuts.values()))
    trunk = flow.needed_for([*_main_outputs(graph, outputs), *at_cuts, *graph.updates.values()])

    heads = _Groups()
    for op in graph.ops:
        for variable in op.reads():
            if variable in graph.state:
                heads.join([op, graph.state[variable].rpartition(".")[0]])
            elif op not in trunk:
                heads.join([op, *(other for other in flow.sources(variable) if other not in trunk)])
    members = collections.defaultdict(list)
    for op in graph.ops:
        members[heads.find(op)].append(op)
    for head in members.values():
        made = {result for op in head for result in op.results}
        if made.isdisjoint(outputs) or not trunk.isdisjoint(head):
            continue
        if any(each not in made and each not in graph.state for op in head for each in op.writes):
            continue
        sources = (other for op in head for each in op.reads() for other in flow.sources(each))
        earliest = max((other.part for other in sources if other in trunk), default=0)
        for op in head:
            op.part = min(op.part, earliest)


def _main_outputs(graph: Graph, outputs: list[Variable]) -> list[Variable]:
    beyond = set(list(graph.cuts.values())[-1])
    depths: dict[Variable, int] = collections.defaultdict(int)
    for op in graph.ops:
        reads = list(op.reads())
        is_layer = any(variable in graph.state for variable in reads)
        depth = max((depths[variable] for variable in reads), default=0) + is_layer
        changed = [each for each in (*op.results, *op.writes) if each not in graph.state]
        depths.update(dict.fromkeys(changed, depth))
        if not beyond.isdisjoint(reads):
            beyond.update(changed)
    candidates = [output for output in outputs if output in beyond] or outputs
    deepest = max(depths[output] for output in candidates)
    return [output for output in candidates if depths[output] == deepest]


def partition(graph: Graph, count: int) -> list[Piece]:
    """Divides a graph into `count` pieces, last first: each returns what the next one lacks."""
    parts = {op: min(op.part, count - 1) for op in graph.ops}
    made_in = {result: parts[op] for op in graph.ops for result in op.results}
    leaves = named_leaves(graph.outputs)
    output_names = {leaf: name for name, leaf in leaves if leaf in made_in}
    ambient = {DEVICE, DTYPE, *graph.state, *graph.constants}  # No stage is handed these.
    pieces: list[Piece] = []
    outputs = graph.outputs
    for part in reversed(range(count)):
        ops = [op for op in graph.ops if parts[op] == part]
        updates = {name: x for name, x in graph.updates.items() if made_in.get(x, 0) == part}
        results = [*updates.values(), *pytree.tree_leaves(outputs)]
        given = graph.inputs if part == 0 else []
        _, missing = close(given, ops, results)
        # Each stage checks every size guard that it can, as the one before may be in another mode.
        guards = [op for op in graph.guards if not close([*given, *missing], [op], [])[1]]
        ops, _ = close([*given, *missing], [*guards, *ops], results)
        crossing = [variable for variable in missing if variable not in ambient]
        if part == 0 and crossing:
            label = crossing[0].labels[-1][1] if crossing[0].labels else "a value"
            raise GraphError(f"{label} is made inside a custom Function and used outside it")
        inputs = _name(crossing or given, part - 1, output_names)
        handed_on = outputs.items() if part < count - 1 else ()
        exits = [key for key, each in handed_on if each in output_names and made_in[each] == part]
        constants = [variable for variable in missing if variable in graph.constants]
        state = {variable: name for variable, name in graph.state.items() if variable in missing}
        pieces.insert(0, Piece(inputs, ops, constants, state, updates, outputs, exits))
        outputs = dict(sorted(inputs.items()))
    return pieces


def _name(
    variables: list[Variable], part: int, output_names: dict[Variable, str]
) -> dict[str, Variable]:
    """Chooses a key for each value that crosses a cut.

    A key names the module that made the value, and is the same in train and eval mode.
    """
    named: dict[str, Variable] = {}
    for variable in variables:
        labels = [label for since, label in variable.labels if since <= part]
        fallback = variable.labels[0][1] if variable.labels else str(variable.size or "value")
        key = base = output_names.get(variable) or (labels[-1] if labels else fallback)
        number = 1
        while key in named:
            number += 1
            key = f"{base}#{number}"
        named[key] = variable
    return named
