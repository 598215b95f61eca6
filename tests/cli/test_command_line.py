"""What all commands have in common."""

import pytest

from gradwire._cli import COMMANDS, demo, main
from gradwire.errors import GraphError
from support.processes import run_python


def test_help_lists_every_command_without_importing_torch():
    done = run_python("-X", "importtime", "-m", "gradwire", "--help")
    assert all(command in done.stdout for command in COMMANDS)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "gradwire._cli" in imported
    assert "torch" not in imported


@pytest.mark.parametrize("argv", [[], ["unknown"], ["demo", "--batch", "0"]])
def test_wrong_usage_exits_with_2(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "usage: gradwire" in capsys.readouterr().err


@pytest.mark.parametrize("error", [GraphError("the cause"), FileNotFoundError("the cause")])
def test_a_failure_is_one_line_and_exits_with_1(error, monkeypatch, capsys):
    def fail(arguments):
        raise error

    monkeypatch.setattr(demo, "run", fail)
    assert main(["demo"]) == 1
    assert capsys.readouterr().err == "gradwire demo: the cause\n"
