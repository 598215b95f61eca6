"""The notebooks run at small sizes, and results find their place in the docs. Nothing is timed."""

import json
import os
import sys
from pathlib import Path

import pytest

from support.processes import in_fresh_process

FOLDER = Path(__file__).parents[1] / "benchmarks"
sys.path.append(str(FOLDER.parent))

from benchmarks.__main__ import with_results  # noqa: E402


def run_notebook(path):
    """Runs the code cells in order, and returns how many plots they drew."""
    from matplotlib.figure import Figure

    os.chdir(path.parent)
    os.environ["GRADWIRE_BENCHMARK_SMALL"] = "1"
    figures, create = [], Figure.__init__
    Figure.__init__ = lambda self, **options: figures.append(self) or create(self, **options)
    names = {}
    for cell in json.loads(path.read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(line for line in cell["source"] if not line.startswith("%")), names)
    return len(figures)


@pytest.mark.parametrize("name", ["serialization", "graph_transfer", "split_training"])
def test_a_notebook_runs(name):
    assert in_fresh_process(run_notebook, FOLDER / f"{name}.ipynb") >= 2


def test_results_replace_only_their_own_section():
    page = "# A\n<!-- a -->\nold\n<!-- /a -->\nprose\n<!-- b -->\nkept\n<!-- /b -->\n"
    assert with_results(page, "a", "new") == page.replace("\nold\n", "\n\nnew\n\n")
    assert with_results(page, "c", "new").startswith(f"{page}\n## C\n\n<!-- c -->\n\nnew\n")
