"""What is wrong with a network's values: NaNs, infinities, dead units and vanishing gradients."""

from collections.abc import Iterator
from typing import NamedTuple

from gradwire import _torch
from gradwire.description.network import CONSTANT, Network, Op, Value
from gradwire.description.statistics import Statistics, numbers_of

_VANISHED = 1e-6
"""Of the largest gradient nearer to the loss."""
_FEWEST_SAMPLES = 8
"""With fewer, a healthy unit is too often off for all of them."""
_LAYER_OPS = 4
"""How far before a rectifier its layer is looked for."""
_RECTIFIERS = {"relu", "relu_", "relu6", "relu6_"}


class Finding(NamedTuple):
    kind: str
    op: Op | None
    value: Value
    text: str


def find(network: Network) -> list[Finding]:
    if all(value.activation is None for value in network.values):
        return []
    with _torch.unobserved():
        return [*_first_non_finite(network), *_dead_units(network), *_vanishing(network)]


def _place(value: Value) -> str:
    if value.producer is not None:
        return f"the output of {value.producer.label}"
    return f"the {value.role} {value.name or f'of shape {value.shape}'}"


def _share(part: int, statistics: Statistics) -> str:
    return f"{part:,} of {statistics.count:,} values"


def _is_infinite(value: Value) -> bool:
    return value.activation_statistics is not None and value.activation_statistics.infinities > 0


def _masks(network: Network) -> set[Value]:
    """The values with infinities that an op was told to put there, as in an attention mask."""
    masks = {value for value in network.values if value.role == CONSTANT and _is_infinite(value)}
    for op in network.ops:
        if any(item in ("inf", "-inf") for item in op.settings.values()) or masks.intersection(
            op.inputs
        ):
            masks.update(filter(_is_infinite, op.outputs))
    return masks


def _first_non_finite(network: Network) -> Iterator[Finding]:
    masks = _masks(network)
    for kind, name, field in (("nan", "NaN", "nans"), ("infinity", "infinity", "infinities")):
        for value in network.values:
            statistics = value.activation_statistics
            count = getattr(statistics, field, 0)
            if statistics and count and (kind == "nan" or value not in masks):
                text = f"The first {name} is in {_place(value)}: {_share(count, statistics)}."
                yield Finding(kind, value.producer, value, text)
                break
    # Backward meets the ops in reverse.
    for op in reversed(network.ops):
        for value in op.inputs:
            statistics = value.gradient_statistics
            if statistics and (count := statistics.nans + statistics.infinities):
                text = (
                    f"The first gradient that is not finite is that of {_place(value)}, which "
                    f"{op.label} uses: {_share(count, statistics)}."
                )
                yield Finding("non-finite gradient", op, value, text)
                return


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


def _dead_units(network: Network) -> Iterator[Finding]:
    for op in network.ops:
        numbers = numbers_of(op.outputs[0].activation) if op.name in _RECTIFIERS else None
        if numbers is None or numbers.dim() < 2 or numbers.numel() == 0:
            continue
        units = numbers.movedim(_unit_dimension(op, numbers.dim()), 0).flatten(1)
        dead = int((units == 0).all(1).sum())
        if dead and units.shape[1] >= _FEWEST_SAMPLES:
            text = f"{dead:,} of {len(units):,} units of {op.label} are zero for the whole batch."
            yield Finding("dead units", op, op.outputs[0], text)


def _vanishing(network: Network) -> Iterator[Finding]:
    largest = 0.0
    faded: list[tuple[Op, Value, float]] = []
    for op in reversed(network.ops):
        for value in op.outputs:
            statistics = value.gradient_statistics
            if statistics is None or statistics.norm is None:
                continue
            if statistics.norm < largest * _VANISHED and not statistics.nans:
                faded.append((op, value, statistics.norm / largest))
            largest = max(largest, statistics.norm)
    if faded:
        op, value, ratio = faded[0]
        text = (
            f"The gradient vanishes at {_place(value)}: its norm is {ratio:.1e} of the largest "
            f"after it. {len(faded):,} of the ops' outputs are below {_VANISHED:.0e}."
        )
        yield Finding("vanishing gradient", op, value, text)
