"""The step log of a record: what a replay needs beside the module trace's ops.

The trace calls it around each op, to note the op's place and to keep inputs, draws and results.
"""

import threading
import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook as call_after_steps
from torch.optim.optimizer import register_optimizer_step_pre_hook as call_before_steps

from gradwire import _C, _torch
from gradwire._capture.modules.module_trace import ModuleTrace
from gradwire._capture.modules.observations import Observation, copy_of
from gradwire._capture.recorder import op_traits
from gradwire._capture.recorder.step_inputs import StepInputs, span_of
from gradwire._capture.recorder.unread_rows import LOOKUPS, Lookups, erase_unread_rows
from gradwire._contract import StepTraits
from gradwire._format import masks, steps
from gradwire._format.outline import NO_CALL, Outline
from gradwire._format.steps import BACKWARD, FORWARD, NONE, PARAMETER, UPDATE, Place, Step
from gradwire._objects.keras import own_parameters
from gradwire._objects.walking import map_instances, tensors_in
from gradwire._replay.context import STEP_RESOLVER
from gradwire.errors import GraphError

# These choose indices by comparing numbers, so rounding can change their choice.
RANKING_OPS = {"argmax", "argmin", "argsort", "kthvalue", "max", "min", "sort", "topk"}
_STRIDING = ("aten::as_strided", "aten::_reshape_alias")
_MASKING = ("aten::bernoulli", "aten::native_dropout")
_COLLECTIVES = ("c10d", "_c10d_functional")
_FILLING_LISTS = ("aten::_foreach_copy_", "aten::_foreach_zero_", "aten::_fused_sgd_")

_waiting: "weakref.WeakValueDictionary[int, StepLog]" = weakref.WeakValueDictionary()
"""The logs that are open, or that refer to weights which an optimizer may yet change."""


def _waiting_logs() -> list["StepLog"]:
    """Another thread may add one meanwhile, and torch.compile cannot trace them."""
    references = [] if torch.compiler.is_compiling() else _waiting.valuerefs()
    return [log for reference in references if (log := reference()) is not None]


@cache
def _hook_optimizers() -> None:
    """The hooks are never removed, since torch fails if that happens during a step."""

    def before(optimizer: Optimizer, *_: object) -> None:
        for log in _waiting_logs():
            log.before_step(optimizer)

    def after(*_: object) -> None:
        for log in _waiting_logs():
            log.stepping.discard(threading.get_ident())

    call_before_steps(before)
    call_after_steps(after)


@cache
def _chooses(overload: Any) -> bool:
    name = _torch.schema_of(overload).name.removeprefix("aten::")
    return name in RANKING_OPS or op_traits.reads_data(overload)


@cache
def _traits(overload: Any, keeps_values: bool) -> StepTraits:
    name, schema = overload.name(), _torch.schema_of(overload)
    if schema is None:
        return StepTraits(name, needs_keeping=keeps_values)
    writes = bool(_torch.written_arguments(overload)) and name != "aten::record_stream"
    has_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    if not (writes or has_tensors or _chooses(overload)):
        return StepTraits(None)
    flags = op_traits.filling_flags(overload, op_traits.returns_views(overload))
    draws = torch.Tag.nondeterministic_seeded in overload.tags
    return StepTraits(
        name,
        allocates=bool(flags & _C.TRAIT_ALLOCATES),
        ignores_first=bool(flags & _C.TRAIT_IGNORES_VALUES),
        fills_lists=name.startswith(_FILLING_LISTS),
        needs_preparing=writes or name.startswith(_STRIDING),
        needs_keeping=keeps_values or draws or _chooses(overload) or name in LOOKUPS,
    )


def uses_tf32() -> bool:
    backends = torch.backends
    settings = backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv  # type: ignore[attr-defined]
    return any(each.fp32_precision in ("tf32", "bf16") for each in settings)


