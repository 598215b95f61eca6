"""Notebooks and benchmarks run at small sizes, and results find their place in the docs."""

import json
import os
import socket
import sys
import time
from pathlib import Path

import pytest

from support.processes import in_fresh_process, run_python

FOLDER = Path(__file__).parents[1] / "benchmarks"
sys.path.append(str(FOLDER.parent))

from benchmarks.__main__ import with_results  # noqa: E402
from benchmarks.relays import Delay  # noqa: E402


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


@pytest.mark.parametrize("name", ["serialization", "graph_transfer", "split_training", "diff"])
def test_a_notebook_runs(name):
    assert in_fresh_process(run_notebook, FOLDER / f"{name}.ipynb") >= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("round_trips", "steps=1, rounds=1"),
        ("micro_batches", "steps=1, rounds=1"),
        ("far_optimizer", "tokens=4, rounds=1, n_layer=2, n_embd=24"),
        ("clients", "many=3, steps=6, rounds=1"),
        ("parallel_clients", "clients=2, front_seconds=0.001, rounds=1"),
        ("one_host", "size=1 << 20, rounds=1"),
        ("diff", "small=True, faults=2, harmless=2, rounds=1"),
        ("checkpoints", "width=8, rounds=1"),
        ("store", "count=20, messages=2, rounds=1"),
        ("remote_ops", "layers=1, rounds=1, with_rgpu=False"),
        ("loading", "width=64, layers=1, rounds=1"),
    ],
)
def test_a_benchmark_runs(name, sizes):
    program = f"from benchmarks.{name} import main; main({sizes})"
    assert "| --- |" in run_python("-c", program, cwd=FOLDER.parent).stdout


def test_a_delay_holds_bytes_in_both_directions():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        relay = Delay("{}:{}".format(*listener.getsockname()), round_trip=0.1)
        host, _, port = relay.address.rpartition(":")
        with socket.create_connection((host, port), 30) as near, listener.accept()[0] as far:
            for source, target in [(near, far), (far, near)]:
                start = time.perf_counter()
                source.sendall(b"x")
                assert target.recv(1) == b"x"
                assert time.perf_counter() - start >= 0.05


def test_results_replace_only_their_own_section():
    page = "# A\n<!-- a -->\nold\n<!-- /a -->\nprose\n<!-- b -->\nkept\n<!-- /b -->\n"
    assert with_results(page, "a", "new") == page.replace("\nold\n", "\n\nnew\n\n")
    assert with_results(page, "c", "new").startswith(f"{page}\n## C\n\n<!-- c -->\n\nnew\n")
