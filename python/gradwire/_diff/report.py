"""A verdict as plain data, and that data as text."""

import math
from collections.abc import Iterator
from typing import Any

from gradwire import _torch
from gradwire._describe.findings import line_text
from gradwire._describe.sources.arguments import short_name
from gradwire._describe.views.fitting import fit
from gradwire._diff import fingerprints
from gradwire._diff.comparison import EQUAL, INPUT, KERNEL, PROGRAM, ROUNDING, Verdict, relative
from gradwire._diff.flow import WEIGHT, is_floating
from gradwire._diff.locating import kind_of, settings_of
from gradwire._diff.runs import Run
from gradwire._format import steps
from gradwire._format.inspection.listings import as_json
from gradwire._format.inspection.text import printable, shape_text, table_lines
from gradwire._format.steps import NONE, UPDATE, StepOp
from gradwire._replay.ops import find_overload, is_allowed

_MOST_SOURCES = 5
_MOST_ROWS = 12
_LONGEST_SETTING = 48


def _input_name(run: Run, value: int) -> str:
    step = run.step
    geometry = step.geometry_of(value)
    shape = shape_text(geometry and geometry.sizes)
    if step.role_of(value) == steps.DRAW:
        return f"the draw of {short_name(run.flow.op_of(value).name)}, of shape {shape}"
    return step.name_of(value) or f"an unnamed {step.role_of(value)} of shape {shape}"


def _defaults(op: StepOp) -> dict[str, Any]:
    overload = find_overload(op.name) if is_allowed(op.name) else None
    arguments = [] if overload is None else _torch.schema_of(overload).arguments
    return {item.name: item.default_value for item in arguments if item.has_default_value()}


def _op_rows(verdict: Verdict) -> list[dict[str, Any]]:
    """What each run has at the place. A setting that one op leaves out shows its default."""
    placed = [(r, v) for r, v in zip(verdict.runs, verdict.values, strict=False) if v is not None]
    given = [settings_of(run, run.flow.op_of(value)) for run, value in placed]
    rows = []
    for (run, value), settings in zip(placed, given, strict=True):
        op, geometry = run.flow.op_of(value), run.step.geometry_of(value)
        defaults = {k: v for k, v in _defaults(op).items() if any(k in each for each in given)}
        file, line = run.step.line_of(op) or (None, None)
        is_input = run.flow.is_given(value) and not (verdict.blames_op and op.operands)
        rows.append(
            {
                "run": run.label,
                "op": None if is_input else short_name(op.name),
                "input": _input_name(run, value) if is_input else None,
                "settings": {} if is_input else as_json(defaults | settings),
                "dtype": geometry and geometry.dtype,
                "shape": geometry and list(geometry.sizes),
                "phase": run.flow.phase_of(value),
                "module": run.flow.module_of(value),
                "weight": run.step.name_of(run.flow.owners[value]),
                "file": file,
                "line": line,
            }
        )
    return rows


def _last_values(run: Run) -> dict[tuple[Any, ...], int]:
    """By phase, module and call: the last value that the module computed itself."""
    step, flow = run.step, run.flow
    found = {}
    for value, source in enumerate(flow.sources):
        place = step.places[flow.op_of(value).number]
        is_own = value == source == flow.op_of(value).results[0] and not flow.is_given(value)
        if is_own and place.phase != UPDATE and is_floating(step, value) and flow.depends[value]:
            number = 0 if place.call < 0 else step.outline.calls[place.call].number
            found[place.phase, flow.module_of(value), number] = value
    for value, kind, owner in flow.results:
        if kind == WEIGHT and flow.phase_of(value) == UPDATE:
            found[UPDATE, step.name_of(owner), 0] = value
    return found