class StepLog:
    """The contract's StepCallbacks."""

    def __init__(self, trace: ModuleTrace, keeps_step: bool) -> None:
        self.stepping: set[int] = set()
        """The threads that are in an optimizer's step."""
        self._problem = None if keeps_step else "it was made only to be described"
        """Why the step cannot be replayed. From then on, only the trace's own values are kept."""
        self._trace = trace
        self._outline: Outline | None = None
        self._call: Callable[[], int] | None = None
        self._thread = threading.get_ident()
        self._first_sequence = _torch.sequence_number()
        self._uses_tf32 = uses_tf32()
        self._inputs = StepInputs()
        self._roles: dict[int, tuple[str, str | None]] = {}
        self.stored: dict[int, Any] = {}
        self._masks: dict[int, tuple[Tensor, torch.Size, torch.dtype]] = {}
        """Dropout masks, with a bit for each element."""
        self._lookups: Lookups = {}
        self._names: list[tuple[int, str, str]] = []
        self._outputs: list[int] = []
        self._optimizers: dict[Optimizer, None] = {}
        self._rows: list[tuple[int, int, bool, bool]] | None = None
        self._has_backward = False
        if keeps_step:
            _hook_optimizers()
            _waiting[id(self)] = self

    def follow_outline(self, outline: Outline, call: Callable[[], int]) -> None:
        """For ops that no module runs here, but whose calls a message has noted."""
        self._outline, self._call = outline, call

    def give_up(self, error: BaseException) -> None:
        if not isinstance(error, Exception):
            raise error
        self._problem = self._problem or str(error)

    def traits_of(self, overload: Any) -> StepTraits:
        if _torch.schema_of(overload) is None or overload.namespace in _COLLECTIVES:
            self.give_up(GraphError(f"it runs {overload.name()}, which cannot be replayed"))
        return _traits(overload, self._trace.keeps_values)

    def stand_in_for(self, argument: object) -> object:
        if isinstance(argument, torch.Generator):
            return None  # The draws are stored, so a replay needs no generator.
        self.give_up(GraphError(f"an op's argument of type {type(argument)} cannot travel"))
        return type(argument).__name__

    def place(self) -> tuple[str, int, Any, int, int, int] | None:
        """The phase, the call, the line, autograd's next sequence number and, in a backward, the
        sequence number of the node or the value of the leaf whose gradient it accumulates."""
        if self._problem is not None:
            return None
        phase, sequence, leaf = FORWARD, NONE, NONE
        thread = threading.get_ident()
        if _torch.current_task() >= 0:
            phase, node, self._has_backward = BACKWARD, _torch.current_node(), True
            if isinstance(node, _torch.AccumulateGrad):
                leaf = self._trace.value_of(node.variable)
            elif node is not None:
                _C.free_in_steps(node)
                sequence = _torch.sequence_of(node)
        elif thread in self.stepping and not torch.is_grad_enabled():
            phase = UPDATE
        # Each thread numbers its own nodes.
        following = _torch.sequence_number() if thread == self._thread else 0
        call = self._trace.call if self._call is None else self._call()
        return phase, call, _torch.user_line(thread), following, sequence, leaf

    def add_value(self, tensor: Tensor, value: int, previous: int, is_described: int) -> None:
        observations = self._trace.observations
        if is_described and previous == NONE:
            self._trace.note_input(tensor, value)
        elif is_described and self._trace.keeps_values:
            self._trace.observe(tensor, value)
        elif previous in observations:
            observations[value] = observations[previous]
        if previous == NONE and self._problem is None:
            self._inputs.add(tensor, value)

    def prepare(self, overload: Any, args: Any, kwargs: Any) -> list[Tensor]:
        written = op_traits.written_tensors(overload, args, kwargs or {})
        if self._problem is not None:
            return written
        if overload.name().startswith(_STRIDING):
            for alias, _ in self._inputs.in_storage_of(args[0]):
                if span_of(alias) != range(alias.nbytes):
                    raise GraphError(f"it runs {overload.name()} on a part of a larger input")
        for tensor in written:
            for item in self._inputs.before_write(tensor):
                self._trace.forget(item.value, tensor)
        return written

    def _store(self, value: int, result: Any, role: str | None = None) -> None:
        if isinstance(result, Tensor) and value not in self.stored:
            seen = self._trace.observations.get(value)
            self.stored[value] = copy_of(result) if seen is None else seen.activation
        elif isinstance(result, int | float | complex):
            self.stored[value] = result
        if role is not None and result is not None:
            self._roles.setdefault(value, (role, None))

    def _observe(self, overload: Any, args: Any, results: list[tuple[int, Any]]) -> None:
        """Keeps an op's results for `describe`. Views of weights are left out."""
        trace = self._trace
        is_view = _torch.schema_of(overload) is not None and op_traits.returns_views(overload)
        source = trace.observations.get(trace.value_of(args[0])) if is_view else None
        for value, result in results:
            if source is not None and overload is _torch.DETACH:
                trace.observations[value] = Observation(source.activation, source.line)
            elif isinstance(result, Tensor) and (source is not None or not is_view):
                trace.observe(result, value)

    def keep(
        self, overload: Any, args: Any, kwargs: Any, results: list[Any], first: int, described: int
    ) -> None:
        numbered = list(enumerate(results, first))
        has_values = self._trace.keeps_values and not _traits(overload, True).allocates
        if has_values and described > 0:
            self._observe(overload, args, numbered[:described])
        if self._problem is not None:
            return
        if overload.name() in LOOKUPS and self._inputs.in_storage_of(args[0]):
            self._lookups[first] = map_instances(copy_of, args[1:])
        if torch.Tag.nondeterministic_seeded in overload.tags:
            if not op_traits.draws_nothing(overload, args, kwargs or {}):
                # Dropout's first result is computed again from its second, the mask.
                for value, result in numbered[overload.name() == "aten::native_dropout" :]:
                    if overload.name().startswith(_MASKING) and not self._trace.keeps_values:
                        self._roles[value] = steps.DRAW, None
                        with _torch.unobserved():
                            self._masks[value] = masks.pack(result), result.shape, result.dtype
                    else:
                        self._store(value, result, steps.DRAW)
        elif _chooses(overload):
            # No rounding can change how integers rank, and what indexing selects is no choice.
            may_tip = op_traits.reads_data(overload) or args[0].is_floating_point()
            is_choice = may_tip and overload.name() not in op_traits.SELECTING
            for value, result in numbered:
                if not isinstance(result, Tensor) or (result.dtype == torch.int64 and is_choice):
                    self._store(value, result, steps.CHOICE)
            for mask in (each for each in tensors_in(args[1:]) if each.dtype == torch.bool):
                if (value := self._trace.value_of(mask)) not in self._inputs.roles:
                    self._store(value, mask, steps.CHOICE)
        if has_values:
            # Some ops only may return a view, such as `reshape` under inference_mode.
            viewed = _torch.storage_id(args[0]) if op_traits.returns_views(overload) else None
            for value, result in numbered:
                if viewed is None or _torch.storage_id(result) != viewed:
                    self._store(value, result)

    def name(self, tensor: Any, role: str, name: str) -> bool:
        """Returns whether the step has this tensor. Its first name counts."""
        if (value := self._trace.value_of(tensor)) != NONE:
            self._names.append((value, role, name))
        return value != NONE

    def note_outputs(self, outputs: Iterable[Any]) -> None:
        """Takes the tensors that a call of the model has returned."""
        self._outputs += [value for value in map(self._trace.value_of, outputs) if value != NONE]

    def before_step(self, optimizer: Optimizer) -> None:
        if self._rows is None:
            self.stepping.add(threading.get_ident())
            self._optimizers[optimizer] = None
            return
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        changed = {_torch.storage_id(weight) for weight in weights if type(weight) is nn.Parameter}
        for item in self._inputs.all:
            if _torch.storage_id(item.tensor) in changed:
                self._inputs.copy(item)

    def skip_later_steps(self) -> None:
        """For a log that has its copies, or whose record was sent as a graph and needs none."""
        if self._rows is not None:
            _waiting.pop(id(self), None)

    def finish(self, modules: list[tuple[str, nn.Module]]) -> None:
        """Ends the log. A whole step is meant to be kept, so its inputs are copied now."""
        self._rows = self._trace.values()
        self._inputs.stop()
        optimizers, self._optimizers = self._optimizers, {}
        if self._problem is not None:
            self._inputs, self.stored = StepInputs(), {}
            return
        for path, module in modules:
            self._name_weights(path, module, optimizers)
        if self._has_backward or self._trace.keeps_values:
            self.skip_later_steps()
            for item in self._inputs.all:
                self._inputs.copy(item)

    def _name_weights(self, path: str, module: nn.Module, optimizers: Iterable[Optimizer]) -> None:
        prefix = f"{path}." if path else ""
        for name, buffer in _torch.buffer_table(module).items():
            self.name(buffer, steps.BUFFER, prefix + name)
        for name, weight in own_parameters(module).items():
            if weight is not None and self.name(weight, PARAMETER, prefix + name):
                gradient = weight.grad if weight.is_leaf else None
                self.name(gradient, steps.STATE, f"{prefix}{name}.grad")
                for optimizer in optimizers:
                    for key, state in optimizer.state.get(weight, {}).items():
                        self.name(state, steps.STATE, f"{prefix}{name}.{key}")

    def to_step(self) -> Step:
        if self._rows is None:
            raise GraphError("the record is still open: use it after its `with` block")
        if self._problem is not None:
            raise GraphError(f"this record cannot be saved or replayed: {self._problem}")
        values = list(map(steps.ValueRow._make, self._rows))
        roles = self._inputs.roles
        named = {values[value].memory: (role, name) for value, role, name in reversed(self._names)}
        roles |= {value: named[value] for value in named.keys() & roles.keys()}
        unpacked = {value: masks.unpack(*mask) for value, mask in self._masks.items()}
        step = Step(
            program=self._trace.to_program(STEP_RESOLVER),
            geometries=list(self._trace.geometries),
            values=values,
            places=[],
            lines=[],
            outline=self._outline or self._trace.outline(),
            roles=self._roles | roles,
            outputs=self._outputs,
            stored=self.stored | unpacked | self._inputs.tensors(),
            has_values=self._trace.keeps_values,
            uses_tf32=self._uses_tf32,
            torch_version=str(torch.__version__),
        )
        _place_ops(step, [row[-1] for row in self._trace.ops], self._first_sequence)
        _find_updates_and_constants(step)
        with _torch.unobserved():
            erase_unread_rows(step, map_instances(Tensor.cpu, self._lookups))
        return step


