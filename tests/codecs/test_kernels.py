"""Every implementation of the kernels gives the reference's bytes. The cases are in C."""

import platform
from pathlib import Path

import pytest

from support.c_programs import build_program, run_program

FOLDERS = ["base", "kernels"]


def digests_by_table(*command):
    return dict(line.split() for line in run_program(*command).splitlines())


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    program = tmp_path_factory.mktemp("kernels") / "native"
    return digests_by_table(build_program(program, "kernels.c", folders=FOLDERS))


def test_every_table_of_this_processor_matches_the_reference(native):
    features = Path("/proc/cpuinfo").read_text().split()
    assert "scalar" in native
    assert ("avx2" in native) == ("avx2" in features)
    assert ("neon" in native) == (platform.machine() == "aarch64")
    assert len(set(native.values())) == 1


@pytest.mark.emulated
def test_arm_gives_the_same_bytes(native, tmp_path):
    program = build_program(
        tmp_path / "arm", "kernels.c", "-static", folders=FOLDERS, compiler="aarch64-linux-gnu-gcc"
    )
    found = digests_by_table("qemu-aarch64", program)
    assert found == dict.fromkeys(["scalar", "neon", "neon+crc"], native["scalar"])


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("processor", "best"), [("core2duo", "scalar"), ("Nehalem", "sse4.2"), ("Haswell", "avx2")]
)
def test_older_x86_processors_get_what_they_can_run(native, tmp_path, processor, best):
    program = build_program(
        tmp_path / "x86", "kernels.c", "-static", folders=FOLDERS, compiler="x86_64-linux-gnu-gcc"
    )
    found = digests_by_table("qemu-x86_64", "-cpu", processor, program)
    assert list(found)[-1] == best
    assert set(found.values()) == {native["scalar"]}
