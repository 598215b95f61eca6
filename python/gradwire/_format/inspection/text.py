"""Text for people, made of names that may come from an untrusted file."""

from collections.abc import Iterable, Sequence

_WIDEST_PADDING = 60


def printable(text: str) -> str:
    """Escapes whatever would move a terminal's cursor, or hide or reorder text."""
    if text.isprintable():
        return text
    return "".join(item if item.isprintable() else ascii(item)[1:-1] for item in text)


def some_of(names: Iterable[object], most: int = 8) -> str:
    """Lists the first few names, as in "a, b and 3 more"."""
    shown = [printable(str(name)) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if shown[most:] else "")


def size_text(size: int | None) -> str:
    if size is None:
        return ""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >> power:
            return f"{min(size, 1 << 100) / (1 << power):.1f} {unit}"
    return f"{size} B"


def flops_text(count: float | None) -> str:
    """Formats a count of FLOPs, such as "8.18 G". A count below a thousand ends in a space."""
    if count is None:
        return ""
    rounded = float(f"{count:.3g}")
    for power, unit in ((15, "P"), (12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if rounded >= 10**power:
            return f"{rounded / 10**power:.3g} {unit}"
    return f"{rounded:.3g} "


def seconds_text(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 1e-5:
        return "<0.01 ms"
    rounded = float(f"{seconds:.3g}")
    return f"{rounded:,g} s" if rounded >= 1 else f"{rounded * 1e3:.3g} ms"


def shape_text(shape: Iterable[int | str] | None) -> str:
    return "?" if shape is None else f"[{', '.join(map(str, shape))}]"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table_lines(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Columns with no content are left out. A title that starts with > is aligned right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    columns = []
    for index, title in enumerate(header):
        column = [title.lstrip(">"), *(row[index] for row in cells)]
        if any(column[1:]):
            width = min(max(map(len, column)), _WIDEST_PADDING)
            align = str.rjust if title.startswith(">") else str.ljust
            columns.append([align(cell, width) for cell in column])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
