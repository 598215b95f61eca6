"""The replays of one step that a comparison needs. Each leaves only fingerprints behind."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._diff import fingerprints, kernels
from gradwire._diff.execution import Execution, Options
from gradwire._diff.flow import Flow
from gradwire._format import steps
from gradwire._format.steps import Step, StepOp

_TOLERANCE = 1e-10
"""Values agree if they are this close in float64, relative to their size."""
_CHANGE_TOLERANCE, _WEIGHT_TOLERANCE = 1e-8, 1e-14
"""An update is small beside its weight, so it has a tolerance of its own. That is wider than the
gradient's, since Adam magnifies a difference in the gradient's small elements."""
_NUDGE = 2.0**-50
_NOISE_MARGIN = 100
_ALL_NOISE = 100
_PRODUCTS = re.compile(r"mm|conv|rnn|lstm|attention|matmul|linear|einsum")
_AMBIGUOUS = re.compile(r"svd|_eig|_qr|geqrf|_lu|_ldl|ctc_loss(?!_backward)")
"""These have several right results: eigenvectors have signs, and a workspace has unused parts."""
_TF32_BY_DEFAULT = re.compile(r"conv|rnn|lstm")


class Run:
    """One side of a comparison."""

    def __init__(self, label: str, step: Step, options: Options) -> None:
        self.label = label
        self.step = step
        self.flow = Flow(step)
        self.options = options
        self.inputs: dict[int, Callable[[], Tensor]] = {}
        """In float64, these take the place of inputs that differ from the other run's by dtype."""
        self.numbers: dict[tuple[str, float], float] = {}
        """The same for the constants of ops, by the op's name."""
        self.is_replayed = False
        self._results = {result.value for result in self.flow.results}
        self._scaled = self.flow.scaled_values()

    def needs_fingerprint(self, value: int) -> bool:
        """A copy has its source's, and what a write to a view has updated is seldom read whole."""
        flow = self.flow
        if value in self._results and value in flow.transposed:
            return True
        is_partial = flow.op_of(value).name == steps.UPDATED_OP and value not in flow.read_whole
        return flow.sources[value] == value and not is_partial

    def complete(self, rows: Tensor) -> Tensor:
        """Gives copies their sources' fingerprints, and takes a `GradScaler`'s scale out."""
        taken = ~rows[:, :1].isnan()
        for value, scale in self._scaled.items():
            if (factor := float(fingerprints.lengths(rows[scale]))) > 0:
                fingerprints.divide(rows[value], factor)
        return rows.where(taken, rows[self.flow.sources])

    def replay_exactly(self, follows_choices: bool = True) -> None:
        self.exact = ExactReplay(self, follows_choices)
        self.rows = self.exact.fingerprints()
        self.sizes = fingerprints.lengths(self.rows)
        self.tolerances = _TOLERANCE * self.sizes
        for value, row in enumerate(self.step.values):
            if row.is_written and self.step.role_of(row.memory) == steps.PARAMETER:
                change = fingerprints.lengths(self.rows[value] - self.rows[row.memory])
                of_weight = _WEIGHT_TOLERANCE * self.sizes[value]
                self.tolerances[value] = _CHANGE_TOLERANCE * change + of_weight

    def end_of(self, phase: str) -> int:
        """The number of the last op of a phase."""
        places = enumerate(self.step.places)
        return max((number for number, place in places if place.phase == phase), default=0)

    def measure_noise(self, last_op: int) -> None:
        """Widens the tolerances of values that even float64 does not determine well.

        A gradient that is zero in exact arithmetic, such as that of a bias before a norm, is all
        noise. Inputs that differ in their last bits give other noise, which shows its size.
        """
        nudged = ExactReplay(self, self.exact.follows_choices, _NUDGE)
        nudged.last_op = last_op
        noise = fingerprints.lengths(nudged.fingerprints() - self.rows)
        self.tolerances = self.tolerances.fmax(_NOISE_MARGIN * noise)

    def replay_as_run(self) -> None:
        self.is_replayed = True
        self.as_run = AsRunReplay(self)
        self.rows_as_run = self.as_run.fingerprints()
        errors = fingerprints.lengths(self.rows_as_run - self.rows) / self.sizes
        # A relative error means nothing for a value that is zero in exact arithmetic.
        self.errors: list[float | None] = [e if e < _ALL_NOISE else None for e in errors.tolist()]
        """For each value, how far it was from float64's as it ran, relative to its size."""


