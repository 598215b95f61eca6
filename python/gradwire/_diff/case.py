"""Writes a blamed op's operands, and a script that shows the fault with torch alone."""

import os
from importlib.resources import files as resources
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._diff.comparison import KERNEL, Verdict
from gradwire._diff.execution import Stop
from gradwire._diff.runs import AsRunReplay, Run
from gradwire._format import files
from gradwire._format.steps import StepOp
from gradwire._objects.walking import map_instances
from gradwire.errors import Error


def _plain(item: Any) -> Any:
    """`torch.load` takes few classes by default, so torch's constants go by name."""
    return item.clone() if isinstance(item, Tensor) else {"torch": str(item).removeprefix("torch.")}


class _Operands(AsRunReplay):
    """Replays a run up to one op, and keeps what that op was given."""

    def __init__(self, run: Run, op: StepOp) -> None:
        super().__init__(run)
        self.checks_kernels = False
        self.last_op = op.number
        self.found: dict[str, Any] = {}

    def visit(self, op: StepOp, results: list[Any]) -> None:
        """No fingerprints are needed."""

    def compute(self, op: StepOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if op.number < self.last_op:
            return super().compute(op, args, kwargs)
        special = Tensor | torch.dtype | torch.layout | torch.memory_format
        args, kwargs = map_instances(_plain, (args, kwargs), special)
        self.found = {"op": op.name, "args": args, "kwargs": kwargs}
        raise Stop


def _call_of(run: Run, value: int) -> dict[str, Any]:
    op = run.flow.op_of(value)
    replay = _Operands(run, op)
    replay.run()
    geometry, recorded = run.step.geometry_of(value), run.step.stored.get(value)
    return replay.found | {
        "run": run.label,
        "torch": run.step.torch_version,
        "device": geometry and geometry.device_type,
        "result": op.results.index(value),
        "recorded": recorded.to(_torch.CPU, copy=True) if isinstance(recorded, Tensor) else None,
    }


def save_case(verdict: Verdict, folder: files.Path) -> None:
    if not verdict.blames_op:
        raise Error(f"this difference, of kind {verdict.kind!r}, blames no single op to save")
    for name, old in verdict.runs[0].options.mappings.values():
        new = os.stat(name) if os.path.exists(name) else old
        has_changed = (old.st_mtime_ns, old.st_size) != (new.st_mtime_ns, new.st_size)
        if has_changed and os.path.samestat(old, new):
            raise Error(f"{name} has been overwritten since it was compared: run diff again")
    pairs = zip(verdict.runs, verdict.values, strict=True)
    calls = [_call_of(r, v) for r, v in pairs if v is not None and r.flow.op_of(v).operands]
    path = files.expand(folder)
    os.makedirs(path, exist_ok=True)
    with files.writing(os.path.join(path, "inputs.pt")) as file:
        torch.save({"is_kernel": verdict.kind == KERNEL, "calls": calls}, file)
    script = resources(__package__).joinpath("case_script.txt").read_bytes()
    files.write_all(os.path.join(path, "case.py"), script)
