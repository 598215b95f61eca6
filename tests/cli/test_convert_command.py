"""`gradwire convert`."""

import http
import itertools
import os

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn

import gradwire as gw
from gradwire._checkpoints.convert import Losses, read
from gradwire._cli import main
from support.compare import assert_bit_equal
from support.models import small_network

READERS = {".gw": gw.load, ".pt": torch.load, ".safetensors": safetensors.torch.load_file}


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(["convert", *arguments]) == status
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("legacy", [False, True])
def test_weights_go_round_all_three_formats_with_nothing_lost(convert, legacy):
    weights = dict(small_network().bfloat16().state_dict())
    torch.save(
        small_network().state_dict() | weights, "0.pt", _use_new_zipfile_serialization=not legacy
    )
    names = ["0.pt", "1.gw", "2.safetensors", "3.gw", "4.pt", "5.safetensors", "6.pt"]
    for source, target in itertools.pairwise(names):
        assert convert(source, target, "--strict") == ""
        assert_bit_equal(READERS[os.path.splitext(target)[1]](target), weights)


def test_what_a_target_cannot_hold_is_listed(convert):
    weight = nn.Parameter(torch.randn(2, 3))
    weight.grad = torch.ones(2, 3)
    sparse = torch.eye(2).to_sparse()
    with gw.record() as record:
        doubled = weight * 2
    content = {"w": weight, "same": weight, "h": doubled, "s": sparse, "t": torch.rand(2, 3).t()}
    gw.save(content | {"more": [3, numpy.arange(2)]}, "all.gw", record=record)

    assert convert("all.gw", "all.pt").splitlines() == [
        "all.pt cannot hold .grad: w",
        "all.pt cannot hold backward graphs: h",
        "all.pt cannot hold NumPy's types (written as tensors): more.1",
    ]
    loaded = torch.load("all.pt", weights_only=True)
    assert_bit_equal(loaded, content | {"more": [3, torch.arange(2)]})
    assert loaded["w"] is loaded["same"]

    assert convert("all.pt", "all.safetensors").replace("all.safetensors cannot hold ", "") == (
        "requires_grad: w, same\n"
        "shared memory (each name gets a copy): same\n"
        "sparse layouts (written dense): s\n"
        "strides (written contiguous): t\n"
        "nesting (names are joined with dots): more\n"
        "values that are not tensors: more.0\n"
    )
    expected = content | {"s": torch.eye(2), "more.1": torch.arange(2)}
    assert_bit_equal(safetensors.torch.load_file("all.safetensors"), expected)

    assert "nothing was written" in convert("all.gw", "strict.pt", "--strict", status=1)
    assert not os.path.exists("strict.pt")


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_stage_or_a_checkpoint_becomes_a_state_dict(convert, suffix):
    model, x = small_network(), torch.randn(3, 4)
    model(x).sum().backward()
    gw.save(gw.stage(model, x), "stage.gw")
    gw.save_checkpoint("run.gw", model, torch.optim.Adam(model.parameters()), extra=1)

    assert "cannot hold a stage's programs" in convert("stage.gw", f"stage{suffix}")
    notes = convert("run.gw", f"run{suffix}")
    assert ".grad: 0.weight, 0.bias, 1.weight and 3 more" in notes
    assert "the rest of a checkpoint: optimizer, the random state, extra" in notes
    for name in ("stage", "run"):
        assert_bit_equal(READERS[suffix](name + suffix), model.state_dict())


def test_bad_sources_leave_the_target_alone(convert, tmp_path):
    torch.save(nn.ReLU(), "module.pt")
    torch.save({"a": {"b": torch.ones(1)}, "a.b": torch.ones(1)}, "clash.pt")
    safetensors.torch.save_file({"a": torch.ones(99)}, "whole.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "whole.safetensors").read_bytes()[:-9])
    (tmp_path / "cut.pt").write_bytes((tmp_path / "clash.pt").read_bytes()[:200])
    (tmp_path / "text.gw").write_text("nothing of the kind" * 9)
    (tmp_path / "old").write_text("old")
    for source, target_format, message in [
        ("module.pt", "gradwire", "reading it would run code"),
        ("clash.pt", "safetensors", "both be named 'a.b'"),
        ("clash.pt", "torch", "a torch file already"),
        ("cut.safetensors", "gradwire", "not a valid safetensors file"),
        ("cut.pt", "gradwire", "not a valid torch.save file"),
        ("text.gw", "torch", "not a gradwire"),
        ("absent.gw", "torch", "No such file"),
    ]:
        assert message in convert(source, "old", "--to", target_format, status=1)
    assert (tmp_path / "old").read_text() == "old"
    for arguments in (["clash.pt", "clash.txt"], ["clash.pt", "clash.pt", "--to", "gradwire"]):
        with pytest.raises(SystemExit, match="2"):
            convert(*arguments)


def test_an_enum_is_converted_to_its_value_and_named(tmp_path):
    gw.save({"method": http.HTTPMethod.GET}, tmp_path / "in.gw")
    losses = Losses()
    assert type(read(tmp_path / "in.gw", losses, None)[1]["method"]) is str
    assert losses.lines() == ["the class: http.HTTPMethod"]
