"""Compares two runs, or one with float64, and comes to a verdict."""

import math
from dataclasses import dataclass, field
from itertools import product

from torch import Tensor

from gradwire._diff import fingerprints
from gradwire._diff.execution import Options
from gradwire._diff.flow import is_floating
from gradwire._diff.locating import Matching, Start, kind_of, settings_of
from gradwire._diff.pairing import Pairing
from gradwire._diff.runs import Run
from gradwire._format import steps, storages
from gradwire._format.outline import NO_CALL
from gradwire._format.steps import NONE, Step
from gradwire.errors import GraphError

EQUAL, ROUNDING, INPUT, PROGRAM, KERNEL = "equal", "rounding", "input", "program", "kernel"

_NEAREST = 24
"""The size of a difference is looked for among so many values from its start."""
_ITEM_MARGIN = 4
_BRANCH = (
    "the runs took different branches here. Rounding tipped a close choice, and what follows was "
    "recorded for each run's own choice, so it was not compared. Record both in float32 or float64"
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


def _same_item(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
        return is_alike and storages.have_same_bytes(first.cpu(), second.cpu())
    return repr(first) == repr(second)


def _are_identical(a: Step, b: Step) -> bool:
    return (
        a.program.encoded == b.program.encoded
        and [a.geometries, a.dtype, a.outputs] == [b.geometries, b.dtype, b.outputs]
        and a.stored.keys() == b.stored.keys()
        and all(_same_item(item, b.stored[value]) for value, item in a.stored.items())
    )


def _kernel_verdict(runs: list[Run], at: int) -> Verdict | None:
    if (wrong := runs[at].as_run.wrong) is None:
        return None
    values: list[int | None] = [wrong[0] if run is runs[at] else None for run in runs]
    return Verdict(KERNEL, runs, values, at, True, *wrong[1])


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
    if not len(inexact):
        return _kernel_verdict([run], 0) or Verdict(EQUAL, [run])
    return _kernel_verdict([run], 0) or Verdict(ROUNDING, [run], [int(inexact[0])])


def _find_start(
    runs: list[Run], pairing: Pairing, follows_choices: bool
) -> tuple[Matching, Start | None]:
    for run in runs:
        run.replay_exactly(follows_choices)
    matching = Matching(runs[0], runs[1], pairing)
    start = matching.locate()
    if start is None or (pairing.differing and _input_verdict(runs, start)):
        return matching, start
    # The difference may be float64's own noise. That is measured up to the end of its phase.
    phases = {
        run.flow.phase_of(v)
        for run, own in zip(runs, matching.first_differing() or (), strict=True)
        for v in own
    }
    for run in runs:
        run.measure_noise(
            max((n for n, p in enumerate(run.step.places) if p.phase in phases), default=0)
        )
    matching = Matching(runs[0], runs[1], pairing)
    start = matching.locate()
    if start is not None and not phases & {
        runs[start.blamed].flow.phase_of(start.values[start.blamed][0])
    }:
        for run in runs:
            run.measure_noise(len(run.step.ops))
        matching = Matching(runs[0], runs[1], pairing)
        start = matching.locate()
    return matching, start


def _firsts(start: Start) -> list[int | None]:
    return [values[0] if values else None for values in start.values]


def _input_verdict(runs: list[Run], start: Start) -> Verdict | None:
    value = start.values[start.blamed][0]
    step = runs[start.blamed].step
    if not runs[start.blamed].flow.is_given(value) or step.role_of(value) == steps.CONSTANT:
        return None
    return Verdict(INPUT, runs, _firsts(start), start.blamed)


def _choices(run: Run) -> list[int]:
    return [v for v in sorted(run.step.roles) if type(run.step.stored[v]) in (bool, int)]


def _took_other_branches(runs: list[Run], start: Start) -> list[int | None] | None:
    """The choices at which they did, if that is where the difference starts."""
    firsts = _firsts(start)
    for pair in zip(*map(_choices, runs), strict=False):
        is_earlier = all(first is None or v < first for v, first in zip(pair, firsts, strict=True))
        differs = runs[0].step.stored[pair[0]] != runs[1].step.stored[pair[1]]
        was_tipped = any(v in r.exact.other_choices for v, r in zip(pair, runs, strict=True))
        if is_earlier and differs and was_tipped and not _is_tipped(runs, start):
            return list(pair)
    return firsts if _is_tipped(runs, start) else None


def _is_tipped(runs: list[Run], start: Start) -> bool:
    """Whether the first op made a choice that it would not have made in exact arithmetic."""
    ops = [
        (run, run.flow.op_of(v))
        for run, v in zip(runs, _firsts(start), strict=True)
        if v is not None
    ]
    kinds = {kind_of(op) for _, op in ops}
    if len(ops) == 2 and len(kinds) == 1 and not start.is_same_op:
        return False
    return any(not run.exact.other_choices.isdisjoint(op.results) for run, op in ops)


def _without_choices(
    runs: list[Run], pairing: Pairing, choice: int
) -> tuple[Matching, Start | None] | None:
    """Compares the runs with float64's own choices. That holds if no shape depends on them."""
    try:
        matching, start = _find_start(runs, pairing, follows_choices=False)
    except GraphError:
        return None
    for run in runs:
        for value in run.exact.other_choices:
            if not run.flow.op_of(value).name.startswith(_RANKING):
                return None
    if start is None or not start.values[1]:
        return matching, start
    # Sizes may have gone through `tolist()`, which no record sees. They are used near the choice.
    step, calls = runs[1].step, runs[1].step.outline.calls
    around = step.places[step.producers[choice].number].call
    around = around if around == NO_CALL else calls[around].parent
    first = step.producers[start.values[1][0]]
    call = step.places[first.number].call
    while call not in (around, NO_CALL):
        call = calls[call].parent
    has_sizes = any(type(item) in (int, list) for item in settings_of(runs[1], first).values())
    return None if call == around and has_sizes and not start.is_same_op else (matching, start)


_RANKING = tuple(f"aten::{name}" for name in ("arg", "kthvalue", "max", "min", "sort", "topk"))


def _follows_from_item(runs: list[Run], start: Start, ratios: list[float]) -> bool:
    if not (ratios and all(start.values)):
        return False
    ops = [run.flow.op_of(values[0]) for run, values in zip(runs, start.values, strict=True)]
    ours, theirs = map(settings_of, runs, ops)
    if kind_of(ops[0]) != kind_of(ops[1]) or ours.keys() != theirs.keys():
        return False
    stored = runs[1].step.stored
    if not any(type(item) is float and v < ops[1].results[0] for v, item in stored.items()):
        return False
    most = _ITEM_MARGIN * max(map(abs, ratios))
    pairs = [(ours[name], theirs[name]) for name in ours if ours[name] != theirs[name]]
    # A number that someone typed is short.
    return bool(pairs) and all(
        type(x) is type(y) is float and math.isclose(x, y, rel_tol=most) and float(f"{y:.6g}") != y
        for x, y in pairs
    )


def _measure(verdict: Verdict, start: Start) -> None:
    """Takes the two values near the start that are closest without being the same."""
    a, b = verdict.runs
    firsts = [values[:1] for values in start.values]
    if not (start.is_same_op or (start.is_one_op and all(firsts))):
        firsts = [values[:_NEAREST] for values in start.values]
    # An op that only one run has is measured against its own operand.
    pairs = [(a, u, b, v) for u, v in product(*firsts)]
    for run, own, other in (a, firsts[0], firsts[1]), (b, firsts[1], firsts[0]):
        pairs += (
            [(run, p, run, own[0]) for p in run.flow.parents[own[0]]] if own and not other else []
        )
    found = [
        (size, second.errors[v] or 0, first.errors[u] or 0)
        for first, u, second, v in pairs
        if first.step.count_of(u) == second.step.count_of(v)
        and (size := relative(first.rows[u] - second.rows[v], first.sizes[u].fmax(second.sizes[v])))
    ]
    if found:
        verdict.size, verdict.noise = min(found)[0], max(min(found)[1:])


def _first_other_bits(runs: list[Run], pairing: Pairing, partners: list[int]) -> Verdict:
    a, b = runs
    known = set(a.as_run.checksums.values())
    results = {b.flow.sources[each.value] for each in b.flow.results}
    for value, checksum in b.as_run.checksums.items():
        partner = pairing.pairs.get(value, partners[value])
        counts = is_floating(b.step, value) and (b.flow.depends[value] or value in results)
        is_alike = partner != NONE and a.step.count_of(partner) == b.step.count_of(value)
        if counts and (is_alike or value in results) and checksum not in known:
            if partner == NONE:
                continue
            verdict = Verdict(ROUNDING, runs, [partner, value], 1)
            verdict.noise = relative(a.rows_as_run[partner] - b.rows_as_run[value], b.sizes[value])
            return verdict
    return Verdict(EQUAL, runs)


def _is_earlier(first: Verdict, second: Verdict) -> bool:
    ours, theirs = first.values[first.blamed], second.values[first.blamed]
    assert ours is not None
    if theirs is not None:
        flow = first.runs[first.blamed].flow
        return flow.op_of(ours).number <= flow.op_of(theirs).number
    phases = [
        each.runs[each.blamed].flow.phase_of(each.values[each.blamed] or 0)
        for each in (first, second)
    ]
    return steps.PHASES.index(phases[0]) < steps.PHASES.index(phases[1])


def compare(first: Step, second: Step, options: Options) -> Verdict:
    runs = [Run("a", first, options), Run("b", second, options)]
    if _are_identical(first, second):
        return Verdict(EQUAL, runs)
    pairing = Pairing(*runs)
    matching, start = _find_start(runs, pairing, follows_choices=True)
    branch = None if start is None else _took_other_branches(runs, start)
    for run in runs:
        run.replay_as_run()
    if start is not None and branch is not None and branch[1] is not None:
        if (again := _without_choices(runs, pairing, branch[1])) is not None:
            (matching, start), branch = again, None
            pairing.notes.append(
                "Rounding tipped a close choice, such as a router's or an argmax's."
            )
    found = [_kernel_verdict(runs, 1), _kernel_verdict(runs, 0)]
    if pairing.differing:
        pair = min(pairing.differing, key=lambda pair: pair[1])
        found.append(verdict := Verdict(INPUT, runs, list(pair), 1))
        _measure(verdict, Start(([pair[0]], [pair[1]]), 1, is_same_op=True))
    if branch is not None:
        found.append(Verdict(PROGRAM, runs, branch, int(branch[1] is not None), undecided=_BRANCH))
    elif start is not None:
        verdict = _input_verdict(runs, start) or Verdict(
            PROGRAM, runs, _firsts(start), start.blamed
        )
        _measure(verdict, start)
        if verdict.kind == PROGRAM and _follows_from_item(runs, start, pairing.item_ratios):
            verdict.undecided = _ITEM
        verdict.blames_op = verdict.kind == PROGRAM and start.is_one_op and not verdict.undecided
        verdict.blames_op &= start.blamed == 1
        found.append(verdict)
    partners = matching.sides[1].partners
    verdict = None  # type: ignore[assignment]
    for each in filter(None, found):
        verdict = each if verdict is None or not _is_earlier(verdict, each) else verdict
    verdict = verdict or _first_other_bits(runs, pairing, partners)
    if verdict.kind == INPUT and len(pairing.pairs) == len(pairing.differing):
        verdict.undecided = _NOTHING_SHARED
    verdict.partners, verdict.notes = partners, list(dict.fromkeys(pairing.notes))
    return verdict
