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

    A real difference is reported even if rounding differs before it.

    Attributes:
        kind: "equal" if all bits agree, and "rounding" if the runs compute the same function.
            "input" means that they were given different tensors, "program" that they compute
            different functions, and "kernel" that an op's recorded result is wrong. A single run
            can only be "equal", "rounding" or "kernel".
        phase: "forward", "backward" or "update" (the optimizer's step). It is None for "equal".
        module: The path of the innermost module that contains the difference, or None if that
            lies outside the model.
        op: The name of the op, if one op can be blamed.
        file: The source file that ran that op.
        line: The line in that file.
        name: For "input", the weight, buffer, argument or random draw that differs.
        undecided: None, or the reason why it is not known whether the runs compute the same
            function. With a reason, `kind` is "program" or "input", and is only a suspicion.
        overflows: Whether an output, the loss, a gradient or a new weight is NaN or infinite in a
            run and finite in float64. That can happen with any `kind` but "equal".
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
        self.overflows: bool = data["overflows"]

    def to_dict(self) -> dict[str, Any]:
        """The attributes, with `ops`, `error_sources` and `modules` as lists of rows for pandas."""
        return copy.deepcopy(self._data)

    def to_html(self, file: files.File | None = None) -> str:
        """One page that needs no network. It is also written to `file`, if that is given."""
        return written(page.to_html(self._data), file)

    def save_case(self, folder: files.Path) -> None:
        """Writes the blamed op's inputs, and a script that shows the fault with torch alone.

        The inputs are those of each run that has the op. The folder is made if it is missing. If
        `op` is None, this raises an `Error`.
        """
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

    Both are replayed in float64 on the CPU. That runs torch's kernels on arguments from the
    records, so compare only records from a sender that you trust.

    Args:
        a, b: What `record` yields or `replay` returns, or a saved one as a path, a binary file or
            bytes. With only `a`, its results are checked against float64.
        allow, key, limits: As in `load`.

    Raises:
        GraphError: An op cannot be replayed in float64. The error names it.
    """
    options = Options("diff", allow, limits)
    with options.progress:
        steps = [read_step(each, options, key) for each in ([a] if b is None else [a, b])]
        # Hides the replays from the caller's dispatch modes, inference mode and autocast.
        with _torch.unobserved(), _torch.building_graph():
            if b is None:
                return Diff(comparison.check_one(steps[0], options))
            return Diff(comparison.compare(steps[0], steps[1], options))
