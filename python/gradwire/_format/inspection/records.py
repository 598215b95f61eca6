"""What the records in a message are, and what their tensors disclose."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from gradwire._format import steps
from gradwire._format.inspection.listings import Term
from gradwire._format.steps import Step

ROLES = {
    "weight": "parameters, as they were before the step",
    "input": "what the step was given: data, labels, buffers and the optimizer's state",
    "draw": "random draws, such as dropout masks",
    "result": "results of the step's ops: indices, and with values, all activations and gradients",
}
_BY_STEP_ROLE = {
    steps.PARAMETER: "weight",
    steps.DRAW: "draw",
    steps.CHOICE: "result",
    None: "result",
}


def tensors_of(step: Step) -> Iterator[tuple[int, str, str]]:
    """Yields the row, the role and a title of each tensor that a record stores."""
    for value, term in step.stored.items():
        if isinstance(term, Term) and term.kind == "tensor":
            op = step.producers[value]
            title = step.name_of(value) or f"{op.name[:100].rpartition('::')[2]} (op {op.number})"
            yield term.details, _BY_STEP_ROLE.get(step.role_of(value), "input"), title


def summary_of(step: Step) -> dict[str, Any]:
    phases = Counter(place.phase for place in step.places)
    return {
        "ops": {phase: phases[phase] for phase in steps.PHASES if phase in phases},
        "values": step.has_values,
        "torch": step.torch_version,
        "source_files": list(dict.fromkeys(file for file, _ in step.lines)),
    }
