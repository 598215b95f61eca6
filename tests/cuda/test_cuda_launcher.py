"""The CUDA pipeline and launcher on host memory, with the kernels compiled for sm_80 and sm_90."""

import os
from pathlib import Path

import torch

from gradwire._format.nvrtc import find_nvrtc
from support.c_programs import build_program, run_program


def test_the_cases_in_c(tmp_path):
    driver = build_program(tmp_path / "driver.so", "host_driver.c", "-shared", "-fPIC")
    folders = ["base", "kernels", "codecs", "cuda"]
    program = build_program(tmp_path / "cuda", "cuda.c", driver, folders=folders)
    nvrtc = find_nvrtc(torch.version.cuda)
    run_program(program, driver, nvrtc, env={**os.environ, "LD_LIBRARY_PATH": Path(nvrtc).parent})
