"""`gradwire convert`."""

import argparse
import collections
import datetime
import http
import itertools
import json
import os
import pathlib
import struct

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn

import gradwire as gw
from gradwire._checkpoints.convert import Losses, find, read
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
    assert type(read(find(tmp_path / "in.gw"), losses, None)[1]["method"]) is str
    assert losses.lines() == ["the class: http.HTTPMethod"]


def test_a_state_dict_keeps_its_metadata_in_every_format(convert):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.utils.spectral_norm(nn.Linear(4, 4)))
    state = model.state_dict()
    torch.save(state, "0.pt")
    for source, target in itertools.pairwise(["0.pt", "1.gw", "2.pt", "3.safetensors", "4.pt"]):
        assert convert(source, target, "--strict") == ""
    gw.save({"run": state}, "nested.gw")
    convert("nested.gw", "nested.pt", "--strict")
    gw.save_checkpoint("run.gw", model)
    convert("run.gw", "run.pt")
    states = [torch.load(name) for name in ("2.pt", "4.pt", "run.pt")]
    for each in [*states, torch.load("nested.pt")["run"], gw.load("1.gw")]:
        assert each._metadata == state._metadata
    assert "_metadata: run" in convert("nested.gw", "nested.safetensors")


@pytest.mark.parametrize("name", ["A.PT", "last.ckpt", "best.pth.tar", "v1.5.Pth.TAR", "a.b.Bin"])
def test_suffixes_of_torch_save(convert, name):
    gw.save({"w": torch.ones(2)}, "in.gw")
    convert("in.gw", name)
    convert(name, "OUT.SafeTensors")
    assert_bit_equal(torch.load(name), safetensors.torch.load_file("OUT.SafeTensors"))


def test_a_source_is_known_by_its_content_whatever_its_name(convert):
    torch.save({"w": torch.ones(2)}, "wrong.safetensors")
    convert("wrong.safetensors", "out.gw")
    assert_bit_equal(gw.load("out.gw"), {"w": torch.ones(2)})


def save_shards(folder, suffix, index):
    state = small_network().state_dict()
    folder.mkdir()
    places = {
        name: f"model-0000{number % 2 + 1}-of-00002{suffix}" for number, name in enumerate(state)
    }
    for shard in set(places.values()):
        part = {name: state[name] for name in state if places[name] == shard}
        (torch.save if suffix == ".bin" else safetensors.torch.save_file)(part, folder / shard)
    if index:
        (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    torch.save({"state": {}}, folder / "optimizer.pt")
    (folder / "config.json").write_text("{}")
    return dict(state)


@pytest.mark.parametrize(
    ("suffix", "index"),
    [
        (".safetensors", "model.safetensors.index.json"),
        (".safetensors", "model.safetensors.index.fp16.json"),
        (".bin", "pytorch_model.bin.index.json"),
        (".safetensors", None),
    ],
)
def test_shards_are_joined(convert, tmp_path, suffix, index):
    state = save_shards(tmp_path / "hub", suffix, index)
    for source in ["hub", f"hub/{index}"] if index else ["hub"]:
        for target, reader in READERS.items():
            assert convert(source, f"out{target}", "--strict") == ""
            assert_bit_equal(dict(reader(f"out{target}")), state)
    shard = f"hub/model-00002-of-00002{suffix}"
    with pytest.raises(SystemExit, match="2"):
        convert("hub", shard)
    os.remove(shard)
    message = f"missing: {shard[4:]}" if index else "1 of 2 shards"
    assert message in convert("hub", "cut.gw", status=1)


def test_a_series_of_shards_with_a_wrong_number_is_not_complete(convert, tmp_path):
    save_shards(tmp_path / "hub", ".bin", None)
    os.rename("hub/model-00002-of-00002.bin", "hub/model-00007-of-00002.bin")
    assert "numbers are not 1 to 2" in convert("hub", "out.gw", status=1)


def test_folders_and_indexes_that_do_not_say_what_to_read(convert, tmp_path):
    save_shards(tmp_path / "hub", ".bin", None)
    assert "try one of its folders: hub" in convert(".", "out.gw", status=1)
    for places, message in [
        ({"absent": "model-00001-of-00002.bin"}, "their shards lack: absent"),
        ({"w": "../other.bin"}, "outside its folder"),
        ([], "not an index of shards"),
    ]:
        (tmp_path / "hub/a.json").write_text(json.dumps({"weight_map": places}))
        assert message in convert("hub/a.json", "out.gw", status=1)
    torch.save({}, "a.pt")
    torch.save({}, "b.ckpt")
    assert "name one: a.pt, b.ckpt" in convert(".", "out.gw", status=1)
    safetensors.torch.save_file({"w": torch.ones(1)}, "model.safetensors")
    convert(".", "out.gw")
    assert list(gw.load("out.gw")) == ["w"]


class Settings(dict):
    pass


class Explosive:
    def __reduce__(self):
        return open, ("ran", "w")


class Tracker:
    best = 0


@pytest.mark.parametrize("legacy", [False, True])
def test_a_trainers_settings_do_not_stop_its_file(convert, legacy):
    plain = {
        "args": argparse.Namespace(lr=0.1, data=pathlib.Path("a/b"), sizes=range(3), none=b""),
        "best": numpy.float64(0.5),
        "when": datetime.datetime(2020, 1, 2, 3),
        "version": torch.__version__,
    }
    history = numpy.arange(6, dtype=">f4").reshape(2, 3).T
    more = {"hparams": Settings(depth=2), "log": collections.defaultdict(list, loss=[1.0])}
    more["window"] = [1, 2]
    run = {"state_dict": small_network().state_dict(), "history": history, **plain, **more}
    run["window"] = collections.deque(more["window"], 5)
    run["scale"] = nn.Parameter(torch.ones(1))
    run["scale"].tracker = Tracker()
    torch.save(run, "last.ckpt", _use_new_zipfile_serialization=not legacy)

    assert "Settings (written as a dict): hparams" in convert("last.ckpt", "last.gw")
    loaded = gw.load("last.gw")
    assert {name: loaded[name] for name in plain | more} == plain | more
    assert numpy.array_equal(loaded["history"], history)
    assert_bit_equal(loaded["state_dict"], run["state_dict"])
    assert "attribute with a" in convert("last.ckpt", "scale.pt", "--select", "scale")
    convert("last.gw", "again.pt")
    assert torch.load("again.pt")["args"]["data"] == "a/b"


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (Tracker(), "Tracker at other.0"),
        (argparse.Namespace(act=nn.ReLU), "activation.ReLU at other.0.act"),
        (numpy.array([None]), "numpy.dtype at other.0"),
        (Explosive(), "io.open at other.0"),
    ],
)
def test_a_class_that_stops_a_file_is_named_and_can_be_passed_by(convert, value, named):
    state = small_network().state_dict()
    torch.save({"state_dict": state, "other": [value]}, "last.ckpt")
    error = convert("last.ckpt", "out.gw", status=1)
    assert named in error
    assert "--select: state_dict." in error
    assert convert("last.ckpt", "out.pt", "--select", "state_dict", "--strict") == ""
    assert_bit_equal(torch.load("out.pt"), state)
    assert not os.path.exists("ran")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_files_that_only_code_can_read_say_why(convert, tmp_path):
    torch.save(nn.Linear(2, 2), "module.pt")
    torch.save({"f": os.getcwd}, "blocked.pt")
    torch.save({"w": torch.ones(9)}, "five.pt", pickle_protocol=5)
    torch.jit.script(nn.Linear(2, 2)).save("script.pt")
    (tmp_path / "lfs.bin").write_text("version https://git-lfs.github.com/spec/v1")
    for source, message in [
        ("module.pt", "holds a torch.nn.modules.linear.Linear,"),
        ("blocked.pt", "posix.getcwd"),
        ("five.pt", "pickle protocol 4 or 5"),
        ("script.pt", "is TorchScript"),
        ("lfs.bin", "git lfs pull"),
    ]:
        assert message in convert(source, "out.gw", status=1)


