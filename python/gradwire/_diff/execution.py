"""Runs a step on any device and in any floating-point type, with its recorded draws and choices."""

import math
import mmap
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from gradwire import _C, _torch
from gradwire._capture.recorder.op_traits import returns_views, written_tensors
from gradwire._capture.recorder.step_log import RANKING_OPS
from gradwire._contract import ResolvedOp
from gradwire._describe.sources.arguments import short_name
from gradwire._format import steps
from gradwire._format.steps import Geometry, Step, StepOp
from gradwire._objects.walking import map_instances, tensors_in
from gradwire._replay import budget, builtins, moving, ops
from gradwire._replay.context import LoadContext
from gradwire._replay.ops import by_name
from gradwire._replay.portable_steps import STEP_EQUIVALENTS
from gradwire.errors import FormatError, GraphError
from gradwire.limits import Limits, checked

_DELAY_SECONDS = 5.0
_OPS_BETWEEN_RELEASES = 8
_UPDATE_OPS = (
    *(f"aten::_fused_{name}_" for name in ("adagrad", "adam", "adamw", "sgd")),
    *("aten::_amp_foreach_non_finite_check_and_unscale_", "aten::_amp_update_scale_"),
)
"""A step may run these, though a graph may not."""
_ALWAYS_FLOAT32 = re.compile(
    r"aten::(_amp_update_scale_ self|\S+ (found_inf|\w+_scale|state_steps))"
)
"""The arguments of those ops, as "op argument", that their kernels take in no other dtype."""
_COMPLEX = {torch.float64: torch.complex128}


class Options:
    """What the caller allows, and what all replays for one call of `diff` or `replay` share."""

    def __init__(self, title: str, allow: Iterable[Any], limits: Limits | None) -> None:
        self.allow = (allow,) if isinstance(allow, str | type) else tuple(allow)
        self.limits = checked(limits)
        self.progress = tqdm(desc=title, total=0, unit=" ops", delay=_DELAY_SECONDS, leave=False)
        self.mappings: dict[mmap.mmap, tuple[str, os.stat_result]] = {}
        """The files that are mapped, each with its path and status. Nothing writes to them."""


class Stop(BaseException):
    """Ends a replay early."""


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise FormatError(f"the record has a dtype, {name!r:.40}, that this torch lacks")
    return dtype


def replaced(dtype: torch.dtype, floating: torch.dtype | None) -> torch.dtype:
    if floating is None or not is_inexact(dtype):
        return dtype
    return floating if dtype.is_floating_point else _COMPLEX.get(floating, torch.complex64)


