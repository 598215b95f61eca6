"""The tiers and links of a plan, and the time that things take on them."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any


class Hardware:
    """It checks `plan`'s arguments of the same names."""

    def __init__(self, flops: Any, mbit: Any, latency_ms: Any, training: bool) -> None:
        self.flops = _numbers("flops", flops)
        if (links := len(self.flops) - 1) < 1:
            raise ValueError("flops needs a number for the device and each tier, so at least two")
        self.mbit = _for_each_link("mbit", _numbers("mbit", mbit), links)
        latencies = _for_each_link("latency_ms", _numbers("latency_ms", latency_ms, True), links)
        # For each link, the seconds of all round trips of one call. A training step makes two.
        self.waits = [each * (2 if training else 1) / 1e3 for each in latencies]

    def computing(self, tier: int, work: int) -> float:
        return work / self.flops[tier]

    def sending(self, link: int, size: int | None) -> float:
        """The seconds that a link takes for `size` bytes, both ways together. None means no use."""
        return 0.0 if size is None else size * 8e-6 / self.mbit[link] + self.waits[link]


def _numbers(name: str, given: Any, may_be_zero: bool = False) -> list[float]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for number in listed:
        if isinstance(number, bool) or not isinstance(number, Real):
            raise TypeError(f"{name} takes numbers, not {number!r}")
        if not math.isfinite(number) or number < 0 or (number == 0 and not may_be_zero):
            raise ValueError(f"{name} cannot be {number}")
    return list(map(float, listed))


def _for_each_link(name: str, numbers: list[float], links: int) -> list[float]:
    if len(numbers) not in (1, links):
        raise ValueError(
            f"{name} has {len(numbers)} numbers, and {links + 1} tiers need one for each link "
            f"between them ({links}), or one for all"
        )
    return numbers * (links // len(numbers))
