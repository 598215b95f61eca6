"""Writes a message's graph. The walk is C: this is what it asks of Python on the way."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import GraphExecGroup

from gradwire import _C, _torch
from gradwire._capture import hooks
from gradwire._capture.lifter.calling import NodeCall
from gradwire._capture.lifter.guard import StateGuard
from gradwire._capture.lifter.plans import NODE_TYPES
from gradwire._capture.lifter.tracing import dead_end, trace_node
from gradwire._capture.lifter.unpacking import keep_answers
from gradwire._capture.modules import annotating, origins
from gradwire._capture.recorder.record import Record
from gradwire._contract import LiftedOp
from gradwire._objects.walking import map_instances
from gradwire._torch import activation_checkpoints, node_layout, saved_hooks
from gradwire.errors import GraphError

_log = logging.getLogger("gradwire")

_CUT = "send a cut with graph=False"
_RECORD = "compute it under gradwire.record() and pass record="


class _Callbacks:
    """The contract's LifterCallbacks."""

    node_types = NODE_TYPES
    hook_places = staticmethod(saved_hooks.hook_places)
    is_exact = staticmethod(activation_checkpoints.is_exact)

    def __init__(self, drops_hooks: bool, name_of: hooks.NameOf, recorded: bool) -> None:
        self._drops_hooks = drops_hooks
        self._name_of = name_of
        self._recorded = recorded
        self._guard = StateGuard()
        self._group = GraphExecGroup()
        self._explained: GraphError | None = None
        self._spliced: list[object] = []

    def is_named(self, tensor: Tensor) -> bool:
        return type(tensor) is nn.Parameter and self._name_of(tensor) is not None

    def check_hooks(self, node: Any) -> None:
        try:
            if not self._drops_hooks:
                hooks.check_node(node)
        except GraphError as error:
            self._explained = error
            raise

    @contextmanager
    def _reading(self, node: Any) -> Iterator[None]:
        """For whatever unpacks a node's saved tensors, which may run the user's forward again."""
        saved = saved_hooks.raw_saved_tensors(node)
        with ExitStack() as stack:
            for hook in keep_answers(saved, self._guard.as_it_is_now):
                activation_checkpoints.make_repeatable(hook, stack)
            stack.enter_context(self._guard.watching())
            yield

    def unpack(self, node: Any, field: str) -> Any:
        with activation_checkpoints.sharing_recomputation(self._group), self._reading(node):
            saved = getattr(node, field)
        return map_instances(self._guard.as_it_is_now, saved)

    def splice(self, node: Any) -> tuple[tuple[Any, int], ...] | None:
        if not activation_checkpoints.is_reentrant(node):
            return None
        with activation_checkpoints.sharing_recomputation(self._group), self._reading(node):
            outputs = activation_checkpoints.recompute(node)
        self._spliced.append(outputs)
        edges = ((None, 0) if each is None else (each.grad_fn, each.output_nr) for each in outputs)
        return tuple(edges)

    def trace(self, node: Any, used: list[int]) -> LiftedOp:
        if all(following is None for following, _ in node.next_functions):
            return dead_end(used)
        call = NodeCall(node, used, self.unpack)
        with self._reading(node):
            return trace_node(node.name(), call)

    def finish_reading(self) -> None:
        self._guard.restore()

    def explain(self, node: Any, cause: BaseException) -> BaseException:
        """The exception to raise for a node that cannot travel."""
        is_ordinary = isinstance(cause, Exception) and not isinstance(cause, MemoryError)
        if cause is self._explained or not is_ordinary:
            return cause
        reason = str(cause) if isinstance(cause, GraphError) else f"{type(cause).__name__}: {cause}"
        # A record would lift any other custom node too.
        recordable = "Compiled" in node.name() or "context_fn" in reason
        advice = _CUT
        if "backward through the graph a second time" in reason:
            reason = "a backward has already freed its saved tensors"
            advice = f"pass retain_graph=True to that backward, or {_CUT}"
            recordable = not isinstance(node, _torch.PythonNode)
        elif "modified by an inplace operation" in reason:
            reason = "a tensor that it saved has since been modified in place"
            reason += ", as by an optimizer step"
        if recordable and not self._recorded:
            advice = f"{_RECORD}, or {advice}"
        error = GraphError(f"the node {node.name()} cannot travel: {reason}; {advice}")
        error.__cause__ = cause
        self._explained = error
        return error

    def explain_change(self, tensor: Tensor) -> GraphError:
        name = self._name_of(tensor) or f"an input of shape {list(tensor.shape)}"
        return GraphError(
            f"{name} has been modified since it was recorded, as by an optimizer step; call dumps "
            f"before changing it, or {_CUT}"
        )


def write_graph(
    encoder: _C.Encoder,
    record: Record | None,
    *,
    use_record: bool,
    drops_hooks: bool,
    name_of: hooks.NameOf,
    model: nn.Module | None,
) -> bool:
    """False if the record cannot explain the graph. The encoder is then of no further use."""
    node_layout.calibrate()
    if record is not None:
        record.step_log.skip_later_steps()
    callbacks = _Callbacks(drops_hooks, name_of, recorded=record is not None)
    wants_notes = record is not None or bool(origins.live_trees)
    sources: dict[int, Any] | None = {} if wants_notes else None
    with _torch.building_graph():
        try:
            recorder = record.recorder if record is not None and use_record else None
            problem = _C.write_graph(encoder, callbacks, recorder, sources)
        finally:
            callbacks.finish_reading()
    if problem is not None:
        _log.info("sending the graph with its saved tensors, not the record, because %s", problem)
    elif sources and (count := max(sources)):
        by_op = map(sources.get, range(count))
        annotating.add_notes(encoder, by_op, record.module_trace if record else None, model)
    return problem is None
