"""`gradwire plan` and `gradwire split`, on a factory in the current folder."""

import json
import shlex
import sys

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._cli import main

FACTORIES = """
import torch
from torch import nn

def plain():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4096, 64), nn.Dropout(), nn.Linear(64, 512), nn.Linear(512, 8),
        nn.Linear(8, 2048), nn.Linear(2048, 512), nn.Linear(512, 10),
    )

def with_example():
    return plain(), (torch.ones(8, 4096),)

class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 2)

    def forward(self, tokens, scale, use_cache=True):
        assert not use_cache
        return self.head(self.embed(tokens) * scale)
"""
HARDWARE = "--flops 1e7 4e7 1e12 --mbit 1 0.1"


@pytest.fixture
def factories(tmp_path, monkeypatch):
    (tmp_path / "my_factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("my_factories")
    del sys.modules["my_factories"]


@pytest.fixture
def command(factories, capsys):
    def run(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("source", ["plain --input 8x4096", "with_example"])
def test_plan_prints_what_the_function_finds(command, factories, tmp_path, source):
    model, x = factories.with_example()
    plan = gw.plan(model.eval(), x, flops=[1e7, 4e7, 1e12], mbit=[1, 0.1], latency_ms=5)
    line = f"plan my_factories:{source} {HARDWARE} --latency-ms 5"
    assert command(f"{line} --plot Plan.PNG") == (0, f"{plan}\n", "")
    assert (tmp_path / "Plan.PNG").read_bytes().startswith(b"\x89PNG")
    assert json.loads(command(f"{line} --json")[1]) == plan.to_dict()


def test_split_writes_the_planned_stages_and_replaces_none(command, factories, tmp_path):
    line = f"split my_factories:with_example {HARDWARE} -o 'my stages'"
    status, printed, _ = command(line)
    assert status == 0
    files = sorted((tmp_path / "my stages").iterdir())
    assert [file.name for file in files] == ["tier0.gw", "tier1.gw", "tier2.gw"]
    x = torch.randn(3, 4096)
    assert torch.equal(nn.Sequential(*map(gw.load, files))(x), factories.plain().eval()(x))
    assert [shlex.split(each) for each in printed.splitlines()[-2:]] == [
        ["gradwire", "serve", "my stages/tier2.gw", "127.0.0.1:7002"],
        ["gradwire", "serve", "my stages/tier1.gw", "127.0.0.1:7001", "--next", "127.0.0.1:7002"],
    ]
    before = [file.read_bytes() for file in files]
    status, _, error = command(line)
    assert (status, "tier0.gw is there already" in error) == (1, True)
    assert [file.read_bytes() for file in files] == before


def test_a_tier_that_runs_nothing_gets_no_file(command, tmp_path):
    assert command("split my_factories:with_example --flops 1 1 1e12 --mbit 1000")[0] == 0
    assert [file.name for file in tmp_path.glob("*.gw")] == ["tier2.gw"]


def test_split_by_name_with_keywords_free_sizes_and_a_key(command, monkeypatch):
    monkeypatch.setenv("GRADWIRE_KEY", "secret")
    inputs = "--input 2x5:int64 --input scale=2,5,1 --input use_cache=False"
    assert (
        command(f"split my_factories:Tokens {inputs} --after embed --free 0 1 --training")[0] == 0
    )
    front, back = (gw.load(f"tier{tier}.gw", key="secret") for tier in (0, 1))
    assert front.training
    assert back(
        front(torch.ones(3, 7).long(), scale=torch.ones(3, 7, 1), use_cache=False)
    ).shape == (3, 7, 2)


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        (f"plan my_factories:plain {HARDWARE}", 1, "gives no example"),
        (f"plan my_factories:plain --input 8x7 {HARDWARE}", 1, "fails on that --input"),
        (f"plan my_factories:plain --input 8x4096:fp32 {HARDWARE}", 1, "no dtype 'fp32'"),
        (f"plan my_factories:plain --input eight {HARDWARE}", 2, "is not like"),
        (f"plan my_factories:absent {HARDWARE}", 1, "cannot be imported"),
        (f"plan my_factories.py {HARDWARE}", 1, "not of the form"),
        (f"plan my_factories:with_example {HARDWARE} --plot plan.txt", 2, "ends in none"),
        ("plan my_factories:with_example --flops 1 --mbit 1", 2, "--flops needs a number"),
        ("plan my_factories:with_example --flops 1 2 --mbit 0", 2, "--mbit cannot be 0"),
        ("split my_factories:with_example", 2, "give --after, or"),
        (f"split my_factories:with_example --after 0 {HARDWARE}", 2, "would be ignored"),
        ("split my_factories:with_example --after absent", 1, "no submodule 'absent'"),
        ("split my_factories:with_example --after 0 -o my_factories.py", 1, "File exists"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(command, tmp_path, line, status, words):
    found, _, error = command(line)
    assert (found, words in error) == (status, True), error
    assert list(tmp_path.glob("*.gw")) == []


def test_version(command):
    from importlib.metadata import version

    assert command("--version") == (0, f"gradwire {version('gradwire')}\n", "")
