"""From the results that differ in float64, back to the op at which the runs part.

A value is matched if the other run has the same one anywhere. Runs with different ops have many
values that are not, and no harm is done if they agree again later. So the search starts at the
results that differ, and walks back through unmatched values only. The earliest one is the start.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from gradwire._describe.sources.arguments import read_op, short_name
from gradwire._diff import fingerprints
from gradwire._diff.flow import GRADIENT, OTHER, OUTPUT, WEIGHT, Result
from gradwire._diff.pairing import Pairing
from gradwire._diff.runs import Run
from gradwire._format import steps
from gradwire._format.steps import NONE, StepOp

_WINDOW = 3
"""The runs are in step again where so many ops in a row are alike."""
_SMALLEST = 2e-14
_NO_SETTINGS = {"dtype", "half_to_float", "input_dtype", "memory_format", "non_blocking"}


def settings_of(run: Run, op: StepOp) -> dict[str, Any]:
    """An op's plain arguments, without those that only say where and how its result is kept."""
    settings = read_op(op.name, (op.args, op.kwargs), lambda _: None)[0].settings
    return {
        name: run.numbers.get((op.name, item), item) if type(item) is float else item
        for name, item in settings.items()
        if name not in _NO_SETTINGS and "..." not in (item if type(item) is list else ())
    }


def kind_of(op: StepOp) -> str:
    return short_name(op.name).removesuffix("_")


class Side:
    """One run, with what the other has of its values."""

    def __init__(self, run: Run, other: Run) -> None:
        self.run, self.flow = run, run.flow
        self.partners = self._partners(other, ordered=True)
        self.is_zero: list[bool] = (run.sizes <= run.tolerances).tolist()
        self.matched = [z or p != NONE for z, p in zip(self.is_zero, self.partners, strict=True)]
        for value in run.exact.placeholders:
            self.matched[value] = True
        pairs = zip(self.matched, self._partners(other, ordered=False), strict=True)
        self.loosely_matched = [matched or partner != NONE for matched, partner in pairs]
        self.differing: list[Result] = []

    def _partners(self, other: Run, ordered: bool) -> list[int]:
        """A backward may compute the like of a forward's value, as that of `sin` computes `cos`."""
        find = partial(fingerprints.find_partners, self.run.rows, self.run.tolerances)
        anywhere = find(other.rows, other.tolerances, ordered)
        later = [v for v in range(len(other.rows)) if not other.flow.is_forward(v)]
        only_forward = other.rows.clone()
        only_forward[later] = torch.nan
        in_forward = find(only_forward, other.tolerances, ordered)
        return [in_forward[v] if self.flow.is_forward(v) else p for v, p in enumerate(anywhere)]

    def is_required(self, result: Result, phases: set[str]) -> bool:
        """Whether a result counts, if the other run's results differ only in these phases."""
        is_of_weight = self.run.step.role_of(result.owner) in (steps.PARAMETER, steps.BUFFER)
        is_trained = is_of_weight and result.kind in (GRADIENT, WEIGHT)
        return is_trained or self.flow.phase_of(result.value) in phases

    def unmatched_streams(self, values: list[int]) -> list[Any]:
        sources = sorted(self.flow.sources[value] for value in values)
        return [self.flow.stream_of(value) for value in sources if not self.matched[value]]

    def signatures(self, values: list[int], with_modules: bool) -> list[tuple[Any, ...]]:
        """For each op that made some of these values: its kind, its size and perhaps its module."""
        flow, count_of = self.flow, self.run.step.count_of
        firsts = sorted({flow.op_of(value).number: value for value in reversed(values)}.values())
        return [
            (kind_of(flow.op_of(v)), count_of(v), with_modules and flow.module_of(v))
            for v in firsts
        ]

    def walk(self, seeds: list[int], stream: Any, strict: bool) -> tuple[list[int], list[int]]:
        """The unmatched values that lead to the seeds within a stream, and those that feed them."""
        matched = self.matched if strict else self.loosely_matched
        inside, feeding, seen = [], [], set()
        pending = [self.flow.sources[value] for value in seeds]
        while pending:
            if (value := pending.pop()) in seen or matched[value]:
                continue
            seen.add(value)
            if self.flow.stream_of(value) == stream:
                inside.append(value)
                pending += self.flow.parents[value]
            else:
                feeding.append(value)
        ops = self.flow.op_of
        return sorted(v for v in inside if ops(v).name != steps.UPDATED_OP), sorted(feeding)


