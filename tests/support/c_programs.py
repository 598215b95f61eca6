"""Builds the C programs in tests/c against the sources, with no Python in them."""

import os
import shlex
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
FLAGS = shlex.split(
    "-std=c11 -O2 -g -ffp-contract=off -D_GNU_SOURCE=1 -Icsrc -Wall -Wextra -Wshadow -Werror"
)


def run_program(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


def build_program(output, source, *arguments, folders=(), compiler=None):
    """Compiles tests/c/`source` with all of each folder of csrc. CC and CFLAGS are honoured."""
    sources = [path for folder in folders for path in (ROOT / "csrc" / folder).glob("*.c")]
    compiler = [compiler] if compiler else shlex.split(os.environ.get("CC", "cc"))
    command = [*compiler, *FLAGS, f"tests/c/{source}", *sources]
    extra = shlex.split(os.environ.get("CFLAGS", ""))
    run_program(*command, *extra, *arguments, "-o", output, "-lm", "-ldl", "-pthread", cwd=ROOT)
    return output
