"""Runs benchmarks, each in a process of its own, and prints their tables as Markdown."""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import describe_machine

FOLDER = Path(__file__).parent


def main() -> None:
    scripts = [path for path in FOLDER.glob("[a-z]*.py") if '"__main__"' in path.read_text()]
    available = sorted(path.stem for path in scripts)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(available)} (default: all)")
    names = parser.parse_args().names or available
    if unknown := set(names) - set(available):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")
    print(describe_machine(), flush=True)
    for name in names:
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], cwd=FOLDER.parent, check=True)


if __name__ == "__main__":
    main()
