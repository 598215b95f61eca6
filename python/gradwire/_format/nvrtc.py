"""Compiles the codecs' kernels with NVRTC, which torch's CUDA builds install as a library."""

import ctypes
import importlib.util
import re
from pathlib import Path

from gradwire import _C

# NVRTC has no standard headers. The functions that the kernels use of them are built in.
_PRELUDE = """
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
#define _Static_assert static_assert
"""
_LANGUAGE = "--std=c++17", "--device-as-default-execution-space"
# With these, the GPU's arithmetic is the host's, to the bit.
_ARITHMETIC = "--fmad=false", "--ftz=false", "--prec-div=true"


def find_nvrtc(cuda_version: str | None) -> str:
    """NVRTC's path in NVIDIA's wheel for that CUDA version, or else its name for `dlopen`."""
    major = cuda_version.partition(".")[0] if cuda_version else "[0-9]*"
    package = importlib.util.find_spec("nvidia")
    for folder in (package and package.submodule_search_locations) or ():
        for library in sorted(Path(folder).glob(f"*/lib/libnvrtc.so.{major}")):
            # NVRTC opens this by name when it compiles, and does not look in its own folder.
            for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return str(library)
    return f"libnvrtc.so.{major}" if cuda_version else "libnvrtc.so"


def _fetch(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    """A compiled program's "CUBIN" or "ProgramLog", or no bytes if it has none."""
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    return buffer.raw if size.value and nvrtc[f"nvrtcGet{what}"](program, buffer) == 0 else b""


def compile_kernels(library: str, capability: int) -> bytes:
    """Machine code for a compute capability such as 90. An older driver would refuse PTX."""
    nvrtc, program = ctypes.CDLL(library), ctypes.c_void_p()
    # The source already holds each header that it includes.
    source = _PRELUDE + re.sub(r"#include .*|#pragma once", "", _C.KERNEL_SOURCE)
    if code := nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), None, 0, None, None
    ):
        raise RuntimeError(f"NVRTC error {code} in creating a program")
    options = [each.encode() for each in (f"-arch=sm_{capability}", *_LANGUAGE, *_ARITHMETIC)]
    try:
        array = (ctypes.c_char_p * len(options))(*options)
        code = nvrtc.nvrtcCompileProgram(program, len(options), array)
        if code or not (image := _fetch(nvrtc, program, "CUBIN")):
            log = _fetch(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"NVRTC error {code} for sm_{capability}: {log}")
        return image
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
