"""Chooses where to cut a model for a row of machines, called tiers, and the links between them.

One recorded call gives the places at which `split` can cut, with the work before each and the bytes
that would cross it. The two ends are places too: a link at the first carries the input, and a link
at the last is not used. A plan puts each link at one place, in order, and each tier runs what lies
between its two links. Its time is the sum of all tiers' work and all links' transfers, since each
waits for the one before.

- `places`: records the call, and measures each place.
- `hardware`: the tiers and links, and what a piece of work or a transfer takes on them.
- `search`: the quickest plan, and the quickest for each place of each link.
- `result`: `Plan`, the public class, with its table. `plot` draws it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from gradwire._describe.sources.example import example_of
from gradwire._format import codecs
from gradwire._plan.hardware import Hardware
from gradwire._plan.places import survey
from gradwire._plan.result import Plan

__all__ = ["Plan", "plan"]


def plan(
    model: nn.Module,
    example_args: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    flops: Sequence[float],
    mbit: float | Sequence[float],
    latency_ms: float | Sequence[float] = 0,
    codec: str | None = None,
    training: bool = False,
) -> Plan:
    """Finds the cuts with which a call like the example takes the least time.

    The input starts on the first tier, and the output must get back there. The model is called
    once, in its present mode. Its buffers, its `.grad`, the example and the random state are left
    as they were.

    Args:
        flops: Each tier's floating-point operations a second, the device's first.
        mbit, latency_ms: Each link's megabits a second and its round trip, or one for all links.
        codec: What both ends of each link would be given.
        training: Counts the backward too, and the gradients that cross.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"plan takes an nn.Module, not {type(model).__name__}")
    hardware = Hardware(flops, mbit, latency_ms, training)
    codecs.check(codec)
    places, notes = survey(model, example_of(example_args, example_kwargs), codec, training)
    return Plan(places, hardware, notes)
