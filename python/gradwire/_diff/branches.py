"""Tells whether two runs part because rounding made them decide differently.

A record has the indices that ops such as `topk` chose, and the numbers that `.item()` gave Python.
What followed was recorded for those. If float64 decides otherwise than one run did, and the other
run does too, then neither is at fault, and their programs cannot be compared from there on.
"""

import math

import torch
from torch import Tensor

from gradwire._diff.execution import dtype_named
from gradwire._diff.kernels import KernelError
from gradwire._diff.locating import Start, settings_of
from gradwire._diff.runs import Run
from gradwire._format import steps, storages
from gradwire._format.outline import NO_CALL

_GAP_MARGIN = 32
_ITEM_MARGIN = 4


def are_same(first: object, second: object) -> bool:
    """Of two stored tensors or numbers."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return storages.have_same_bytes(first, second)
    return type(first) is type(second) and repr(first) == repr(second)


def wrong_choice(run: Run) -> tuple[int, KernelError] | None:
    """The first choice of an element that is further from the right one than rounding explains."""
    for value, gap in sorted(run.exact.gaps.items()):
        operand = run.flow.op_of(value).operands[0]
        if (geometry := run.step.geometry_of(operand)) and "float" in geometry.dtype:
            rounding = max(run.errors[operand] or 0, torch.finfo(dtype_named(geometry.dtype)).eps)
            if gap > _GAP_MARGIN * rounding:
                return value, KernelError(gap, _GAP_MARGIN * rounding)
    return None


def is_near(run: Run, value: int, choice: int) -> bool:
    """Whether a value was made inside the module around the one that made a choice."""
    calls = run.step.outline.calls
    call, around = (run.flow.place_of(each).call for each in (value, choice))
    around = around if around == NO_CALL else calls[around].parent
    while call > around:
        call = calls[call].parent
    return call == around


def _tipped(run: Run, other: Run) -> list[int]:
    """The tensors of indices that neither float64 nor the other run has chosen."""
    stored = other.step.stored
    theirs = [stored[v] for v in other.step.roles if other.step.role_of(v) == steps.CHOICE]
    own = sorted(v for v in run.exact.other_choices if isinstance(run.step.stored[v], Tensor))
    return [v for v in own if not any(are_same(run.step.stored[v], each) for each in theirs)]


def _choice_behind(run: Run, value: int, tipped: list[int]) -> int | None:
    """The earliest of these choices that a nearby value depends on, or that its own op made."""
    pending, seen = [*run.flow.op_of(value).results], set[int]()
    while pending:
        if (each := pending.pop()) not in seen and each >= tipped[0]:
            seen.add(each)
            pending += run.flow.parents[each]
    return next((each for each in tipped if each in seen and is_near(run, value, each)), None)


def other_branches(runs: list[Run], start: Start) -> list[int | None] | None:
    """For each run, the choice at which they took different branches, if that is the start."""
    firsts = start.firsts
    if not start.has_other_settings:
        found: list[int | None] = [None, None]
        for at, (run, other) in enumerate((runs, runs[::-1])):
            if tipped := _tipped(run, other):
                if (first := firsts[at]) is not None:
                    found[at] = _choice_behind(run, first, tipped)
                elif other.step.role_of(start.values[1 - at][0]) == steps.CHOICE:
                    found[at] = tipped[0]
        if found != [None, None]:
            return [firsts[at] if each is None else each for at, each in enumerate(found)]
    items = [[v for v, n in sorted(r.step.stored.items()) if type(n) in (bool, int)] for r in runs]
    for pair in zip(*items, strict=False):
        is_earlier = all(first is None or v < first for v, first in zip(pair, firsts, strict=True))
        differs = runs[0].step.stored[pair[0]] != runs[1].step.stored[pair[1]]
        was_tipped = any(v in r.exact.other_choices for v, r in zip(pair, runs, strict=True))
        if is_earlier and differs and was_tipped:
            return list(pair)
    return None


def may_follow_from_item(runs: list[Run], start: Start, ratios: list[float]) -> bool:
    """Whether the op's constants differ as little as earlier results of `.item()` do."""
    if not (ratios and start.has_other_settings):
        return False
    first = start.values[1][0]
    if not any(type(item) is float and v < first for v, item in runs[1].step.stored.items()):
        return False
    ops = (run.flow.op_of(values[0]) for run, values in zip(runs, start.values, strict=True))
    ours, theirs = map(settings_of, runs, ops)
    pairs = [(ours.get(name, 0), theirs.get(name, 0)) for name in ours | theirs]
    pairs = [(x, y) for x, y in pairs if x != y]
    most = _ITEM_MARGIN * max(map(abs, ratios))
    if not all(type(x) is type(y) is float for x, y in pairs):
        return False
    # A number that someone typed has few digits.
    return all(math.isclose(x, y, rel_tol=most) and float(f"{y:.6g}") != y for x, y in pairs)
