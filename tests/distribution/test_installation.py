"""Each way to install gives a `gradwire demo` that runs outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, in an environment that has no torch."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The bin folder of a new environment that holds torch and nothing else, not even NumPy."""
    folder = tmp_path_factory.mktemp("venv")
    torch_pin = next(
        line for line in (ROOT / "requirements/run.txt").read_text().split() if "torch==" in line
    )
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    run(folder / "bin/pip", "install", torch_pin, cwd=folder)
    yield folder / "bin"
    shutil.rmtree(folder)


def test_the_wheel_is_one_typed_abi3_extension(wheel):
    assert "-cp311-abi3-" in wheel.name
    names = zipfile.ZipFile(wheel).namelist()
    assert [name for name in names if name.endswith(".so")] == ["gradwire/_C.abi3.so"]
    assert {"gradwire/py.typed", "gradwire/_C.pyi"} <= set(names)
    run(sys.executable, "-m", "abi3audit", "--strict", wheel, cwd=wheel.parent)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_demo_runs(source, programs, request, tmp_path):
    package = request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(programs / "pip", "uninstall", "--yes", "gradwire", cwd=tmp_path)
    run(programs / "pip", "install", package, cwd=tmp_path)
    assert run(programs / "gradwire", "demo", cwd=tmp_path).count("are bit-equal") == 2