def _module_rows(verdict: Verdict) -> Iterator[dict[str, Any]]:
    """The error against depth. With two runs, each of b's values is set beside its match in a, or
    else beside a's value at the same place."""
    a, b = verdict.runs[0], verdict.runs[-1]
    theirs = _last_values(a)
    marked = verdict.values[-1] if verdict.values else None
    for key, value in sorted(_last_values(b).items(), key=lambda item: item[1]):
        row = {"phase": key[0], "module": key[1], "rounding": b.errors[value]}
        row |= {"as_run": None, "in_float64": None}
        row["is_after_place"] = marked is not None and value >= marked
        other = verdict.partners[value] if verdict.partners else NONE
        other = theirs.get(key, NONE) if other == NONE else other
        if a is not b and other != NONE and a.step.count_of(other) == b.step.count_of(value):
            row["rounding"] = max(b.errors[value] or 0, a.errors[other] or 0)
            row["as_run"] = relative(a.rows_as_run[other] - b.rows_as_run[value], b.sizes[value])
            row["in_float64"] = relative(a.rows[other] - b.rows[value], b.sizes[value])
        if b.errors[value] is not None:
            yield row


def _added_errors(run: Run) -> Iterator[tuple[float, int, str]]:
    """For each value, the error that it has beyond its operands'."""
    flow, errors = run.flow, run.errors
    overflowed = run.as_run.not_finite - run.exact.not_finite
    if overflowed:
        yield math.inf, min(overflowed), "it is not finite, and is in float64"
    for value, kind, owner in flow.results:
        if kind == WEIGHT and flow.phase_of(value) == UPDATE and not overflowed:
            change = run.rows[value] - run.rows[owner]
            made = run.rows_as_run[value] - run.rows_as_run[owner]
            size = fingerprints.lengths(change)
            if size > run.tolerances[value] and (lost := relative(made - change, size)):
                # A gradient's error passes into the update, and is not added by it.
                if float(fingerprints.lengths(made)) < 0.5 * float(size):
                    yield lost, value, "the update is lost in the weight"
                elif errors[value] is not None and lost < 10:
                    yield (
                        min(lost, (errors[value] or 0) * float(run.sizes[value] / size)),
                        value,
                        "relative to the update",
                    )
    for value, error in enumerate(errors[: min(overflowed, default=len(errors))]):
        inherited = [errors[each] for each in flow.parents[value]]
        if error and flow.sources[value] == value and inherited and None not in inherited:
            yield math.sqrt(max(error**2 - max(inherited) ** 2, 0)), value, ""  # type: ignore[type-var, operator]


def _error_sources(verdict: Verdict) -> list[dict[str, Any]]:
    """The worst place of each of the ops that add the most."""
    found = [(*row, run) for run in verdict.runs for row in _added_errors(run) if row[0]]
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for error, value, remark, run in sorted(found, key=lambda row: -row[0]):
        op, flow = run.flow.op_of(value), run.flow
        if len(rows) < _MOST_SOURCES and (key := (flow.phase_of(value), kind_of(op))) not in rows:
            file, line = run.step.line_of(op) or (None, None)
            geometry = run.step.geometry_of(value)
            rows[key] = {
                "run": run.label,
                "phase": key[0],
                "op": short_name(op.name),
                "dtype": geometry and geometry.dtype,
                "module": flow.module_of(value),
                "error": error if math.isfinite(error) else None,
                "remark": remark,
                "file": file,
                "line": line,
            }
    return list(rows.values())


def _notes(verdict: Verdict) -> Iterator[str]:
    if (start := verdict.start) and start.cut is not None:
        run = verdict.runs[1 - start.blamed]
        op = run.flow.op_of(start.cut)
        where = line_text(run.step.line_of(op)) or "an unknown line"
        yield f"In {run.label}, no gradient passes through {kind_of(op)} at {where}."
    elif start and start.is_same_op and verdict.kind == PROGRAM and not verdict.undecided:
        yield "The op is the same in both runs, and is given different tensors."
    yield from verdict.notes
    if lacking := [run.label for run in verdict.runs if not run.step.has_values]:
        yield (
            f"No values were recorded for {' and '.join(lacking)}, so no kernel was checked, and "
            "the bits are those of a replay here. Record with values=True for the run's own."
        )
    phases = [{place.phase for place in run.step.places} for run in verdict.runs]
    for run, own in zip(verdict.runs, phases, strict=True):
        if missing := [phase for phase in steps.PHASES if phase in set.union(*phases) - own]:
            yield f"Run {run.label} has no {' and no '.join(missing)}."


