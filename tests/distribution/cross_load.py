"""Checks that files written under one torch version load under another.

python tests/distribution/cross_load.py write FOLDER    # under each version
python tests/distribution/cross_load.py read FOLDER     # under each version
"""

import argparse
import sys
import traceback
import warnings
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "capture"))

from test_custom_functions import TRACEABLE, with_backward
from test_native_programs import PROGRAMS
from test_reported_cases import TRAVELLING

import gradwire as gw
from gradwire._objects.walking import tensors_in
from support.compare import bits
from support.models import MODELS
from support.routes import ROUTES, capture, case_of, observe
from support.stored import ramp, with_ramps


def model_case(build, make_input):
    def case():
        model, x = build(), make_input()
        return lambda: model(x), dict(model.named_parameters())

    return case


CASES = {
    **{case.__name__: case for case in TRAVELLING},
    **{name: model_case(*parts) for name, parts in MODELS.items()},
    **{name: case_of(program) for name, program in PROGRAMS.items()},
    **{f"function_{name}": with_backward(backward) for name, backward in TRACEABLE.items()},
}
STEPS = "transformer", "lstm"


def step_of(name, changed=False):
    """It draws no random numbers, since those may differ between versions."""
    build, make_input = MODELS[name]
    model, x = with_ramps(build()).eval(), make_input()
    x = ramp(*x.shape) if x.is_floating_point() else torch.arange(x.numel()).view(x.shape) % 7
    optimizer = torch.optim.AdamW(model.parameters(), 1.001e-3 if changed else 1e-3)
    with gw.record(model, values=True) as record:
        next(tensors_in(model(x))).square().mean().backward()
        optimizer.step()
    return record


def compare_step(path):
    """Whether a record's values are bit-equal to this torch's. Raises if they really differ."""
    found = gw.diff(path, step_of(path.stem))
    assert found.kind in ("equal", "rounding"), found
    assert gw.diff(path, step_of(path.stem, changed=True)).phase == "update"
    return found.kind == "equal"


def write(folder):
    folder = folder / torch.__version__
    folder.mkdir(parents=True, exist_ok=True)
    for name, case in CASES.items():
        for route in ROUTES:
            torch.manual_seed(0)
            forward, leaves = case()
            result, options = capture(route, forward)
            gw.save(result, folder / f"{name}-{route}.gw", names=leaves, **options)
            torch.save(observe(result, leaves)["gradients"], folder / f"{name}-{route}.pt")
    (folder / "steps").mkdir(exist_ok=True)
    for name in STEPS:
        gw.save(step_of(name), folder / "steps" / f"{name}.gw")
    return True


def compare(path):
    """Whether a file's gradients are bit-equal to its writer's. Raises if they are not close."""
    with warnings.catch_warnings(action="ignore"):  # Another build may round differently.
        loaded = gw.load(path)
    actual = observe(loaded, gw.leaves(loaded))["gradients"]
    expected = torch.load(path.with_suffix(".pt"))
    assert actual.keys() == expected.keys()
    pairs = [(actual[name].to_dense(), expected[name].to_dense()) for name in expected]
    for got, wanted in pairs:
        scale = max(wanted.abs().max().item(), 1)
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4 * scale)
    return all(torch.equal(bits(got), bits(wanted)) for got, wanted in pairs)


def read(folder):
    writers, failures = sorted(folder.iterdir()), 0
    for writer in writers:
        equal = []
        for path in sorted(writer.rglob("*.gw")):
            try:
                equal.append((compare_step if path.parent.name == "steps" else compare)(path))
            except Exception:
                failures += 1
                print(f"{path}:\n{traceback.format_exc(limit=0)}")
        print(
            f"written under {writer.name}, read under {torch.__version__}: "
            f"{sum(equal)} bit-equal, {len(equal) - sum(equal)} equal to rounding"
        )
    return bool(writers) and not failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("action", choices=["write", "read"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    sys.exit(0 if {"write": write, "read": read}[arguments.action](arguments.folder) else 1)