class _Fingerprinting(Execution):
    def __init__(self, run: Run, dtype: torch.dtype | None) -> None:
        super().__init__(run.step, run.options, _torch.CPU, dtype)
        self.not_finite: set[int] = set()
        self._run = run
        shape = len(run.step.values), fingerprints.WIDTH
        self._rows = torch.full(shape, torch.nan, dtype=torch.float64, device="cpu")

    def visit(self, op: StepOp, results: list[Any]) -> None:
        for value, result in zip(op.results, results, strict=True):
            is_wanted = isinstance(result, Tensor) and self._run.needs_fingerprint(value)
            if is_wanted and value not in self.placeholders:
                elements = fingerprints.elements_of(result)
                if not self.take(value, elements) and not elements.isfinite().all():
                    self.not_finite.add(value)

    def take(self, value: int, elements: Tensor) -> bool:
        return fingerprints.take(self._rows[value], elements)

    def fingerprints(self) -> Tensor:
        self.run()
        run = self._run
        del self._run  # The run keeps this, and a cycle would keep the record's tensors alive.
        return run.complete(self._rows)


class ExactReplay(_Fingerprinting):
    """In float64, with the other run's inputs and constants where they differ only by dtype."""

    def __init__(self, run: Run, follows_choices: bool, nudge: float = 0.0) -> None:
        super().__init__(run, torch.float64)
        self.follows_choices = follows_choices
        self._nudge = nudge

    def input(self, value: int) -> Tensor:
        inputs = self._run.inputs
        tensor = inputs[value]() if value in inputs else super().input(value)
        if not (self._nudge and tensor.is_floating_point() and tensor.layout == torch.strided):
            return tensor
        # Whole numbers stay whole and equal numbers stay equal, so no mask or tie changes.
        wide = tensor.to("cpu", torch.float64)
        return wide.add(wide.frac().nan_to_num_(), alpha=self._nudge)

    def number(self, op: StepOp, number: float) -> float:
        return self._run.numbers.get((op.name, number), number)


class AsRunReplay(_Fingerprinting):
    """With the recorded values, each of which is checked. Without any, it computes them again."""

    def __init__(self, run: Run) -> None:
        super().__init__(run, None)
        self.checksums: dict[int, int] = {}
        self.checks_kernels = True
        self.wrong: tuple[int, kernels.KernelError] | None = None
        """The first value that rounding does not explain."""

    def take(self, value: int, elements: Tensor) -> bool:
        self.checksums[value] = _C.checksum_of(elements)
        return fingerprints.take(self._rows[value], elements, order_free=False)

    def compute(self, op: StepOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        step, overload = self.step, self.overload_of(op)
        tensors = [value for value in op.results if step.geometry_of(value)]
        has_values = step.has_values and not step.stored.keys().isdisjoint(tensors)
        is_drawn = steps.DRAW in map(step.role_of, tensors)
        if not has_values or is_drawn or torch.Tag.inplace_view in overload.tags:
            return super().compute(op, args, kwargs)
        trials = kernels.Trials(partial(self.call, op), overload, args, kwargs)
        is_ambiguous = self.reads(op, self.placeholders) or _AMBIGUOUS.search(op.name)
        if self.checks_kernels and not is_ambiguous:
            self._check(op, trials)
        results = []
        for value, exact in zip(op.results, trials.exact, strict=True):
            recorded = step.stored.get(value, exact)
            if step.values[value].is_written:
                results.append(trials.original_of(exact).copy_(recorded))
            elif value in step.stored:
                results.append(self.stored(value, recorded))
            else:
                results.append(self.conformed(op, value, exact, args))
        return results

    def _check(self, op: StepOp, trials: kernels.Trials) -> None:
        step, flow = self.step, self._run.flow
        if op.name == "aten::copy_" and len({step.values[v].memory for v in op.operands}) == 1:
            return  # Circular padding copies parts of its result that it has yet to fill.
        operands = dict(zip((flow.sources[v] for v in op.operands), trials.operands, strict=False))
        for at, value in enumerate(op.results):
            recorded, geometry = step.stored.get(value), step.geometry_of(value)
            # Kernels break ties in different ways. `branches.wrong_choice` allows for that.
            is_ranked = step.role_of(value) == steps.CHOICE and not trials.is_pointwise
            if geometry is None or recorded is None or is_ranked:
                continue
            by_default = geometry.device_type != "cpu" and _TF32_BY_DEFAULT.search(op.name)
            tf32 = bool(by_default or (step.uses_tf32 and _PRODUCTS.search(op.name)))
            used = [operands[each] for each in flow.parents[value] if each in operands]
            if found := kernels.check(recorded.cpu(), at, used, trials, tf32):
                self.wrong, self.checks_kernels = (value, found), False
                return
