"""The CUDA pipeline and launcher on host memory, with the kernels compiled for sm_80 and sm_90."""

import ctypes
import warnings

import pytest
import torch

from gradwire._format import devices
from gradwire._format.nvrtc import compile_kernels, find_nvrtc
from support import host_device
from support.c_programs import build_program, run_program
from support.processes import in_fresh_process


def test_the_cases_in_c(tmp_path):
    driver = build_program(tmp_path / "driver.so", "host_driver.c", "-shared", "-fPIC")
    folders = ["base", "kernels", "codecs", "cuda"]
    program = build_program(tmp_path / "cuda", "cuda.c", driver, folders=folders)
    nvrtc = find_nvrtc(torch.version.cuda)
    for capability in 80, 90:
        (tmp_path / f"{capability}.cubin").write_bytes(compile_kernels(nvrtc, capability))
    run_program(program, driver, tmp_path / "80.cubin", tmp_path / "90.cubin")


def test_a_failed_compilation_names_the_architecture_and_the_cause():
    with pytest.raises(RuntimeError, match=r"NVRTC error \d+ for sm_11: .*invalid value"):
        compile_kernels(find_nvrtc(torch.version.cuda), 11)


def check_with_each_kernel_broken(driver):
    """Returns the warning of the first use, with no kernel broken and then with each in turn."""
    devices.DRIVER, devices.current_stream = driver, lambda device: 0
    library, device, said = ctypes.CDLL(driver), host_device.install(), []
    ctypes.c_int.in_dll(library, "host_driver_eager").value = 1
    state = torch.get_rng_state()
    for kernel in range(-1, 10):
        ctypes.c_int.in_dll(library, "host_driver_broken_kernel").value = kernel
        devices._works.pop((device, True), None)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert (devices.find_queue(device, True) is None) == bool(caught)
        said.append(str(caught[0].message) if caught else None)
    assert torch.equal(torch.get_rng_state(), state)
    return said


def test_the_kernels_pass_their_check_and_any_broken_one_fails_it(tmp_path):
    driver = build_program(tmp_path / "driver.so", "host_driver.c", "-shared", "-fPIC")
    healthy, *broken = in_fresh_process(check_with_each_kernel_broken, str(driver))
    assert healthy is None
    assert all("codec kernels do not work" in warning for warning in broken)
