"""PyTorch's own samples of its operators and modules, by all four routes."""

import json
from pathlib import Path

import pytest
import torch

from support.processes import run_python

SURVEY = Path(__file__).with_name("operator_survey.py")
MANUAL = Path(__file__).parents[2] / "docs" / "operators.md"
# torch 2.11 has no single formula for the gradient of `cumprod`: any tensor subclass gets another.
ROUNDED_IF_REMOTE = (
    {"cumprod", "linalg.vander", "masked.cumprod"} if torch.__version__ < "2.13" else set()
)


ROUTES = "worker", "server", "saved", "recorded"


def check(folder, suite, *options, operators):
    """No operator is wrong, crashes or raises a stray error, and the manual lists the others."""
    done = run_python(SURVEY, suite, *options, "--json", folder / "found.json", timeout=3600)
    print(done.stdout)
    shares = []
    for route, findings in json.loads((folder / "found.json").read_text()).items():
        assert len(findings) >= operators, "the survey has lost operators"
        unequal = {name: found for name, found in findings.items() if found["verdict"] != "equal"}
        for name, found in unequal.items():
            assert found["verdict"] in ("refused", "rounding"), f"{name}: {found}"
            assert f"`{name}`" in MANUAL.read_text(), f"the manual does not list {name}: {found}"
        excused = ROUNDED_IF_REMOTE if route in ("worker", "server") else set()
        counted = [x for x in unequal if x not in excused or unequal[x]["verdict"] != "rounding"]
        shares.append(1 - len(counted) / len(findings))
    return min(shares)


def limits_of(suite):
    """A Transformer has dozens of parameters, and each alone in each sample would take hours."""
    return ("--alone", 2) if suite.startswith("modules") else ()


def test_a_few_samples_of_each_operator(tmp_path):
    assert check(tmp_path, "float32", "--samples", 3, "--alone", 1, operators=520) >= 0.99


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("route", ROUTES)
def test_all_samples_of_each_operator(route, tmp_path):
    # A remote tensor is a subclass, for which torch has other formulas for some samples.
    least = 0.98 if route in ("worker", "server") else 0.99
    assert check(tmp_path, "float32", "--route", route, operators=520) >= least


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("suite", "operators"),
    [
        ("float64", 520),
        ("bfloat16", 400),
        ("complex64", 270),
        ("in-place", 120),
        ("on-views", 120),
        ("double-backward", 260),
        ("modules", 100),
    ],
)
@pytest.mark.parametrize("route", ROUTES)
def test_other_dtypes_variants_and_orders(route, suite, operators, tmp_path):
    least = 0.95 if route in ("worker", "server") else 0.97
    assert check(tmp_path, suite, "--route", route, *limits_of(suite), operators=operators) >= least


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("suite", "operators"),
    [("no-grad", 520), ("inference", 520), ("on-views-no-grad", 120), ("modules-inference", 100)],
)
def test_a_worker_without_gradients(suite, operators, tmp_path):
    options = "--route", "worker", *limits_of(suite)
    assert check(tmp_path, suite, *options, operators=operators) >= 0.97
