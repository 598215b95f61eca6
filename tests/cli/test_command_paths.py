"""Every command treats paths and factories alike."""

import io
import sys

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._cli import main
from gradwire._cli.factories import call_factory

PLAN = ["--flops", "1e9", "1e10", "--mbit", "50"]
FACTORY = """
import dataclasses, torch, neighbour

@dataclasses.dataclass
class Settings:
    width: "int" = neighbour.WIDTH

def make():
    layers = [torch.nn.Linear(Settings().width, 3), torch.nn.Linear(3, 2)]
    return torch.nn.Sequential(*layers), (torch.ones(2, 5),)

assert __name__ != "__main__"
"""


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs in another folder than the home folder, which is `tmp_path`."""
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("GRADWIRE_KEY", raising=False)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "neighbour.py").write_text("WIDTH = 5")
    (tmp_path / "my net.py").write_text(FACTORY)

    def run(*arguments, status=0):
        assert main(arguments) == status
        return "".join(capsys.readouterr())

    return run


def test_a_tilde_is_the_home_folder(command, tmp_path):
    gw.save({"y": nn.Linear(2, 2)(torch.ones(2))}, "~/a.gw")
    command("inspect", "~/a.gw")
    command("verify", "~/a.gw")
    command("graph", "~/a.gw", "--output=~/a.dot")
    command("convert", "~/a.gw", "~/a.pt")
    command("split", "~/my net.py:make", "--after", "0", "--free", "-o", "~/stages")
    assert all((tmp_path / name).exists() for name in ("a.dot", "a.pt", "stages/tier1.gw"))
    for source in "~/stages/tier1.gw", "~/my net.py:make":
        said = command("serve", source, "127.0.0.1:0", "--certificate", "~/no.pem", status=1)
        assert f"{tmp_path}/no.pem cannot be used for TLS" in said
    said = command("worker", "unix:w", "--certificate", "~/no.pem", status=1)
    assert f"{tmp_path}/no.pem" in said
    assert "~nobody-of-that-name" in command("verify", "~nobody-of-that-name/a.gw", status=1)


@pytest.mark.parametrize("name", ["net.py", "random.py", "réseau.v2.py"])
def test_a_factory_may_be_in_a_file_of_any_name(command, tmp_path, name):
    (tmp_path / name).write_text(FACTORY)
    model, example = call_factory(f"../{name}:make")
    assert model(*example.args).shape == (2, 2)
    assert hasattr(sys.modules["random"], "shuffle")
    assert "has no attribute 'lost'" in command("plan", f"../{name}:lost", *PLAN, status=1)
    assert "no.py" in command("plan", "no.py:make", *PLAN, status=1)


def test_names_that_the_terminal_cannot_encode_are_escaped(command, monkeypatch):
    model = nn.Sequential()
    model.add_module("层", nn.Linear(2, 2))
    with gw.record(model):
        y = model(torch.ones(2))
    gw.save({"é": y}, "é.gw", model=model)
    for name, expected in ("verify", rb"\xe9.gw"), ("inspect", rb"\xe9"), ("graph", rb"\u5c42"):
        terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
        monkeypatch.setattr(sys, "stdout", terminal)
        assert main([name, "é.gw"]) == 0
        assert expected in terminal.buffer.getvalue()


def test_an_error_names_the_path_and_no_temporary_file(command):
    gw.save({"y": torch.ones(2, requires_grad=True).exp()}, "a.gw")
    factory = "~/my net.py:make"
    for arguments in (
        ["convert", "a.gw", "no/b.pt"],
        ["graph", "a.gw", "-o", "no/b.txt"],
        ["serve", factory, "127.0.0.1:0", "--save", "no/b.gw"],
        ["serve", factory, "127.0.0.1:0", "--checkpoint", "no/b.gw"],
    ):
        assert command(*arguments, status=1).endswith(f"directory: '{arguments[-1]}'\n")


@pytest.mark.parametrize("text", [b"", b'{"weight_map": {"a": ', b"<html>", b"\xff\x00\xfe"])
def test_an_index_that_is_no_json_is_called_that(command, tmp_path, text):
    (tmp_path / "model.safetensors.index.json").write_bytes(text)
    for source in "~", "~/model.safetensors.index.json":
        assert "index.json is not valid JSON" in command("convert", source, "b.gw", status=1)