@cache
def _is_dense(geometry: Geometry) -> bool:
    expected = 1
    for stride, size in sorted(zip(geometry.strides or (), geometry.sizes, strict=False)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return geometry.strides is not None


def laid_out(tensor: Tensor, geometry: Geometry, dtype: torch.dtype, copy: bool = False) -> Tensor:
    """Later views were recorded for these strides, which another kernel may not have given."""
    if tensor.layout != torch.strided or not _is_dense(geometry):
        return tensor.to(dtype, copy=copy)
    if not copy and tensor.dtype == dtype and tensor.stride() == geometry.strides:
        return tensor
    assert geometry.strides is not None
    return filled(tensor.new_empty_strided(geometry.sizes, geometry.strides, dtype=dtype), tensor)


def filled(target: Tensor, source: Tensor) -> Tensor:
    """Copies into new memory, for which page faults would take most of the time."""
    if target.is_cpu:
        _C.prefer_huge_pages(target)
    return target.copy_(source)


def _into_out(function: Callable[..., Tensor], /, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    result = function(*args, **kwargs)
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _run_update(overload: Any, /, *args: Any, **kwargs: Any) -> None:
    arguments = by_name(overload, args, kwargs)
    lists = [item for name, item in arguments.items() if type(item) is list and "step" not in name]
    if any(len({each.shape for each in row}) > 1 for row in zip(*filter(None, lists), strict=True)):
        raise ValueError("its tensors differ in shape")
    names = [name for name in arguments if _ALWAYS_FLOAT32.fullmatch(f"{overload.name()} {name}")]
    narrow = map_instances(Tensor.float, {name: arguments[name] for name in names})
    overload(**arguments | narrow)
    for old, new in zip(tensors_in([*map(arguments.get, names)]), tensors_in(narrow), strict=True):
        old.copy_(new)


def _flatten(result: Any) -> list[Any]:
    is_nested = isinstance(result, list | tuple)
    return [leaf for item in result for leaf in _flatten(item)] if is_nested else [result]


class Execution(LoadContext):
    """One replay. The C loop calls `_run_op` for each op, and subclasses look at the results."""

    def __init__(self, step: Step, options: Options, device: Any, dtype: Any) -> None:
        """With None for the device or the dtype, it is that of the record."""
        self.target = target = device or step.device
        # Tensors that a run kept on the CPU beside its accelerator stay there.
        keeps_cpu = len({each.device_type for each in step.geometries}) > 1 and step.device is None
        super().__init__(lambda source: source if source.type == "cpu" and keeps_cpu else target)
        self.step = step
        self.dtype = dtype or (None if step.dtype is None else dtype_named(step.dtype))
        self.last_op = len(step.ops)
        self.follows_choices = True
        """Whether the recorded indices and masks take the place of those computed here."""
        self.other_choices: set[int] = set()
        """The choices for which this replay computed something else than the record has."""
        self.gaps: dict[int, float] = {}
        """For those that rank elements: how far off the recorded ones are, beside the largest."""
        self.placeholders: set[int] = set()
        """The workspaces that a kernel made in the run, and that are missing or differ here."""
        self._options = options
        self.written_memories = {row.memory for row in step.values if row.is_written}
        self._found: dict[str, ResolvedOp] = {}
        self._missing: set[int] = set()
        self._next = 0

    def run(self) -> None:
        self._options.progress.total += min(self.last_op, len(self.step.ops))
        program = self.step.program.resolved_by(self)
        # Some kernels make the workspaces for their backward only if grad mode is on.
        held = budget.held_to(self._options.limits)
        with _torch.unobserved(), _torch.building_graph(), held, suppress(Stop):
            program.run(())

    def resolve(self, names: list[str]) -> tuple[ResolvedOp, ...]:
        """An op with an `out=` argument runs as the one without, if that is allowed."""
        plain = {name: name for name in names if name not in (steps.INPUT_OP, steps.UPDATED_OP)}
        for name in plain:
            if name.startswith("gw::"):
                raise FormatError(f"malformed message: a record cannot run {name!r}")
            overload = None if ops.is_allowed(name) else ops.find_overload(name)
            if name.startswith("aten::") and overload and (other := _torch.without_out(overload)):
                plain[name] = other.name()
        finder = LoadContext(None, (*self._options.allow, *_UPDATE_OPS, "aten::detach_"))
        for name, found in zip(plain, finder.find_all([*plain.values()]), strict=True):
            if plain[name] != name:
                function = partial(_into_out, found.function)
                found = ResolvedOp(function, ops.find_overload(name))
            elif name.startswith(_UPDATE_OPS):
                found = found._replace(function=partial(_run_update, found.overload))
            self._found[name] = found
        return (ResolvedOp(self._run_op, None),) * len(names)

    def explain(self, index: int, name: str, cause: BaseException) -> BaseException:
        error = super().explain(index, name, cause)
        if type(error) is GraphError:
            path = self.step.path_of(self.step.places[index].call)
            op = f"op {index} of the record, {name}{f' in {path}' if path else ''}"
            target = f"on {self.target or 'its device'} in {self.dtype or 'its dtype'}"
            error.args = (f"{op}, cannot be replayed {target}: {cause}",)
        return error

    def _run_op(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        if self._next > self.last_op:
            raise Stop
        op = self.step.ops[self._next]
        self._next += 1
        if op.number % _OPS_BETWEEN_RELEASES == 0:
            # Values are read once, and a file of them may be larger than the memory.
            for mapping in self._options.mappings:
                mapping.madvise(mmap.MADV_DONTNEED)
        self._options.progress.update()
        if op.name == steps.INPUT_OP:
            results = [self.stored(op.results[0], self.input(op.results[0]))]
        elif op.name == steps.UPDATED_OP:
            results = [args[0]]
        else:
            results = self.compute(op, args, kwargs)
        self.visit(op, results)
        return results

    def overload_of(self, op: StepOp) -> Any:
        return self._found[op.name].overload

    def reads(self, op: StepOp, values: set[int]) -> bool:
        """Whether an operand is one of these values, or a view of one."""
        return bool(values) and any(self.step.values[v].memory in values for v in op.operands)

    def input(self, value: int) -> Any:
        return self.step.stored[value]

    def visit(self, op: StepOp, results: list[Any]) -> None:
        """Called after each op."""

    def stored(self, value: int, tensor: Tensor) -> Tensor:
        """A tensor of the record as this value. It is a copy if a later op writes to it."""
        geometry = self.step.geometry_of(value)
        if geometry is None:
            raise FormatError("malformed message: a tensor of its record has no geometry")
        is_at_home = tensor.device.type == geometry.device_type
        tensor = tensor.to(self.device(str(tensor.device) if is_at_home else geometry.device_type))
        dtype = replaced(dtype_named(geometry.dtype), self.dtype)
        return laid_out(tensor, geometry, dtype, copy=value in self.written_memories)

    def number(self, op: StepOp, number: float) -> float:
        """A mask's constant, such as float32's minimum, must fit a narrower dtype too."""
        if self.dtype is None or not math.isfinite(number) or abs(number) < 1e38:
            return number
        return math.copysign(min(abs(number), torch.finfo(self.dtype).max), number)

    def compute(self, op: StepOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        step = self.step
        roles = [step.role_of(value) for value in op.results]
        if steps.DRAW in roles and not self._needs_equivalent(op, args, self.dtype):
            return self._with_draws(op, args, kwargs)
        results = self.call(op, args, kwargs, self.dtype)
        for at, value in enumerate(op.results):
            if roles[at] == steps.CHOICE:
                self._follow_choice(op, at, results, args, kwargs)
            results[at] = self.conformed(op, value, results[at], args)
        return results

    def _with_draws(self, op: StepOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        found = [self.step.stored.get(value) for value in op.results]
        if op.name == "aten::native_dropout":
            mask = self.stored(op.results[1], self.step.stored[op.results[1]])
            scale = builtins.dropout_scale(args[1], args[0].dtype, args[0].device)
            return [torch.ops.aten.native_dropout_backward(args[0], mask, scale), mask]
        written = iter(written_tensors(self.overload_of(op), args, kwargs))
        for at, value in enumerate(op.results):
            if isinstance(tensor := found[at], Tensor) and self.step.values[value].is_written:
                found[at] = next(written).copy_(tensor)
            elif isinstance(tensor, Tensor):
                found[at] = self.stored(value, tensor)
        return found

    def _follow_choice(self, op: StepOp, at: int, results: Any, args: Any, kwargs: Any) -> None:
        """Later shapes and branches were recorded for these indices, so other ones may not fit."""
        value = op.results[at]
        recorded, computed = self.step.stored[value], results[at]
        if not isinstance(recorded, Tensor):
            if type(recorded) in (bool, int) and recorded != computed:
                self.other_choices.add(value)
            return
        recorded = recorded.to(computed.device)
        if computed.equal(recorded):
            return
        self.other_choices.add(value)
        elements = None
        if short_name(op.name) in RANKING_OPS and value == op.results[-1]:
            arguments = by_name(self.overload_of(op), args, kwargs)
            dim, is_sorted = arguments.get("dim"), arguments.get("sorted", True)
            source, dim = (args[0].flatten(), 0) if dim is None else (args[0], dim)
            shape = [-1 if at == dim % source.dim() else n for at, n in enumerate(source.shape)]
            elements, right = (source.gather(dim, i.reshape(shape)) for i in (recorded, computed))
            gap = elements - right if is_sorted else elements.sort(dim)[0] - right.sort(dim)[0]
            largest = source.abs().where(source.abs() < 1e30, 0).max()
            self.gaps[value] = float(gap.nan_to_num(0).abs().max() / largest)
        if self.follows_choices:
            is_written = self.step.values[value].is_written
            results[at] = computed.copy_(recorded) if is_written else recorded.clone()
            if at == 1 and elements is not None:
                results[0] = elements.reshape(recorded.shape)

    def conformed(self, op: StepOp, value: int, result: Any, args: tuple[Any, ...]) -> Any:
        geometry, row = self.step.geometry_of(value), self.step.values[value]
        if geometry is None or row.is_written:
            return result
        dtype = replaced(dtype_named(geometry.dtype), self.dtype)
        # This kernel makes its workspace only for operands that require grad, and none does here.
        if result is None or (op.name == "aten::_sparse_mm_reduce_impl" and value > op.results[0]):
            self.placeholders.add(value)
            self._missing.add(value)
            device = self.device(geometry.device_type)
            return torch.zeros((), dtype=dtype, device=device).expand(geometry.sizes)
        if result.shape != geometry.sizes:
            # The later results of a kernel are often workspaces, whose sizes vary.
            if value == op.results[0] and not self.reads(op, self.placeholders):
                raise ValueError(f"its result has shape {[*result.shape]}, not {[*geometry.sizes]}")
            self.placeholders.add(value)
            return result
        if row.memory != value:
            return result
        # A cast that made a copy in the run has nothing to do if all dtypes are one.
        return laid_out(result, geometry, dtype, copy=bool(args) and result is args[0])

    def _needs_equivalent(self, op: StepOp, args: Any, dtype: torch.dtype | None) -> bool:
        if (equivalent := STEP_EQUIVALENTS.get(op.name)) is None:
            return False
        if equivalent.device_type not in (None, args[0].device.type):
            return True
        # Of the fused kernels, only the CPU's attention has every dtype.
        is_other_dtype = dtype is not None or args[0].dtype == torch.float64
        return is_other_dtype and "for_cpu" not in op.name

    def call(self, op: StepOp, args: Any, kwargs: Any, dtype: torch.dtype | None) -> list[Any]:
        """Runs one op with every floating-point type replaced, and returns its results as a step
        lists them: what it returns, and then the other tensors that it writes to."""
        function, overload, check, _ = self._found[op.name]
        args, kwargs = self._adapted(op, args, kwargs, dtype)
        written = written_tensors(overload, args, kwargs)
        if check is not None:
            check(args, kwargs, None)
        if self._needs_equivalent(op, args, dtype):
            arguments = by_name(overload, args, kwargs)
            wide = arguments if written else {k: moving.widened(v) for k, v in arguments.items()}
            results: list[Any] = list(STEP_EQUIVALENTS[op.name].compute(wide, None))
            results += [None] * (len(op.results) - len(written) - len(results))
        elif self.reads(op, self._missing) and not returns_views(overload):
            raise ValueError("it has no portable equivalent, and needs its forward's workspace")
        else:
            try:
                result = function(*args, **kwargs)
            except RuntimeError:
                # Many kernels lack half precision, or take it only with float32 statistics.
                if written or not any(each.itemsize == 2 for each in tensors_in(args)):
                    raise
                result = function(*moving.widened(args), **kwargs)
            results = [] if result is None else _flatten(result)
        returned = set(map(id, results))
        results += [tensor for tensor in written if id(tensor) not in returned]
        if len(results) != len(op.results):
            raise ValueError(f"it gave {len(results)} results, not {len(op.results)}")
        return results

    def _adapted(self, op: StepOp, args: Any, kwargs: Any, dtype: torch.dtype | None) -> Any:
        """The arguments and keywords of an op, for a replay in this dtype."""

        def adapt(item: Any) -> Any:
            if type(item) is float:
                return self.number(op, item)
            if type(item) is list and item and type(item[0]) is float:
                return list(map(adapt, item))
            return replaced(item, dtype) if type(item) is torch.dtype else item

        args, kwargs = tuple(map(adapt, args)), {key: adapt(item) for key, item in kwargs.items()}
        args = moving.on_cpu(args, moving.CPU_ARGUMENTS.get(op.name, ()))
        if op.name in ("aten::_softmax", "aten::_log_softmax") and args[2]:
            args = moving.widened(args[0]), args[1], False
        geometry = self.step.geometry_of(op.results[0]) if op.results else None
        if geometry is None:
            return args, kwargs
        recorded = dtype_named(geometry.dtype)
        wanted = replaced(recorded, dtype)
        operands = [each.dtype for each in tensors_in(args)]
        if op.name == "aten::view.dtype":
            source = self.step.geometry_of(op.operands[0])
            if (operands[0], wanted) != (source and dtype_named(source.dtype), recorded):
                raise ValueError("it reads the bits of one dtype as another")
        if is_inexact(wanted) and not any(map(is_inexact, operands)):
            # Its result would have the default dtype.
            if ops.takes_keyword(self.overload_of(op), "dtype"):
                kwargs["dtype"] = wanted
            elif torch.Tag.pointwise in self.overload_of(op).tags:
                args = map_instances(lambda each: each.to(wanted), args)
        return args, kwargs
