"""The quickest way to put the links at places.

A tier's time is the work before its second link less that before its first. So a plan's time is a
sum with a term for each link, which depends on that link's place alone. The places must be in
order, and one pass from each end finds the best sums, in time linear in places and links.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

from gradwire._plan.hardware import Hardware
from gradwire._plan.places import Place

Positions = tuple[int, ...]
"""For each link, the index of its place."""


class Alternative(NamedTuple):
    """One way to spread the model."""

    after: list[str]
    """The names of the modules to cut after, as `split` takes them."""
    tiers: list[int]
    """The tier that runs each of the stages that `split` then gives."""
    seconds: float
    tier_seconds: list[float]
    link_seconds: list[float]
    link_bytes: list[int]
    """The bytes that each link carries, both ways together."""
    sends_input: bool
    """Whether an input leaves the device before any parameter has been applied to it."""


class _Choice(NamedTuple):
    """Places for some of the links. If two times are equal, the shallower cuts sort first."""

    picoseconds: int
    """An integer, so that rounding cannot break a tie between plans."""
    depth: int
    positions: Positions

    def then(self, other: "_Choice") -> "_Choice":
        return _Choice(self[0] + other[0], self[1] + other[1], self[2] + other[2])


def alternative_at(positions: Positions, places: list[Place], hardware: Hardware) -> Alternative:
    """The plan that has each link at the index in `places` that `positions` gives."""
    stretches = list(pairwise((0, *positions, len(places) - 1)))
    computing = [
        hardware.computing(tier, places[end].work - places[start].work)
        for tier, (start, end) in enumerate(stretches)
    ]
    sizes = [places[at].size for at in positions]
    sending = [hardware.sending(link, size) for link, size in enumerate(sizes)]
    return Alternative(
        [name for at in dict.fromkeys(positions) if (name := places[at].after)],
        [tier for tier, (start, end) in enumerate(stretches) if start < end],
        sum(computing) + sum(sending),
        computing,
        sending,
        [size or 0 for size in sizes],
        places[positions[0]].sends_input,
    )


def _terms(link: int, places: list[Place], hardware: Hardware) -> list[_Choice]:
    """What a link adds to a plan's time at each place."""
    terms = []
    for at, place in enumerate(places):
        moved = hardware.computing(link, place.work) - hardware.computing(link + 1, place.work)
        seconds = moved + hardware.sending(link, place.size)
        terms.append(_Choice(round(seconds * 1e12), place.depth, (at,)))
    return terms


def best_by_place(places: list[Place], hardware: Hardware) -> list[list[Positions]]:
    """For each link and each place, the positions of the quickest plan that has the link there."""
    terms = [_terms(link, places, hardware) for link in range(len(hardware.mbit))]
    nothing = [_Choice(0, 0, ())] * len(places)
    before, behind = [nothing], [nothing]
    for row in terms[:-1]:
        before.append(list(accumulate(map(_Choice.then, before[-1], row), min)))
    for row in reversed(terms[1:]):
        behind.insert(0, list(accumulate(map(_Choice.then, row[::-1], behind[0][::-1]), min))[::-1])
    return [
        [first.then(own).then(last).positions for first, own, last in zip(*rows, strict=True)]
        for rows in zip(before, terms, behind, strict=True)
    ]