def test_select_follows_dots_into_entries_and_names(convert):
    inner = small_network()
    outer = nn.ModuleDict({"model": inner, "model_ema": small_network()})
    torch.save({"epoch": 3, "runs": [{"state_dict": outer.state_dict()}]}, "last.ckpt")
    convert("last.ckpt", "out.pt", "--select", "runs.0.state_dict.model", "--strict")
    assert_bit_equal(torch.load("out.pt"), inner.state_dict())
    assert torch.load("out.pt")._metadata == inner.state_dict()._metadata
    error = convert("last.ckpt", "out.gw", "--select", "model", status=1)
    assert "no entry 'model'; it has epoch, runs" in error

    gw.save_checkpoint("run.gw", outer, state={"ema": inner}, extra={"step": 2})
    convert("run.gw", "ema.gw", "--select", "state.ema")
    assert_bit_equal(gw.load("ema.gw"), inner.state_dict())
    convert("run.gw", "extra.pt", "--select", "extra")
    assert torch.load("extra.pt") == {"step": 2}


def test_weights_that_a_checkpoint_left_out_are_named(convert):
    gw.save_checkpoint("run.gw", nn.Linear(2, 2))
    checkpoint = gw.load("run.gw") | {"version": 2}
    model = checkpoint["members"]["model"]
    del model["state_dict"]["weight"]
    model["digests"] = {"weight": bytes(32)}
    gw.save(checkpoint, "part.gw")
    for options in ([], ["--select", "model"]):
        error = convert("part.gw", "out.pt", "--strict", *options, status=1)
        assert "missing from the checkpoint, which has only their digests: weight" in error
    gw.save(checkpoint | {"version": 99}, "newer.gw")
    assert "upgrade gradwire" in convert("newer.gw", "out.pt", status=1)


def save_foreign(kind, path):
    weights = {"w": torch.ones(2)}
    if kind == "index":
        path.write_text(json.dumps({"metadata": {}, "weight_map": {"w": "a.bin"}}, indent=2))
    elif kind.startswith("safetensors"):
        header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}})
        header = header.ljust(0x280 if kind.endswith("pickle") else 64).encode()
        path.write_bytes(struct.pack("<Q", len(header)) + header + b"\1")
    else:
        torch.save(weights, path, _use_new_zipfile_serialization=kind == "zip")


@pytest.mark.parametrize(
    "kind", ["zip", "legacy", "index", "safetensors", "safetensors that begins like a pickle"]
)
def test_whatever_reads_a_foreign_file_points_to_convert(kind, tmp_path, capsys):
    path = tmp_path / "model"
    save_foreign(kind, path)
    for load in [
        gw.load,
        lambda path: gw.load(path, mmap=True),
        lambda path: gw.load(path, key=b"k" * 32),
        lambda path: gw.loads(path.read_bytes()),
        lambda path: gw.load_checkpoint(path, nn.ReLU()),
    ]:
        with pytest.raises(gw.FormatError, match="gradwire convert") as caught:
            load(path)
        assert ("safetensors" in str(caught.value)) == kind.startswith("safetensors")
    for command in ("inspect", "verify", "graph", "serve"):
        assert main([command, str(path)]) == 1
        assert "gradwire convert" in capsys.readouterr().err
    assert kind == "index" or main(["convert", str(path), str(tmp_path / "out.gw")]) == 0
