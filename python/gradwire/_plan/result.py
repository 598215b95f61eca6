"""The Plan that `plan` returns, and its table."""

import os
import textwrap
from typing import TYPE_CHECKING, Any

from gradwire._describe.views import fitting
from gradwire._format.inspection.text import printable, seconds_text, size_text, table_lines
from gradwire._plan import plot
from gradwire._plan.hardware import Hardware
from gradwire._plan.places import Place
from gradwire._plan.search import Alternative, alternative_at, best_by_place

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CUTS_SHOWN = 6
_SPARE = {(">Bytes",): 44, (">Tier", ">Link"): 24}
"""Columns that are left out together, sooner than the cuts' names get less than this width."""


def _label(option: Alternative) -> str:
    """An alternative's name. It lists the tiers if the stages skip one."""
    first, links = option.tiers[0], len(option.link_seconds)
    start = [] if first == 0 else ["send the input" + (f" to tier {first}" if links > 1 else "")]
    cuts = [f"after {', '.join(option.after)}"] if option.after else []
    if option.tiers[-1] - first > len(option.after):  # Another plan may have the same cuts.
        cuts[0] += f" (tiers {', '.join(map(str, option.tiers))})"
    return "; ".join(start + cuts) or "stay at home"


def _row(option: Alternative) -> dict[str, str]:
    row = {"Cut": _label(option), ">Time": seconds_text(option.seconds)}
    for tier, seconds in enumerate(option.tier_seconds):
        row[f">Tier {tier}"] = seconds_text(seconds if tier in option.tiers else None)
        if tier < len(option.link_seconds):
            row[f">Link {tier}-{tier + 1}"] = seconds_text(option.link_seconds[tier] or None)
            row[f">Bytes {tier}-{tier + 1}"] = size_text(option.link_bytes[tier] or None)
    return row


def _fitted(columns: fitting.Columns) -> fitting.Columns:
    for starts, width in _SPARE.items():
        spare = [title for title in columns if title.startswith(starts)]
        fitted, left_out = fitting.fit(columns, {"Cut": width}, spare)
        if not left_out:
            return fitted
        columns = {title: cells for title, cells in columns.items() if title not in spare}
    return fitting.fit(columns, {"Cut": width}, ())[0]


class Plan:
    """Where to cut a model, and what the other ways would take. `print` it.

    Attributes:
        after: What `split` takes. It is empty if one tier is to run the whole model.
        tiers: The tier that runs each stage: [0] to run locally, [1] to send the input to tier 1.
        seconds: The predicted time of a call.
        alternatives: The plans that were compared, the quickest first. For each link and each
            cut that could lie on it, this has the best plan with that cut.
    """

    def __init__(self, places: list[Place], hardware: Hardware, notes: list[str]) -> None:
        self._places, self.notes = places, notes
        best = best_by_place(places, hardware)
        last, links = len(places) - 1, len(hardware.mbit)
        whole = [(0,) * tier + (last,) * (links - tier) for tier in range(links + 1)]
        candidates = [*whole, *(positions for row in best for positions in row)]
        found = {each: alternative_at(each, places, hardware) for each in candidates}
        self._curves = [[found[positions] for positions in row] for row in best]

        def rank(positions: tuple[int, ...]) -> tuple[float, int, int]:
            seconds, cuts = found[positions].seconds, len(found[positions].after)
            return float(f"{seconds:.9g}"), cuts, sum(places[at].depth for at in positions)

        self.alternatives = [found[positions] for positions in sorted(found, key=rank)]
        self.after, self.tiers, self.seconds = self.alternatives[0][:3]

    def _shown(self) -> list[Alternative]:
        """The alternatives for the short table: all that need no cut, and the quickest others.

        Those with equal times are shown once.
        """
        distinct: dict[tuple[str, ...], Alternative] = {}
        for option in self.alternatives:
            times = map(seconds_text, (*option.tier_seconds, *option.link_seconds))
            distinct.setdefault(tuple(times), option)
        cuts = [option for option in distinct.values() if option.after][:_CUTS_SHOWN]
        return [option for option in self.alternatives if not option.after or option in cuts]

    def to_table(self, *, full: bool = False) -> str:
        """The quickest alternatives and those with no cut, or with `full`, all."""
        options = self.alternatives if full else self._shown()
        columns = fitting.columns_of([_row(option) for option in options])
        if not full:
            columns = _fitted(columns)
        verdict = f"The quickest: {_label(self.alternatives[0])}, in {seconds_text(self.seconds)}."
        if self.after:
            verdict += f" The stages run on tiers {', '.join(map(str, self.tiers))}."
        remarks = (textwrap.fill(printable(text), fitting.WIDTH) for text in (verdict, *self.notes))
        table = table_lines(list(columns), zip(*columns.values(), strict=True))
        return "\n".join([*table, "", *remarks])

    def to_dict(self) -> dict[str, Any]:
        """The plan and its alternatives as plain values, for JSON and pandas."""
        rows = [option._asdict() for option in self.alternatives]
        return {**rows[0], "alternatives": rows, "notes": list(self.notes)}

    def plot(self, file: str | os.PathLike[str] | None = None) -> "Figure":
        """Draws the time against each link's place, with matplotlib, and saves it if told where."""
        figure = plot.draw(self._places, self._curves, self.alternatives[0])
        if file is not None:
            figure.savefig(file)
        return figure

    def __repr__(self) -> str:
        return self.to_table()
