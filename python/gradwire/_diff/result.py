"""`diff`, and the Diff that it returns."""

import copy
from collections.abc import Iterable
from typing import Any

from gradwire import _torch
from gradwire._describe.views.page import in_frame, written
from gradwire._diff import case, comparison, page, report
from gradwire._diff.execution import Options
from gradwire._diff.replaying import read_step
from gradwire._format import files
from gradwire._format.signing import Key
from gradwire.limits import Limits


class Diff:
    """The earliest difference between two runs. `print` it, or let a notebook show it.

    Attributes:
        kind: "equal", "rounding", "input", "program" or "kernel".
        phase: "forward", "backward" or "update".
        module: The path of the innermost module that contains the difference, or None if that
            lies outside the model.
        op: The name of the op, if one op can be blamed.
        file: The source file that ran that op.
        line: The line in that file.
        name: For "input", the weight, buffer, argument or draw that differs.
        undecided: None, or the reason why it is not known whether the runs compute the same
            function.
    """

    def __init__(self, verdict: comparison.Verdict) -> None:
        self._verdict = verdict
        self._data = data = report.to_data(verdict)
        self.kind: str = data["kind"]
        self.phase: str | None = data["phase"]
        self.module: str | None = data["module"]
        self.op: str | None = data["op"]
        self.file: str | None = data["file"]
        self.line: int | None = data["line"]
        self.name: str | None = data["name"]
        self.undecided: str | None = data["undecided"]

    def to_dict(self) -> dict[str, Any]:
        """The verdict, with lists of rows for JSON and pandas."""
        return copy.deepcopy(self._data)

    def to_html(self, file: files.File | None = None) -> str:
        """One page that needs no network. It is also written to `file`, if that is given."""
        return written(page.to_html(self._data), file)

    def save_case(self, folder: files.Path) -> None:
        """Writes the blamed op's inputs, and a script that shows the fault with torch alone."""
        case.save_case(self._verdict, folder)

    def __repr__(self) -> str:
        return report.to_text(self._data)

    def _repr_html_(self) -> str:
        return in_frame(self.to_html())


def diff(
    a: Any,
    b: Any = None,
    *,
    allow: Iterable[Any] = (),
    key: Key | None = None,
    limits: Limits | None = None,
) -> Diff:
    """Finds where two recorded runs part, and whether it is only rounding.

    Both are replayed in float64 on the CPU, so compare only records from a sender that you trust.

    Args:
        a, b: Records or their files. With one, its results are checked against float64.
        allow, key, limits: As in `load`.

    Raises:
        GraphError: An op cannot be replayed in float64. The error names it.
    """
    options = Options("diff", allow, limits)
    with options.progress:
        steps = [read_step(each, options, key) for each in ([a] if b is None else [a, b])]
        with _torch.unobserved(), _torch.building_graph():
            if b is None:
                return Diff(comparison.check_one(steps[0], options))
            return Diff(comparison.compare(steps[0], steps[1], options))
