"""A plan's time against the place of each link, as a stacked chart."""

from itertools import cycle, islice
from typing import TYPE_CHECKING

from gradwire._format.inspection.text import printable, seconds_text
from gradwire._plan.places import Place
from gradwire._plan.search import Alternative
from gradwire.errors import Error

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_TICKS = 24
_LONGEST_TICK = 32
_TICK_STYLE = {"rotation": 40, "ha": "right", "rotation_mode": "anchor", "fontsize": 8}
_TIER_COLOURS = "#1d4ed8", "#60a5fa", "#0f766e", "#5eead4"
_LINK_COLOURS = "#ea580c", "#fdba74", "#a16207"


def _ticks(places: list[Place]) -> dict[int, str]:
    """The shallowest places are named first, as long as their names have room."""
    named = {0: "send the input", len(places) - 1: "send nothing"}
    for at in sorted(range(1, len(places) - 1), key=lambda at: places[at].depth):
        if all(abs(at - other) * _MOST_TICKS >= len(places) for other in named):
            name = printable(places[at].after or "")
            named[at] = name if len(name) <= _LONGEST_TICK else f"..{name[2 - _LONGEST_TICK :]}"
    return named


def _draw_link(panel: "Axes", curve: list[Alternative], best: Alternative) -> None:
    tiers, links = range(len(best.tier_seconds)), range(len(best.link_seconds))
    labels = [*(f"tier {at}" for at in tiers), *(f"link {at}-{at + 1}" for at in links)]
    colours = [*islice(cycle(_TIER_COLOURS), len(tiers)), *islice(cycle(_LINK_COLOURS), len(links))]
    layers = zip(*(each.tier_seconds + each.link_seconds for each in curve), strict=True)
    edges, below = [at - 0.5 for at in range(len(curve) + 1)], [0.0] * len(curve)
    for label, colour, times in zip(labels, colours, layers, strict=True):
        above = [start + time for start, time in zip(below, times, strict=True)]
        panel.stairs(above, edges, baseline=below, fill=True, color=colour, label=label, lw=0)
        below = above
    at = curve.index(best) if best in curve else below.index(min(below))
    label = f"the plan: {seconds_text(best.seconds)}"
    panel.plot(at, best.seconds, "ko", markeredgecolor="white", label=label, clip_on=False)
    panel.axhline(best.seconds, color="black", linewidth=0.6, linestyle=":")
    panel.set(xlim=(edges[0], edges[-1]), ylim=(0, None), ylabel="seconds")
    panel.spines[["top", "right"]].set_visible(False)


def draw(places: list[Place], curves: list[list[Alternative]], best: Alternative) -> "Figure":
    """A panel for each link. At each of its places, the other links are where they are best."""
    try:
        from matplotlib.figure import Figure
    except ImportError as missing:
        raise Error("a plan's plot needs matplotlib: pip install matplotlib") from missing
    figure = Figure(figsize=(10, 1.8 + 2.4 * len(curves)), layout="constrained")
    panels = figure.subplots(len(curves), sharex=True, squeeze=False)[:, 0]
    for link, (panel, curve) in enumerate(zip(panels, curves, strict=True)):
        _draw_link(panel, curve, best)
        panel.set_title(f"Time against the cut between tiers {link} and {link + 1}", loc="left")
    ticks = _ticks(places)
    panels[-1].set_xticks(list(ticks), list(ticks.values()), parse_math=False, **_TICK_STYLE)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure
