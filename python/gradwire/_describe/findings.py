"""What is wrong with a network's values: NaNs, infinities, dead units and vanishing gradients."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from gradwire import _torch
from gradwire._capture.modules.observations import Line
from gradwire._describe.analysis import weights_behind
from gradwire._describe.network import CONSTANT, LOSS, PARAMETER, Network, Op, Value
from gradwire._describe.statistics import Statistics, numbers_of
from gradwire._format.inspection.text import count_text

_VANISHED = 1e-6
"""A gradient has vanished below this fraction of the largest one nearer to the loss."""
_FEWEST_NUMBERS = 8
"""With fewer, a healthy unit is too often off for all of them."""
_FEWEST_SAMPLES = 4
"""The pixels of one image do not stand for other images: a trained network's channel is off for
most of those. So in a smaller batch, only a layer with no unit on counts as dead."""
_LAYER_OPS = 4
"""How far before a rectifier its layer is looked for."""
_MASKED = ("softmax", "logsumexp", "attention")
"""Parts of the names of ops that take minus infinity to mean "leave this out"."""
_FILLING = ("masked_fill", "where")
"""An infinity from these was passed in on purpose, though the node does not record it."""


class Finding(NamedTuple):
    kind: str
    op: Op | None
    value: Value
    text: str
    file: str | None
    line: int | None


def line_text(line: Line | None) -> str | None:
    """A library's path is given from its package on, and any other from the current folder."""
    if line is None:
        return None
    path = line[0].rpartition("-packages/")[2].removeprefix(os.path.join(os.getcwd(), ""))
    return f"{path}:{line[1]}"


def _finding(
    kind: str, op: Op | None, value: Value, text: str, line: Line | None, lead: str = ", at"
) -> Finding:
    """`lead` joins the line to the text."""
    text += "." if line is None else f"{lead} {line_text(line)}."
    return Finding(kind, op, value, text, *(line or (None, None)))


def _line_of(op: Op) -> Line | None:
    return next((value.line for value in op.outputs if value.line), None)


def _first_line_with(value: Value, network: Network) -> Line | None:
    """A weight has no line of its own, and neither has a view of one."""
    if value.line is not None:
        return value.line
    reached = {value}
    for op in network.ops:
        if not reached.isdisjoint(op.inputs):
            if line := _line_of(op):
                return line
            reached.update(op.outputs)
    return None


def find(network: Network) -> list[Finding]:
    if all(value.activation is None for value in network.values):
        return []
    with _torch.unobserved():
        for value in _masks(network):
            value.is_mask = True
        checks = _first_non_finite, _first_non_finite_gradient, _vanishing, _dead_units
        return [finding for check in checks for finding in check(network)]


def _place(value: Value) -> str:
    if value.producer is not None:
        return f"the output of {value.producer.label}"
    if value.role == LOSS:
        return "the loss, which was computed outside the record"
    return f"the {value.role} {value.name or f'of shape {value.shape}'}"


def _share(part: int, statistics: Statistics) -> str:
    return f"{part:,} of {statistics.count:,} values"


def _is_infinite(value: Value) -> bool:
    return value.activation_statistics is not None and value.activation_statistics.infinities > 0


def _is_minus_infinite(value: Value) -> bool:
    """Whether it has infinities, and all of them negative."""
    numbers = numbers_of(value.activation) if _is_infinite(value) else None
    return numbers is not None and not bool(numbers.isposinf().any())


def _is_given_mask(value: Value) -> bool:
    """An infinite literal, or a tensor of nothing but zeros and minus infinity."""
    statistics = value.activation_statistics
    if statistics is None or value.producer or value.role == LOSS or not statistics.infinities:
        return False
    is_binary = statistics.zeros + statistics.infinities == statistics.count
    return value.role == CONSTANT or (is_binary and _is_minus_infinite(value))


def _are_equal(first: Value, second: Value) -> bool:
    if first.shape != second.shape:
        return False
    ours, theirs = numbers_of(first.activation), numbers_of(second.activation)
    return ours is not None and theirs is not None and ours.equal(theirs)


def _masks(network: Network) -> set[Value]:
    """The values whose infinities are meant: an op was given them, or a softmax makes them 0."""
    masks = set(filter(_is_given_mask, network.values))
    for op in reversed(network.ops):
        if any(word in op.name for word in _MASKED) or masks.intersection(op.outputs):
            masks.update(filter(_is_minus_infinite, op.inputs))
    for op in network.ops:
        is_told = any(item in ("inf", "-inf") for item in op.settings.values())
        if is_told or op.name.startswith(_FILLING) or masks.intersection(op.inputs):
            masks.update(filter(_is_infinite, op.outputs))
    results = [value for value in masks if value.producer is not None]
    for loss in (value for value in network.values if value.role == LOSS):
        # A backward may start from a masked result, with a gradient from elsewhere.
        if any(_are_equal(loss, result) for result in results):
            masks.add(loss)
    return masks


