"""The examples, run by their own commands. `make test-examples` installs what they need."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import run_python

pytestmark = pytest.mark.examples

EXAMPLES = Path(__file__).parents[2] / "examples"


def losses_in(text):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", text)]


def test_alexnet():
    losses = losses_in(run_python(EXAMPLES / "alexnet_split.py", "--steps", 4).stdout)
    assert len(losses) == 4
    assert losses[-1] < losses[0]


def test_three_tiers():
    done = run_python(EXAMPLES / "three_tiers.py", "--epochs", 8, timeout=280)
    accuracies = [float(each) for each in re.findall(r"([\d.]+)% correct", done.stdout)]
    assert len(accuracies) == 4
    assert min(accuracies) > 85
    assert "100%" in done.stderr


def test_pipeline():
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = run_python(*torchrun.split(), EXAMPLES / "pipeline.py", env=environment)
    losses = losses_in(done.stdout)
    assert losses[-1] < losses[0] / 4


def test_ray(tmp_path):
    """Ray looks for a cloud's metadata service unless it finds a cluster's configuration, and for
    a routable address unless told to stay on loopback. A namespace makes sure of both."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    done = subprocess.run(
        [*isolated, sys.executable, EXAMPLES / "ray_task.py"],
        env={**os.environ, **settings, "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert "bit-equal to one process's: True" in done.stdout, done.stderr


def test_offloaded_chat(tmp_path):
    done = run_python(
        EXAMPLES / "offloaded_chat.py", "--save", tmp_path, stdin=subprocess.DEVNULL, timeout=280
    )
    before, after = done.stdout.split("After:")
    assert "Wiry" in after
    assert "Wiry" not in before
    assert (tmp_path / "adapter_model.safetensors").exists()
