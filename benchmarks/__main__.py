"""Runs benchmarks, each in a process of its own with one thread, and prints their tables."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import PLOTS_VARIABLE, describe_machine

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "benchmarks.md"
PLOTS = ROOT / "docs" / "plots"


def available() -> list[str]:
    scripts = (ROOT / "benchmarks").glob("[a-z]*.py")
    return sorted(path.stem for path in scripts if '"__main__"' in path.read_text())


def run(name: str, plots: bool) -> str:
    """Shows the benchmark's output as it comes, and returns it."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    if plots:
        PLOTS.mkdir(exist_ok=True)
        environment[PLOTS_VARIABLE] = str(PLOTS)
    command = [sys.executable, "-m", f"benchmarks.{name}"]
    lines = []
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode != 0:
        raise SystemExit(f"the {name} benchmark failed")
    return "".join(lines).strip()


def with_results(page: str, name: str, results: str) -> str:
    """Replaces what stands between the benchmark's markers. Without markers, it gets a section."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    if start not in page:
        page += f"\n## {name.replace('_', ' ').capitalize()}\n\n{start}{end}\n"
    return f"{page[: page.index(start)]}{start}\n\n{results}\n\n{page[page.index(end) :]}"


def main() -> None:
    choices = available()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(choices)} (default: all)")
    parser.add_argument("--write", action="store_true", help="update the docs' tables and plots")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(choices):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")
    machine = describe_machine()
    print(machine, flush=True)
    for name in arguments.names or choices:
        results = run(name, plots=arguments.write)
        if arguments.write:
            PAGE.write_text(with_results(PAGE.read_text(), name, f"*{machine}*\n\n{results}"))


if __name__ == "__main__":
    main()