def _first_non_finite(network: Network) -> Iterator[Finding]:
    for kind, name, field in (("nan", "NaN", "nans"), ("infinity", "infinity", "infinities")):
        for value in network.values:
            statistics = value.activation_statistics
            count = getattr(statistics, field, 0)
            if statistics and count and (kind == "nan" or not value.is_mask):
                text = f"The first {name} is in {_place(value)}: {_share(count, statistics)}"
                verb = "Its backward is called" if value.role == LOSS else "It is first used"
                lead = ", at" if value.producer else f". {verb} at"
                line = _first_line_with(value, network)
                yield _finding(kind, value.producer, value, text, line, lead)
                break


def _first_non_finite_gradient(network: Network) -> Iterator[Finding]:
    """Backward meets the ops in reverse, and a gradient is whole after its value's first user."""
    users: dict[Value, list[Op]] = {}
    for op in network.ops:
        for value in dict.fromkeys(op.inputs):
            users.setdefault(value, []).append(op)
    for op in reversed(network.ops):
        unused = (value for value in op.outputs if value not in users)
        for value in (*unused, *(value for value in op.inputs if users[value][0] is op)):
            statistics = value.gradient_statistics
            if statistics and (count := statistics.nans + statistics.infinities):
                text = (
                    f"The first gradient that is not finite is that of {_place(value)}: "
                    f"{_share(count, statistics)}. It comes from {_sources(users.get(value, []))}"
                )
                line = _line_of(op) or _first_line_with(value, network)
                lead = ", at" if value in users else ". The value is made at"
                yield _finding("non-finite gradient", op, value, text, line, lead)
                return


def _sources(users: list[Op]) -> str:
    if not users:
        return "outside the described ops, such as from the loss"
    return users[0].label + (" or from a later use" if users[1:] else "")


def _unit_dimension(op: Op, rank: int) -> int:
    """Channels come second, and features last. In three dimensions the layer before decides."""
    source: Op | None = op
    for _ in range(_LAYER_OPS if rank == 3 else 0):
        source = source.inputs[0].producer if source and source.inputs else None
        if source is None or source.name.endswith("mm"):
            break
        if "conv" in source.name or "batch_norm" in source.name:
            return 1
    return 1 if rank > 3 else rank - 1


def _is_rectifier(op: Op) -> bool:
    """ReLU6 runs as a hardtanh."""
    name = op.name.removesuffix("_")
    return name == "relu" or (name == "hardtanh" and op.settings.get("min_val") == 0)


def _dead_units(network: Network) -> Iterator[Finding]:
    """One finding for all rectifiers, since a trained network has a few in most of its layers."""
    widths: dict[Op, int] = {}
    for op in network.ops:
        numbers = numbers_of(op.outputs[0].activation) if _is_rectifier(op) else None
        if numbers is None or numbers.dim() < 2 or numbers.numel() == 0:
            continue
        units = numbers.movedim(_unit_dimension(op, numbers.dim()), 0).flatten(1)
        is_off = (units == 0).all(1)
        if units.shape[1] >= _FEWEST_NUMBERS and (len(numbers) >= _FEWEST_SAMPLES or is_off.all()):
            op.dead_units, widths[op] = int(is_off.sum()), len(units)
    dead = {op: op.dead_units for op in widths if op.dead_units}
    if not dead:
        return
    worst = max(dead, key=lambda op: dead[op] / widths[op])
    text = f"{dead[worst]:,} of {widths[worst]:,} units of {worst.label}"
    if len(dead) == 1:
        text += " are zero for the whole batch"
    else:
        text = (
            f"{sum(dead.values()):,} of {sum(widths.values()):,} units are zero for the whole "
            f"batch, in {len(dead):,} of {len(widths):,} rectifiers. The largest share is {text}"
        )
    yield _finding("dead units", worst, worst.outputs[0], text, _line_of(worst))


def _vanishing(network: Network) -> Iterator[Finding]:
    """Only layers that train count: a side branch, such as a norm's scale, may well get little."""
    weights = weights_behind(network)
    trained = {
        key for key, each in weights.items() if each.role == PARAMETER and each.requires_grad
    }
    largest = 0.0
    faded: list[tuple[Op, Value, float]] = []
    for op in reversed(network.ops):
        for value in op.outputs[:1]:
            statistics = value.gradient_statistics
            if statistics is None or statistics.norm is None or value in weights:
                continue
            is_faint = statistics.norm < largest * _VANISHED and not statistics.nans
            if is_faint and not trained.isdisjoint(op.inputs):
                faded.append((op, value, statistics.norm / largest))
            largest = max(largest, statistics.norm)
    if faded:
        op, value, ratio = faded[0]
        text = (
            f"The gradient vanishes at {_place(value)}: its norm is {ratio:.1g} of the largest "
            f"after it. It is below {_VANISHED:.0e} of that at {count_text(len(faded), 'layer')}"
        )
        yield _finding("vanishing gradient", op, value, text, value.line, ". It runs at")
