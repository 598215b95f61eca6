"""The held-out accuracy that the three-tier example reaches with each codec."""

import re
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import print_table

EXAMPLE = Path(__file__).parents[1] / "examples" / "three_tiers.py"


def accuracies(codec: str | None) -> dict[str, str]:
    command = [sys.executable, str(EXAMPLE), *(["--codec", codec] if codec else [])]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return dict(re.findall(r"^(.*): ([\d.]+%) correct", output, re.MULTILINE))


def main() -> None:
    results = {codec: accuracies(codec) for codec in (None, "sparse", "int8")}
    rows = [[f"`{codec}`", *found.values()] for codec, found in results.items()]
    print_table("Held-out digits classified correctly", ["Codec", *results[None]], rows)


if __name__ == "__main__":
    main()
