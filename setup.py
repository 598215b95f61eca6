"""Builds the one extension module. It needs a C11 compiler and no torch."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup


def sources(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("csrc").rglob(pattern))


if sysconfig.get_config_var("Py_GIL_DISABLED"):
    raise SystemExit("gradwire does not support free-threaded Python; use a build with the GIL")

setup(
    ext_modules=[
        Extension(
            "gradwire._C",
            sources=sources("*.c"),
            depends=sources("*.h") + sources("*.cu"),
            include_dirs=["csrc"],
            define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", "1")],
            extra_compile_args=["-std=c11", "-O2", "-ffp-contract=off", "-fvisibility=hidden"],
            libraries=["dl", "m"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
