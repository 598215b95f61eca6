"""gradwire on an emulated Arm machine, with Debian's Python and PyPI's torch for aarch64.

Those take 5 GB in build/arm, and are kept for the next run. On Debian, this needs:
apt-get install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross mmdebstrap
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire as gw
from support.links import serving
from support.workers import TOKEN, WorkerProcess

pytestmark = [pytest.mark.emulated, pytest.mark.timeout(3600)]

ROOT = Path(__file__).parents[2]
ARM = ROOT / "build" / "arm"
PACKAGES = "python3,libpython3-dev,libstdc++6,libgomp1"
NEOVERSE_N1 = """processor\t: {}
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0c
CPU revision\t: 1

"""


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def describe_processor(system):
    """torch's BLAS crashes if it finds the host's files here. qemu prefers those under `system`."""
    for number in range(os.cpu_count()):
        folder = system / f"sys/devices/system/cpu/cpu{number}/regs/identification"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "midr_el1").write_text("0x00000000414fd0c1\n")
    (system / "proc").mkdir(exist_ok=True)
    (system / "proc/cpuinfo").write_text("".join(map(NEOVERSE_N1.format, range(os.cpu_count()))))


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A script that runs the Arm interpreter, and that is its `sys.executable` too."""
    system, libraries, own = ARM / "root", ARM / "site", tmp_path_factory.mktemp("arm")
    ARM.mkdir(parents=True, exist_ok=True)
    if not system.exists():
        options = "--variant=extract", "--architectures=arm64", f"--include={PACKAGES}"
        run("mmdebstrap", *options, "bookworm", system)
    describe_processor(system)
    if not libraries.exists():
        platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 29)]
        options = "--only-binary=:all:", "--python-version=3.11", "--platform=manylinux2014_aarch64"
        wanted = f"torch=={torch.__version__.partition('+')[0]}", "numpy", "tqdm"
        run(sys.executable, "-m", "pip", "install", "-t", libraries, *options, *platforms, *wanted)
    shutil.copytree(ROOT / "python", own, ignore=shutil.ignore_patterns("*.so"), dirs_exist_ok=True)
    run(
        "aarch64-linux-gnu-gcc",
        *["-shared", "-fPIC", "-std=c11", "-O2", "-ffp-contract=off", "-fvisibility=hidden"],
        *["-DPy_LIMITED_API=0x030B0000", "-D_GNU_SOURCE=1", f"-I{ROOT}/csrc"],
        *[f"-I{system}/usr/include/python3.11", "-idirafter", system / "usr" / "include"],
        *(ROOT / "csrc").rglob("*.c"),
        *["-ldl", "-lm", "-o", own / "gradwire" / "_C.abi3.so"],
    )
    script = own / "python"
    command = [
        *["env", "-u", "PYTHONDONTWRITEBYTECODE", f"PYTHONHOME={system}/usr"],
        f"PYTHONPATH={own}:{libraries}:{ROOT}/tests",
        *["qemu-aarch64", "-cpu", "neoverse-n1", "-L", system, "-0", script],
        system / "usr" / "bin" / "python3.11",
    ]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o755)
    return script


CLIENT = """
import platform, sys, torch, gradwire as gw
from torch import nn

assert platform.machine() == "aarch64"
server, worker, token, path = sys.argv[1:]
state, x = gw.load(path)


def build():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 2))


def train(model):
    model.load_state_dict(state)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return {name: each.cpu() for name, each in model.state_dict().items()}


expected, served, offloaded = train(build()), build(), build()
served[2] = gw.Remote(server, token=token)
torch.testing.assert_close(train(served), expected)
with gw.offload(offloaded[1:3], worker, token=token):
    torch.testing.assert_close(train(offloaded), expected)
"""


def test_an_arm_client_trains_with_an_x86_server_and_worker(python, tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 2))
    gw.save((model.state_dict(), torch.randn(6, 4)), path := tmp_path / "start.gw")
    with (
        serving(nn.Linear(8, 8), trainable=True, token=TOKEN, timeout=600) as server,
        WorkerProcess(timeout=600) as worker,
    ):
        run(python, "-c", CLIENT, server, worker.address, TOKEN, path)


def test_the_demo_runs(python):
    run(python, "-m", "gradwire", "demo", "--batch", "1")
