"""Finds NVRTC, the CUDA compiler that torch's CUDA builds install as a library."""

import ctypes
import importlib.util
from pathlib import Path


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