_torch.never_compile(StepLog.__init__)
_torch.never_compile(StepLog.finish)


def _place_ops(step: Step, noted: list[Any], first_sequence: int) -> None:
    """Gives each backward op the module call and the line of the op that made its node."""
    # A node was made by the first op after which its sequence number had been used.
    following = list(accumulate((row[3] for row in noted), max))
    lines: dict[Any, int] = {}
    for _, group in groupby(noted, lambda row: row[0]):
        rows = list(group)
        # Any line but that of `loss.backward()` is in a hook or a custom Function.
        usual = Counter(row[2] for row in rows).most_common(1)[0][0]
        for phase, call, source, _, sequence, leaf in rows:
            line = NONE if source is None else lines.setdefault(source, len(lines))
            origin = NONE if leaf == NONE else step.producers[step.values[leaf].memory].number
            if sequence >= first_sequence:
                origin = bisect_right(following, sequence)
                while origin < len(step.places) and step.ops[origin].name.startswith("gw::"):
                    origin += 1
            # Inside a module's call, an activation checkpoint is running its forward again.
            if call != NO_CALL or not 0 <= origin < len(step.places):
                origin = NONE
            else:
                call = step.places[origin].call
                line = step.places[origin].line if source in (usual, None) else line
            step.places.append(Place(phase, call, origin, line))
    step.lines = list(lines)


def _find_updates_and_constants(step: Step) -> None:
    """An update need not be an optimizer's: it is whatever uses gradients or writes to weights."""
    gradients = {value for value in step.roles if step.role_of(value) == steps.STATE}
    for op, place in zip(step.ops, step.places, strict=True):
        in_weights = {v for v in op.results if step.role_of(step.values[v].memory) == PARAMETER}
        writes_weight = any(step.values[value].is_written for value in in_weights)
        is_update = writes_weight or not gradients.isdisjoint(op.operands)
        if is_update and (place.phase, place.call) == (FORWARD, NO_CALL):
            step.places[op.number] = place._replace(phase=UPDATE)
        if step.places[op.number].phase != FORWARD and op.name != steps.INPUT_OP:
            gradients.update(set(op.results) - in_weights)
        if op.name == "aten::lift_fresh" and step.roles.get(op.operands[0]) == (steps.INPUT, None):
            step.roles[op.operands[0]] = steps.CONSTANT, None
