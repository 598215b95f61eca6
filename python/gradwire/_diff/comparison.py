"""Compares two runs, or one with float64, and comes to a verdict."""

import copy
import math
import operator
from dataclasses import dataclass, field
from itertools import product

from torch import Tensor

from gradwire._diff import branches, fingerprints
from gradwire._diff.execution import Options
from gradwire._diff.locating import Matching, Start, settings_of
from gradwire._diff.pairing import Pairing
from gradwire._diff.runs import Run
from gradwire._format import steps
from gradwire._format.steps import NONE, Step, is_floating
from gradwire.errors import GraphError

EQUAL, ROUNDING, INPUT, PROGRAM, KERNEL = "equal", "rounding", "input", "program", "kernel"
Located = tuple[Matching, Start | None]

_NEAREST = 24
"""The size of a difference is looked for among so many values from its start."""
_BRANCH = (
    "the runs took different branches here. Rounding tipped a close choice, and what follows was "
    "recorded for each run's own choice, so it was not compared. Record both in float32 or float64"
)
_TIPPED = "Rounding tipped a close choice, as in a router. Both runs were given float64's choice."
_MAGNIFIED = "this op magnifies a difference in its operands, which is too small to be traced"
_OTHER_BATCHES = (
    "the results differ, but the runs call the model a different number of times, so their "
    "activations do not correspond. Divide the batch alike to find the place"
)
_ITEM = (
    "the constants differ by no more than numbers that .item() gave earlier, from which Python may "
    "have computed them. What follows was not compared"
)
_NOTHING_SHARED = (
    "the runs share no input, so there is nothing to compare. Use the same weights and data"
)


@dataclass
class Verdict:
    kind: str
    runs: list[Run]
    """They are a and b, or the only run."""
    values: list[int | None] = field(default_factory=list)
    """For each run, its value at the place of the difference, if it has one."""
    blamed: int = -1
    """The run that shows the place."""
    blames_op: bool = False
    start: Start | None = None
    """For a program or an input that differs."""
    size: float | None = None
    """Of the difference, relative to the value: in float64, or for a kernel, from float64."""
    noise: float | None = None
    """What rounding does there, or for a kernel, the most that it could do."""
    undecided: str | None = None
    """Why it is not known whether the runs compute the same function."""
    partners: list[int] = field(default_factory=list)
    """For each value of b, the one of a that is the same in float64, or NONE."""
    notes: list[str] = field(default_factory=list)


def relative(difference: Tensor, size: Tensor) -> float | None:
    """Of a difference of two fingerprints."""
    ratio = float(fingerprints.lengths(difference) / size.clamp(min=1e-300))
    return None if math.isnan(ratio) else min(ratio, 1e99)


def _are_identical(a: Step, b: Step) -> bool:
    return (
        a.program.encoded == b.program.encoded
        and [a.dtype, a.outputs] == [b.dtype, b.outputs]
        and all(a.geometry_of(value) == b.geometry_of(value) for value in range(len(a.values)))
        and a.stored.keys() == b.stored.keys()
        and all(branches.are_same(item, b.stored[value]) for value, item in a.stored.items())
    )


def _kernel_verdict(runs: list[Run], at: int) -> Verdict | None:
    run = runs[at]
    found = run.as_run.wrong, branches.wrong_choice(run) if run.step.has_values else None
    if not any(found):
        return None
    value, (size, allowed) = min(filter(None, found))
    values = [value if each is run else None for each in runs]
    return Verdict(KERNEL, runs, values, at, blames_op=True, size=size, noise=allowed)


def check_one(step: Step, options: Options) -> Verdict:
    if not step.has_values:
        raise GraphError(
            "with one run, diff checks the recorded results, and this record has none: record it "
            "with values=True, or pass gradwire.replay(record) to check this machine's kernels"
        )
    run = Run("the run", step, options)
    run.replay_exactly()
    run.replay_as_run()
    inexact = (fingerprints.lengths(run.rows_as_run - run.rows) > 0).nonzero()
    fine = Verdict(ROUNDING, [run], [int(inexact[0])]) if len(inexact) else Verdict(EQUAL, [run])
    return _kernel_verdict([run], 0) or fine


def _find_start(runs: list[Run], pairing: Pairing, follows_choices: bool) -> Located:
    for run in runs:
        run.replay_exactly(follows_choices)
    measured = [NONE, NONE]
    while True:
        matching = Matching(runs[0], runs[1], pairing)
        start = matching.locate()
        if start is None or (pairing.differing and _is_input(runs, start)):
            return matching, start
        # The difference may be float64's own noise. That is measured as far as is needed.
        ends = [run.end_of(matching.phase) for run in runs]
        if all(map(operator.le, ends, measured)):
            return matching, start
        measured = list(map(max, ends, measured))
        for run, end in zip(runs, measured, strict=True):
            run.measure_noise(end)


def _is_input(runs: list[Run], start: Start) -> bool:
    run, value = runs[start.blamed], start.values[start.blamed][0]
    # Draws that were made with other settings, as by another dropout rate, are a program's.
    is_given = run.flow.is_given(value) and not start.has_other_settings
    return is_given and run.step.role_of(value) != steps.CONSTANT