@dataclass
class Start:
    """Where the runs part: for each, its unmatched values from there on. One list may be empty."""

    values: tuple[list[int], list[int]]
    blamed: int
    """The run whose first value shows the place: 1 for b, or 0 if b only lacks something."""
    is_one_op: bool = False
    has_other_settings: bool = False
    is_same_op: bool = False
    """Both have the same op with the same settings, and the difference is in what it is given."""
    is_magnified: bool = False
    blames_caller: bool = False
    """The op's module was called with another tensor."""
    cut: int | None = None
    """If one run lacks a gradient: its forward's value through which none has passed."""

    @property
    def firsts(self) -> list[int | None]:
        return [values[0] if values else None for values in self.values]


class Matching:
    def __init__(self, a: Run, b: Run, pairing: Pairing) -> None:
        self.sides = Side(a, b), Side(b, a)
        self.pairing = pairing
        self.phase = steps.FORWARD
        """That of the results from which `locate` has walked back."""
        self._match_unpaired_inputs()
        ours, theirs = self.sides
        ours.differing = self._differing(ours, theirs, {u: v for v, u in pairing.pairs.items()})
        theirs.differing = self._differing(theirs, ours, pairing.pairs)
        self._excuse_rearranged_weights()
        # With micro-batches, each run has other outputs and losses, and their gradients must agree.
        flows = a.flow, b.flow
        calls = {sum(call.module == 0 for call in run.step.outline.calls) for run in (a, b)}
        has_gradients = all(any(each.kind == GRADIENT for each in flow.results) for flow in flows)
        self.splits_batch = has_gradients and len(calls - {0}) > 1
        for side in self.sides if self.splits_batch else ():
            side.differing = [each for each in side.differing if each.kind not in (OUTPUT, OTHER)]
        # What only one run computes, such as a statistic for its log, is no difference.
        phases = [{s.flow.phase_of(each.value) for each in s.differing} for s in self.sides]
        for side, others in zip(self.sides, reversed(phases), strict=True):
            side.differing = [each for each in side.differing if side.is_required(each, others)]

    def _pooled_agree(self, groups: list[list[int]]) -> bool:
        """Whether two groups of tensors have the same elements, however those are divided."""
        runs = [side.run for side in self.sides]
        sums = [run.rows[group].sum(0) for run, group in zip(runs, groups, strict=True)]
        tolerance = sum(run.tolerances[g].sum() for run, g in zip(runs, groups, strict=True))
        return all(groups) and bool(fingerprints.agree_in_any_order(*sums, tolerance))  # type: ignore[call-arg]

    def _match_unpaired_inputs(self) -> None:
        groups = [
            [value for value in values if side.run.step.role_of(value) == steps.PARAMETER]
            for side, values in zip(self.sides, self.pairing.unpaired, strict=True)
        ]
        self._rearranged: list[set[int]] = [set(), set()]
        if self._pooled_agree(groups):
            self._rearranged = list(map(set, groups))
            for side, group in zip(self.sides, groups, strict=True):
                for value in group:
                    side.matched[value] = side.loosely_matched[value] = True

    def _excuse_rearranged_weights(self) -> None:
        """The gradients and updates of weights that one run has transposed or joined."""
        for kind in {each.kind for side in self.sides for each in side.differing}:
            groups = [
                [each for each in side.differing if each.kind == kind and each.owner in owners]
                for side, owners in zip(self.sides, self._rearranged, strict=True)
            ]
            agree = self._pooled_agree([[each.value for each in group] for group in groups])
            for side, group in zip(self.sides, map(set, groups), strict=True):
                # If they differ, any other result that does is the better guide to the place.
                others = [each for each in side.differing if each not in group]
                if agree or any(each.kind == kind for each in others):
                    side.differing = others

    def _differing(self, side: Side, other: Side, counterparts: dict[int, int]) -> list[Result]:
        """A result must be one of the other run's too, and of the same weight if that is known."""
        run, results = side.run, side.flow.results
        ours, theirs = ([each.value for each in s.flow.results] for s in (side, other))
        find = partial(fingerprints.find_partners, run.rows[ours], run.tolerances[ours])
        others = other.run.rows[theirs], other.run.tolerances[theirs]
        strict, loose = find(*others, True), find(*others, False)
        of_weight = {(each.kind, each.owner): each.value for each in other.flow.results}
        found = []
        for at, result in enumerate(results):
            value, kind, owner = result
            is_named = self.pairing.shares_names and run.step.name_of(owner) is not None
            namesake = of_weight.get((kind, counterparts.get(owner, NONE - 1)))
            is_whole = is_named and run.step.count_of(value) == run.step.count_of(owner)
            if is_whole and kind in (GRADIENT, WEIGHT) and namesake is not None:
                agrees = _distance(run, value, other.run, namesake) <= 1
            else:
                agrees = side.is_zero[value] or strict[at] != NONE
                agrees |= kind == WEIGHT and _distance(run, value, run, owner) <= 1
                if not agrees and loose[at] != NONE:
                    # With another shape, it is the same result in another layout.
                    partner = theirs[loose[at]]
                    shapes = run.step.geometry_of(value), other.run.step.geometry_of(partner)
                    agrees = len({each and each.sizes for each in shapes}) > 1
            if not agrees and not bool(run.sizes[value].isnan()):
                found.append(result)
        return found

    def _first_differing(self) -> tuple[list[int], list[int]] | None:
        """The results of the earliest phase in which some differ, for each run."""
        firsts = [s.flow.phase_of(s.differing[0].value) for s in self.sides if s.differing]
        if not firsts:
            return self._differing_module()
        self.phase = phase = min(firsts, key=steps.PHASES.index)
        found = [[r for r in s.differing if s.flow.phase_of(r.value) == phase] for s in self.sides]
        if any(each.kind != OTHER for results in found for each in results):
            # Other results may be unrelated to the difference, and come before it.
            found = [[r for r in results if r.kind != OTHER] or results for results in found]
        return [each.value for each in found[0]], [each.value for each in found[1]]

    def _differing_module(self) -> tuple[list[int], list[int]] | None:
        """A module of both runs may compute something else, and a later one hide that in this step,
        as a norm hides a shift."""
        (a, b), shares_names = self.sides, self.pairing.shares_names and not self.splits_batch
        outputs = a.flow.module_outputs()
        for key, values in b.flow.module_outputs().items() if shares_names else ():
            ours, theirs = sorted({*outputs.get(key, ())}), sorted({*values})
            is_single = len(ours) == len(theirs) == 1
            if is_single and a.run.step.count_of(*ours) == b.run.step.count_of(*theirs):
                tolerance = a.run.tolerances[ours].fmax(b.run.tolerances[theirs])
                rows = a.run.rows[ours], b.run.rows[theirs]
                if not (fingerprints.agree_in_any_order(*rows, tolerance) or tolerance.isnan()):
                    return ours, theirs
        return None

    def _slightly_other_setting(self, end: int | None = None) -> Start | None:
        """An epsilon of 1e-12 may change its op's result by less than the tolerance. The difference
        is real if it is above float64's own rounding, and the op's setting explains it."""
        a, b = self.sides
        distances = fingerprints.lengths(b.run.rows - a.run.rows[b.partners]) / b.run.sizes
        for value in (distances[:end] > _SMALLEST).nonzero()[:, 0].tolist():
            if (partner := b.partners[value]) == NONE or b.is_zero[value]:
                continue
            inherited = max((float(distances[each]) for each in b.flow.parents[value]), default=0)
            ours, theirs = a.flow.op_of(partner), b.flow.op_of(value)
            if distances[value] > 10 * inherited and ours.name == theirs.name:
                settings = settings_of(a.run, ours).values(), settings_of(b.run, theirs).values()
                floats = (p for p in zip(*settings, strict=False) if {*map(type, p)} == {float})
                if not all(math.isclose(x, y, rel_tol=1e-6) for x, y in floats):
                    return Start(([partner], [value]), 1, True, has_other_settings=True)
        return None

    def locate(self) -> Start | None:
        if (results := self._first_differing()) is None:
            return self._slightly_other_setting()
        # With `strict`, values that have the same elements in another order do not match.
        seeds, strict, start = results, False, None
        doubted: Start | None = None
        while True:
            stream = self._stream_of(seeds)
            walks = [s.walk(own, stream, strict) for s, own in zip(self.sides, seeds, strict=True)]
            values = walks[0][0], walks[1][0]
            if any(values):
                start = self._align(values)
                if stream[0] == steps.INPUT:
                    return start
                # If the op is the same, then the difference is in its operands.
                seeds = self._operands(start)
                if not (start.is_same_op or self._are_inputs(seeds, strict)):
                    start.cut = self._find_cut(start)
                    return start
            elif walks[0][1] or walks[1][1]:
                seeds = walks[0][1], walks[1][1]
            elif not strict:
                strict = True  # The elements are the same, so their order differs.
            elif start is None:
                return Start(results, 1 if results[1] else 0)
            elif self._unmatch_namesakes(seeds):
                doubted = doubted or start
            else:
                found = self._slightly_other_setting(start.values[1][0]) or self._explained(start)
                # If nothing before it differs, the doubted op was given other tensors, as when two
                # of its arguments are swapped.
                return self._explained(doubted) if doubted and found.is_magnified else found

    def _explained(self, start: Start) -> Start:
        """For the same op on operands that both runs have. Either they are not the same ones, or
        the op has magnified a difference that is below the tolerance."""
        runs = [side.run for side in self.sides]
        pairs = zip(*self._operands(start), strict=False)
        other = next((p for p in pairs if _distance(runs[0], p[0], runs[1], p[1]) > 1), None)
        start.is_magnified = other is None
        if other is not None and self.phase == steps.FORWARD:
            sides = zip(runs, start.values, other, strict=True)
            modules = [(r.flow.module_of(own[0]), r.flow.module_of(v)) for r, own, v in sides]
            foreign = (user and not f"{maker}.".startswith(f"{user}.") for user, maker in modules)
            start.blames_caller = all(foreign)
        return start

    def _find_cut(self, start: Start) -> int | None:
        """If one run lacks the gradient of an op's operand, the cause is where that operand was
        made: by a `detach`, or under `no_grad`."""
        has, lacks = self.sides[start.blamed], self.sides[1 - start.blamed]
        value, step, flow = start.values[start.blamed][0], has.run.step, lacks.flow
        origin = has.flow.place_of(value).origin
        gradients = {has.flow.sources[r.value] for r in has.flow.results if r.kind == GRADIENT}
        if all(start.values) or origin == NONE or value in gradients:
            return None
        result = next((has.partners[each] for each in step.ops[origin].results), NONE)
        for operand in () if result == NONE else flow.op_of(result).operands:
            if flow.step.count_of(operand) != step.count_of(value) or flow.is_given(operand):
                continue
            while flow.sources[operand] != operand and kind_of(flow.op_of(operand)) != "detach":
                operand = flow.op_of(operand).operands[-1]
            partner = lacks.partners[operand]
            only_one_goes_on = partner != NONE and has.flow.has_backward(partner)
            if flow.sources[operand] != operand or only_one_goes_on > flow.has_backward(operand):
                return operand
        return None

    def _unmatch_namesakes(self, operands: tuple[list[int], list[int]]) -> bool:
        """An operand may be matched by chance, with some other value of the other run. If both
        runs made theirs with the same op in the same module, the search goes on from there."""
        (a, b), named, found = self.sides, self.pairing.shares_names, False
        for pair in zip(*operands, strict=False):
            are_namesakes = a.signatures([pair[0]], named) == b.signatures([pair[1]], named)
            if are_namesakes and _distance(a.run, pair[0], b.run, pair[1]) > 1:
                for side, value in zip(self.sides, pair, strict=True):
                    found |= side.matched[value]
                    side.matched[value] = False
        return found

    def _stream_of(self, seeds: tuple[list[int], list[int]]) -> Any:
        streams = list(map(Side.unmatched_streams, self.sides, seeds))
        inputs = steps.INPUT, False
        if all(inputs in each for each in streams):
            return inputs
        return max(streams[0] + streams[1], key=lambda each: each[1], default=inputs)

    def _operands(self, start: Start) -> tuple[list[int], list[int]]:
        pairs = zip(self.sides, start.firsts, strict=True)
        ours, theirs = ([] if first is None else side.flow.parents[first] for side, first in pairs)
        return ours, theirs

    def _are_inputs(self, operands: tuple[list[int], list[int]], strict: bool) -> bool:
        """Whether each run's op reads an input that the other run lacks."""
        inputs = steps.INPUT, False
        pairs = zip(self.sides, operands, strict=True)
        return all(side.walk(own, inputs, strict)[0] for side, own in pairs)

    def _one_sided(self, values: tuple[list[int], list[int]], op_count: int) -> Start:
        """One run has ops that the other lacks. A view that begins several is seldom at fault."""
        blamed = 1 if values[1] else 0
        first = values[blamed][0]
        row = self.sides[blamed].run.step.values[first]
        return Start(values, blamed, op_count == 1 or row.memory == first or row.is_written)

    def _align(self, values: tuple[list[int], list[int]]) -> Start:
        """Finds how many ops each run has before both go on alike."""
        if not all(values):
            return self._one_sided(values, len(values[0] + values[1]))
        ours, theirs = map(Side.signatures, self.sides, values, [self.pairing.shares_names] * 2)
        windows = {tuple(ours[at : at + _WINDOW]): at for at in reversed(range(len(ours) + 1))}
        tried = range(len(theirs) + 1)
        found = ((windows.get(tuple(theirs[at : at + _WINDOW])), at) for at in tried)
        skipped = min(((i, j) for i, j in found if i is not None), key=sum)
        ops = [side.flow.op_of(own[0]) for side, own in zip(self.sides, values, strict=True)]
        if ours[0][:2] == theirs[0][:2] and (0 not in skipped or skipped == (0, 0)):
            first, second = map(settings_of, (side.run for side in self.sides), ops)
            differs = first != second
            return Start(values, 1, differs, has_other_settings=differs, is_same_op=not differs)
        if skipped[0] == 0:
            return self._one_sided(([], values[1]), skipped[1])
        if skipped[1] == 0 or (theirs[0] in ours[1:] and ours[0] not in theirs and theirs[0][2]):
            return Start((values[0], []), 0)
        return Start(values, 1, is_one_op=skipped[1] == 1)


def _distance(run: Run, value: int, other: Run, other_value: int) -> float:
    """In tolerances."""
    tolerance = torch.maximum(run.tolerances[value], other.tolerances[other_value])
    distance = fingerprints.lengths(run.rows[value] - other.rows[other_value])
    return 0.0 if distance <= tolerance else float(distance / tolerance)
