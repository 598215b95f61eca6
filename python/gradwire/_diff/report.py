"""A verdict as plain data, and that data as text."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

from gradwire._describe.findings import line_text
from gradwire._describe.network import module_phrase
from gradwire._describe.sources.arguments import known_defaults, short_name
from gradwire._describe.views.fitting import fit
from gradwire._diff import fingerprints
from gradwire._diff.comparison import EQUAL, INPUT, KERNEL, PROGRAM, ROUNDING, Verdict, relative
from gradwire._diff.flow import WEIGHT
from gradwire._diff.locating import kind_of, settings_of
from gradwire._diff.runs import Run
from gradwire._format import steps
from gradwire._format.inspection.listings import as_json
from gradwire._format.inspection.text import printable, shape_text, table_lines
from gradwire._format.steps import NONE, UPDATE, is_floating, values_in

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


def _value_row(run: Run, value: int) -> dict[str, Any]:
    """Where a value was computed."""
    op, geometry = run.flow.op_of(value), run.step.geometry_of(value)
    file, line = run.step.line_of(op) or (None, None)
    row = {"run": run.label, "phase": run.flow.phase_of(value), "op": short_name(op.name)}
    place = {"module": run.flow.module_of(value), "file": file, "line": line}
    return {**row, "dtype": geometry and geometry.dtype, **place}


def _op_rows(verdict: Verdict) -> list[dict[str, Any]]:
    """What each run has at the place. A setting that one op leaves out shows its default."""
    placed = [(r, v) for r, v in zip(verdict.runs, verdict.values, strict=False) if v is not None]
    given = [settings_of(run, run.flow.op_of(value)) for run, value in placed]
    rows = []
    for (run, value), settings in zip(placed, given, strict=True):
        op, geometry = run.flow.op_of(value), run.step.geometry_of(value)
        known = known_defaults(op.name)
        tensors = {name for name, item in zip(known, op.args, strict=False) if values_in(item)}
        defaults = {name: known[name] for name in chain(*given) if name in known.keys() - tensors}
        row = _value_row(run, value) | {"input": None, "settings": as_json(defaults | settings)}
        if run.flow.is_given(value) and not (verdict.blames_op and op.operands):
            row |= {"op": None, "input": _input_name(run, value), "settings": {}}
        weight = run.step.name_of(run.flow.owners[value])
        rows.append(row | {"shape": geometry and list(geometry.sizes), "weight": weight})
    return rows


def _last_values(run: Run) -> dict[tuple[Any, ...], int]:
    """By phase, module and call: the last value that the module computed itself."""
    step, flow = run.step, run.flow
    found = {}
    for value, source in enumerate(flow.sources):
        place = flow.place_of(value)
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
        yield math.inf, min(overflowed), "it is NaN or infinite, but finite in float64"
    for value, kind, owner in flow.results:
        if kind == WEIGHT and flow.phase_of(value) == UPDATE and not overflowed:
            change = run.rows[value] - run.rows[owner]
            made = run.rows_as_run[value] - run.rows_as_run[owner]
            size = fingerprints.lengths(change)
            if size > run.tolerances[value] and (lost := relative(made - change, size)):
                # A gradient's error passes into the update, and is not added by it.
                if float(fingerprints.lengths(made)) < 0.5 * float(size):
                    yield lost, value, "the update is lost in the weight"
                elif (error := errors[value]) is not None and lost < 10:
                    added = min(lost, error * float(run.sizes[value] / size))
                    yield added, value, "relative to the update"
    for value, error in enumerate(errors[: min(overflowed, default=len(errors))]):
        inherited = [errors[each] for each in flow.parents[value]]
        if error and flow.sources[value] == value and inherited and None not in inherited:
            yield math.sqrt(max(error**2 - max(inherited) ** 2, 0)), value, ""  # type: ignore[type-var, operator]


def _overflows(run: Run) -> bool:
    """Whether a result, such as the loss or a new weight, is finite only in float64."""
    overflowed = run.as_run.not_finite - run.exact.not_finite if run.is_replayed else set()
    return any({value, run.flow.sources[value]} & overflowed for value, _, _ in run.flow.results)


def _error_sources(verdict: Verdict) -> list[dict[str, Any]]:
    """The worst place of each of the ops that add the most."""
    found = [(*row, run) for run in verdict.runs for row in _added_errors(run) if row[0]]
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for error, value, remark, run in sorted(found, key=lambda row: -row[0]):
        key = run.flow.phase_of(value), kind_of(run.flow.op_of(value))
        if len(rows) < _MOST_SOURCES and key not in rows:
            size = error if math.isfinite(error) else None
            rows[key] = _value_row(run, value) | {"error": size, "remark": remark}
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
            "the bits are those of a replay here. Record with values=True to compare the run's own."
        )
    phases = [{place.phase for place in run.step.places} for run in verdict.runs]
    for run, own in zip(verdict.runs, phases, strict=True):
        if missing := [phase for phase in steps.PHASES if phase in set.union(*phases) - own]:
            yield f"Run {run.label} has no {' and no '.join(missing)}."


def _module_in_b(verdict: Verdict, value: int) -> str | None:
    """For a value that only a has, if b has other names: its module that is as many calls from the
    last value which both have. None unless that is of the same class."""
    a, b = verdict.runs
    made = value if a.flow.owners[value] == NONE else a.flow.owners[value]
    origin = a.flow.place_of(made).origin
    op = a.flow.op_of(made) if origin == NONE else a.step.ops[origin]
    matched = ((u, v) for v, u in enumerate(verdict.partners) if u != NONE)
    shared = ((a.flow.sources[u], b.flow.sources[v]) for u, v in matched)
    earlier = [(u, v) for u, v in shared if u <= op.results.stop]
    anchors = [(u, v) for u, v in earlier if b.flow.stream_of(v) == (steps.FORWARD, True)]
    if not anchors:
        return None
    ours, theirs = a.flow.place_of(max(anchors)[0]).call, b.flow.place_of(max(anchors)[1]).call
    call = a.step.places[op.number].call
    if min(call, ours, theirs) < 0 or not 0 <= call - ours + theirs < len(b.step.outline.calls):
        return None
    own = a.step.outline.modules[a.step.outline.calls[call].module]
    other = b.step.outline.modules[b.step.outline.calls[call - ours + theirs].module]
    return other.path if other.class_name in (own.class_name, "Identity") else None


def _module(verdict: Verdict, own: str | None) -> str | None:
    """`own` is that of the value that shows the place. The cause may lie in another."""
    start, b = verdict.start, verdict.runs[-1]
    if start is None:
        return own
    if start.cut is not None:
        return verdict.runs[1 - start.blamed].flow.module_of(start.cut)
    if start.blames_caller:
        call = b.flow.place_of(start.values[1][0]).call
        return b.step.path_of(b.step.outline.calls[call].parent)
    if start.blamed == 0 and own not in (None, *(each.path for each in b.step.outline.modules)):
        return _module_in_b(verdict, start.values[0][0]) or own
    return own


def to_data(verdict: Verdict) -> dict[str, Any]:
    ops, both = _op_rows(verdict), verdict.runs
    place = next((row for row in ops if row["run"] == verdict.runs[verdict.blamed].label), {})
    runs = [{"run": r.label, "torch": r.step.torch_version, "ops": len(r.step.ops)} for r in both]
    return {
        "kind": verdict.kind,
        "phase": place.get("phase"),
        "module": _module(verdict, place.get("module")),
        **{key: place[key] if verdict.blames_op else None for key in ("op", "file", "line")},
        "name": place["input"] if verdict.kind == INPUT else None,
        "size": verdict.size,
        "noise": verdict.noise,
        "undecided": verdict.undecided,
        "overflows": any(map(_overflows, both)),
        "runs": runs,
        "ops": ops,
        "error_sources": _error_sources(verdict) if verdict.kind == ROUNDING else [],
        "modules": list(_module_rows(verdict)) if both[-1].is_replayed else [],
        "notes": list(_notes(verdict)),
    }


def number_text(number: float | None) -> str:
    return "" if number is None else f"{number:.1e}" if number else "0"


def module_text(path: str | None) -> str:
    return "(outside the model)" if path is None else path or "(model)"


def _headline(data: dict[str, Any]) -> str:
    is_pair, module = len(data["runs"]) == 2, data["module"]
    owner = "" if module is None else f" of {module_phrase(module_text(module))}"
    place = f"the {data['phase']}{owner}"
    if data["undecided"]:
        return f"Cannot tell, from {place} on: {data['undecided']}."
    if data["kind"] == EQUAL:
        other = "" if is_pair else " as in float64"
        return f"Equal: every compared value has the same bits{other}."
    if data["kind"] == ROUNDING:
        subject = "both runs compute the same function" if is_pair else "every op's result is right"
        title = "Rounding that ends in NaN or infinity" if data["overflows"] else "Only rounding"
        return f"{title}: {subject}. The bits first differ in {place}."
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
        measure = f"The difference there is {size}, relative to the value. "
        measure += f"Rounding noise is {noise}."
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
            total = len(data["modules"])
            lines.append(f"These are {len(rows)} of {total:,} rows. The HTML page has them all.")
    return "\n".join(map(printable, lines))