def _module_in_b(verdict: Verdict, value: int) -> str | None:
    """For a value that only a has, if b has other names: its module that is as many calls from the
    last value which both have. None unless that is of the same class."""
    a, b = verdict.runs
    op = a.flow.op_of(value if a.flow.owners[value] == NONE else a.flow.owners[value])
    origin = a.step.places[op.number].origin
    op = op if origin == NONE else a.step.ops[origin]
    pairs = (
        (a.flow.sources[u], b.flow.sources[v]) for v, u in enumerate(verdict.partners) if u >= 0
    )
    shared = [(u, v) for u, v in pairs if u <= op.results.stop]
    anchors = [(u, v) for u, v in shared if b.flow.stream_of(v) == (steps.FORWARD, True)]
    if not anchors:
        return None
    ours, theirs = (
        r.step.places[r.flow.op_of(v).number].call
        for r, v in zip((a, b), max(anchors), strict=True)
    )
    call = a.step.places[op.number].call
    if min(call, ours, theirs) < 0 or not 0 <= (other := call - ours + theirs) < len(
        b.step.outline.calls
    ):
        return None
    rows = [
        r.step.outline.modules[r.step.outline.calls[c].module] for r, c in ((a, call), (b, other))
    ]
    return rows[1].path if rows[1].class_name in (rows[0].class_name, "Identity") else None


def _module(verdict: Verdict, own: str | None) -> str | None:
    """`own` is that of the value that shows the place. The cause may lie in another."""
    start, b = verdict.start, verdict.runs[-1]
    if start is None:
        return own
    if start.cut is not None:
        return verdict.runs[1 - start.blamed].flow.module_of(start.cut)
    if start.blames_caller:
        call = b.step.places[b.flow.op_of(start.values[1][0]).number].call
        return b.step.path_of(b.step.outline.calls[call].parent)
    if start.blamed == 0 and own not in (None, *(each.path for each in b.step.outline.modules)):
        return _module_in_b(verdict, start.values[0][0]) or own
    return own


def to_data(verdict: Verdict) -> dict[str, Any]:
    ops = _op_rows(verdict)
    place = next((row for row in ops if row["run"] == verdict.runs[verdict.blamed].label), {})
    is_replayed = verdict.runs[-1].is_replayed
    return {
        "kind": verdict.kind,
        "phase": place.get("phase"),
        "module": _module(verdict, place.get("module")),
        **{key: place[key] if verdict.blames_op else None for key in ("op", "file", "line")},
        "name": place["input"] if verdict.kind == INPUT else None,
        "size": verdict.size,
        "noise": verdict.noise,
        "undecided": verdict.undecided,
        "runs": [
            {"run": r.label, "torch": r.step.torch_version, "ops": len(r.step.ops)}
            for r in verdict.runs
        ],
        "ops": ops,
        "error_sources": _error_sources(verdict) if verdict.kind == ROUNDING else [],
        "modules": list(_module_rows(verdict)) if is_replayed else [],
        "notes": list(_notes(verdict)),
    }


def number_text(number: float | None) -> str:
    return "" if number is None else f"{number:.1e}" if number else "0"


def module_text(path: str | None) -> str:
    return "(outside the model)" if path is None else path or "(model)"


def _headline(data: dict[str, Any]) -> str:
    is_pair, module = len(data["runs"]) == 2, data["module"]
    place = f"the {data['phase']}" + ("" if module is None else f" of {module_text(module)}")
    if data["undecided"]:
        return f"Cannot tell, from {place} on: {data['undecided']}."
    if data["kind"] == EQUAL:
        return (
            f"Equal: every compared value has the same bits{'' if is_pair else ' as in float64'}."
        )
    if data["kind"] == ROUNDING:
        subject = "both runs compute the same function" if is_pair else "every op's result is right"
        return f"Only rounding: {subject}. The bits first differ in {place}."
    if data["kind"] == INPUT:
        return f"Different input: {data['name']} differs by more than a change of dtype."
    if data["kind"] == KERNEL:
        return f"Wrong kernel: {data['op']} in {place} is further off than rounding explains."
    return f"Different program: the runs compute different functions, starting in {place}."