def _without_choices(runs: list[Run], pairing: Pairing, choice: int | None) -> Located | None:
    """Compares the runs with float64's own choices, which is sound if no shape depends on them."""
    if any(map(branches.wrong_choice, runs)):
        return None
    runs = list(map(copy.copy, runs))
    try:
        matching, start = _find_start(runs, pairing, follows_choices=False)
    except GraphError:
        return None
    if any(run.exact.other_choices - run.exact.gaps.keys() for run in runs):
        return None
    # Sizes may have gone through `tolist()`, which no record sees. They are used near the choice.
    if start is not None and choice is not None and (first := start.firsts[1]) is not None:
        settings = settings_of(runs[1], runs[1].flow.op_of(first)).values()
        has_sizes = any(type(item) in (int, list) for item in settings)
        if has_sizes and branches.is_near(runs[1], first, choice):
            return None
    return matching, start


def _measure(verdict: Verdict, start: Start) -> None:
    """Takes the two values near the start that are closest without being the same."""
    a, b = verdict.runs
    firsts = [values[:1] for values in start.values]
    if not (start.is_same_op or (start.is_one_op and all(firsts))):
        firsts = [values[:_NEAREST] for values in start.values]
    # An op that only one run has is measured against its own operand.
    pairs = [(a, u, b, v) for u, v in product(*firsts)]
    for run, own, other in (a, firsts[0], firsts[1]), (b, firsts[1], firsts[0]):
        if own and not other:
            pairs += [(run, parent, run, own[0]) for parent in run.flow.parents[own[0]]]
    found = [
        (size, second.errors[v] or 0, first.errors[u] or 0)
        for first, u, second, v in pairs
        if first.step.count_of(u) == second.step.count_of(v)
        and (size := relative(first.rows[u] - second.rows[v], first.sizes[u].fmax(second.sizes[v])))
    ]
    if found:
        verdict.size, verdict.noise = min(found)[0], max(min(found)[1:])


def _program_verdict(matching: Matching, start: Start) -> Verdict:
    runs = [side.run for side in matching.sides]
    kind = INPUT if _is_input(runs, start) else PROGRAM
    verdict = Verdict(kind, runs, start.firsts, start.blamed, start=start)
    _measure(verdict, start)
    if branches.may_follow_from_item(runs, start, matching.pairing.item_ratios):
        verdict.undecided = _ITEM
    elif start.is_magnified:
        verdict.undecided = _MAGNIFIED
    elif matching.splits_batch and not (start.has_other_settings or matching.pairing.differing):
        verdict.undecided = _OTHER_BATCHES
    elif kind == PROGRAM:
        verdict.blames_op = start.is_one_op and start.blamed == 1 and start.cut is None
    return verdict


def _first_other_bits(runs: list[Run], pairing: Pairing, partners: list[int]) -> Verdict:
    a, b = runs
    known = set(a.as_run.checksums.values())
    results = {b.flow.sources[each.value] for each in b.flow.results}
    for value, checksum in b.as_run.checksums.items():
        partner = pairing.pairs.get(value, partners[value])
        # A mask may be kept in another dtype, and change no bit of any result.
        counts = is_floating(b.step, value) and (b.flow.depends[value] or value in results)
        is_alike = partner != NONE and a.step.count_of(partner) == b.step.count_of(value)
        if counts and is_alike and checksum not in known:
            noise = relative(a.rows_as_run[partner] - b.rows_as_run[value], b.sizes[value])
            # Pretrained weights often have the same values in a wider dtype.
            if noise or a.step.geometry_of(partner) == b.step.geometry_of(value):
                return Verdict(ROUNDING, runs, [partner, value], 1, noise=noise)
    return Verdict(EQUAL, runs)


def _is_earlier(first: Verdict, second: Verdict) -> bool:
    """Compares their ops in the run that `first` blames, or their phases if `second` has none."""
    flow = first.runs[first.blamed].flow
    ours, theirs = first.values[first.blamed] or 0, second.values[first.blamed]
    if theirs is not None:
        return flow.op_of(ours).number <= flow.op_of(theirs).number
    phase = second.runs[second.blamed].flow.phase_of(second.values[second.blamed] or 0)
    return steps.PHASES.index(flow.phase_of(ours)) < steps.PHASES.index(phase)


def compare(first: Step, second: Step, options: Options) -> Verdict:
    runs = [Run("a", first, options), Run("b", second, options)]
    if _are_identical(first, second):
        return Verdict(EQUAL, runs)
    if empty := [run.label for run in runs if not run.flow.results]:
        raise GraphError(f"run {empty[0]} computes nothing: put the step inside its `with` block")
    pairing = Pairing(*runs)
    matching, start = _find_start(runs, pairing, follows_choices=True)
    for run in runs:
        run.replay_as_run()
    found = [each for at in (1, 0) if (each := _kernel_verdict(runs, at))]
    branch = None if start is None else branches.other_branches(runs, start)
    if branch is not None and (again := _without_choices(runs, pairing, branch[1])):
        (matching, start), branch = again, None
        runs = [side.run for side in matching.sides]
        pairing.notes.append(_TIPPED)
    if pairing.differing:
        ours, theirs = min(pairing.differing, key=lambda pair: pair[1])
        found.append(_program_verdict(matching, Start(([ours], [theirs]), 1, is_same_op=True)))
    if branch is not None:
        found.append(Verdict(PROGRAM, runs, branch, int(branch[1] is not None), undecided=_BRANCH))
    elif start is not None:
        found.append(_program_verdict(matching, start))
    partners = matching.sides[1].partners
    verdict = found[0] if found else _first_other_bits(runs, pairing, partners)
    for each in found[1:]:
        verdict = verdict if _is_earlier(verdict, each) else each
    if verdict.kind == INPUT and len(pairing.pairs) == len(pairing.differing):
        verdict.undecided = _NOTHING_SHARED
    verdict.partners, verdict.notes = partners, list(dict.fromkeys(pairing.notes))
    return verdict