def _setting_text(name: str, value: Any) -> str:
    text = repr(value)
    return f"{name}={text if len(text) <= _LONGEST_SETTING else text[:_LONGEST_SETTING] + '...'}"


def place_rows(data: dict[str, Any]) -> list[list[str]]:
    """For each run: its label, what it has at the place, and where."""
    found = {row["run"]: row for row in data["ops"]}
    rows = []
    for label in (run["run"] for run in data["runs"]):
        if (row := found.get(label)) is not None:
            settings = ", ".join(map(_setting_text, row["settings"], row["settings"].values()))
            what = row["input"] or f"{row['op']}({settings})"
            what += f" for {row['weight']}" if row["weight"] and not row["input"] else ""
            result = f"{row['dtype']} {shape_text(row['shape'])}" if row["dtype"] else ""
            line = line_text((row["file"], row["line"])) if row["file"] else ""
            rows.append([f"{label}:", what, result, line or ""])
        elif data["kind"] in (PROGRAM, INPUT):
            rows.append([f"{label}:", "(no such op)", "", ""])
    return rows


def verdict_lines(data: dict[str, Any]) -> tuple[str, str]:
    """What comes before the two ops, and what comes after them."""
    size, noise = number_text(data["size"]), number_text(data["noise"])
    measure = ""
    if data["kind"] == KERNEL:
        measure = f"Its result is {size} from float64's, and rounding explains at most {noise}."
    elif data["kind"] == ROUNDING and noise:
        measure = f"They differ by {noise} there, relative to the value."
    elif size and not data["undecided"]:
        measure = (
            f"The difference there is {size}, relative to the value. Rounding noise is {noise}."
        )
    return _headline(data), measure


def source_columns(data: dict[str, Any]) -> dict[str, list[str]]:
    rows = data["error_sources"]
    return {
        "Run": [row["run"] if len(data["runs"]) == 2 else "" for row in rows],
        "Phase": [row["phase"] for row in rows],
        "Op": [row["op"] for row in rows],
        "Dtype": [row["dtype"] or "" for row in rows],
        "Module": [module_text(row["module"]) for row in rows],
        ">Adds": [number_text(row["error"]) for row in rows],
        "Remark": [row["remark"] for row in rows],
    }


def module_columns(rows: list[dict[str, Any]]) -> dict[str, list[str]]:
    return {
        "Phase": [row["phase"] for row in rows],
        "Module": [module_text(row["module"]) for row in rows],
        ">As run": [number_text(row["as_run"]) for row in rows],
        ">In float64": [number_text(row["in_float64"]) for row in rows],
        ">Rounding": [number_text(row["rounding"]) for row in rows],
    }


def _table(columns: dict[str, list[str]]) -> list[str]:
    fitted, _ = fit(columns, {"Module": 24}, ())
    return table_lines(list(fitted), zip(*fitted.values(), strict=True))


def _chosen_rows(data: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows around the place of a real difference, and otherwise rows from all depths."""
    rows: list[dict[str, Any]] = data["modules"]
    at = next((at for at, row in enumerate(rows) if row["is_after_place"]), None)
    if data["kind"] in (EQUAL, ROUNDING) or at is None:
        count = min(len(rows), _MOST_ROWS)
        return [rows[(len(rows) - 1) * at // max(count - 1, 1)] for at in range(count)]
    return rows[max(at - _MOST_ROWS // 3, 0) :][:_MOST_ROWS]


def to_text(data: dict[str, Any]) -> str:
    headline, measure = verdict_lines(data)
    lines = [headline, *(f"  {line}" for line in table_lines("1234", place_rows(data))[1:])]
    lines += filter(None, [measure, *data["notes"]])
    if data["error_sources"]:
        lines += ["", "The ops that add the most error:", *_table(source_columns(data))]
    if rows := _chosen_rows(data):
        lines += ["", *_table(module_columns(rows))]
        if len(rows) < len(data["modules"]):
            lines.append(
                f"These are {len(rows)} of {len(data['modules']):,} rows. The page has all."
            )
    return "\n".join(map(printable, lines))
