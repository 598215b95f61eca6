"""`gradwire inspect`, `verify` and `graph`."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._cli import main, reading
from gradwire._format.signing import SignatureCheck
from support.compare import assert_bit_equal
from support.oracles import hostile_message
from support.processes import run_python


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GRADWIRE_KEY", raising=False)

    def run(*arguments, status=0):
        assert main(arguments) == status
        return capsys.readouterr()

    return run


def save_network(path, route="recorded", **options):
    model = nn.Sequential(nn.Linear(16, 32, bias=False), nn.Tanh(), nn.Linear(32, 4, bias=False))
    x = torch.randn(8, 16)
    with gw.record(model) as record:
        output = model(x)
    record = record if route == "recorded" else None
    gw.save({"logits": output}, path, record=record, model=model, graph=route != "cut", **options)


@pytest.mark.parametrize(
    ("route", "options", "expected"),
    [
        ("cut", {}, {"value": 128}),
        ("lifted", {}, {"value": 128, "weight": 2560, "saved": 512 + 1024}),
        ("recorded", {}, {"value": 128, "weight": 2560, "input": 512}),
        ("recorded", {"weights": "ref"}, {"value": 128, "input": 512}),
    ],
)
def test_inspect_accounts_for_every_byte(command, tmp_path, route, options, expected):
    save_network("a.gw", route, **options)
    summary = json.loads(command("inspect", "a.gw", "--json").out)
    size = (tmp_path / "a.gw").stat().st_size
    expected["metadata"] = size - sum(expected.values())
    assert {role: count for role, count in summary["bytes"].items() if count} == expected
    assert summary["graph"] == (None if route == "cut" else route)
    assert sum(tensor["bytes"] for tensor in summary["tensors"]) == size - expected["metadata"]
    text = command("inspect", "a.gw").out
    assert "obj['logits']" in text
    assert ("digest only" in text) == ("weights" in options)


def test_inspect_says_where_the_input_of_a_graph_is_counted(command):
    save_network("a.gw", "lifted")
    assert re.search(r"^input +0 B .*also see saved$", command("inspect", "a.gw").out, re.MULTILINE)


@pytest.mark.parametrize("recorded", [False, True])
def test_inspect_names_frozen_weights_and_gradients(command, recorded):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 8, bias=False).requires_grad_(False))
    x = torch.ones(1, 4)
    with gw.record(model) as record:
        output = model(x)
    output.sum().backward(retain_graph=True)
    gw.save(output, "a.gw", record=record if recorded else None, model=model)
    rows = [" ".join(line.split()) for line in command("inspect", "a.gw").out.splitlines()]
    assert "1.weight weight [8, 4] float32 128 B" in rows
    assert "0.bias.grad gradient [4] float32 16 B" in rows


def test_inspect_reads_no_data(command, monkeypatch):
    gw.save(torch.zeros(1 << 22), "a.gw")
    counts, read = [], reading.Source.readinto
    monkeypatch.setattr(
        reading.Source, "readinto", lambda *a: counts.append(read(*a)) or counts[-1]
    )
    assert "16.0 MiB" in command("inspect", "a.gw").out
    assert 0 < sum(counts) < 1 << 17


def test_inspect_and_verify_do_not_import_torch(command):
    save_network("a.gw")
    gw.save(
        [gw.stage(nn.Linear(2, 2), (torch.ones(2, 2),)), torch.int8, torch.device("cpu")], "b.gw"
    )
    script = (
        "import sys; from gradwire._cli import main\n"
        "for name in ('a.gw', 'b.gw'):\n"
        "    assert main(['inspect', name]) == main(['verify', name]) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    assert "Stages   obj[0]" in run_python("-c", script).stdout
    assert "Graph" not in command("inspect", "b.gw").out


def test_standard_input():
    blob = gw.dumps(torch.ones(3))
    for name, data, status in [
        ("inspect", blob, 0),
        ("verify", blob, 0),
        ("verify", blob + b"x", 1),
    ]:
        arguments = [sys.executable, "-m", "gradwire", name, "-"]
        done = subprocess.run(arguments, input=data, capture_output=True, timeout=60)
        assert done.returncode == status, done.stderr


def test_verify_reports_each_file(command, tmp_path):
    blob = gw.dumps(torch.arange(1000))
    contents = {
        "good": blob,
        "flipped": blob[:4000] + bytes([blob[4000] ^ 1]) + blob[4001:],
        "short": blob[:-1],
        "long": blob + b"\0",
        "empty": b"",
    }
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    assert command("verify", "good").out == "good: ok, signature absent\n"
    rows = json.loads(command("verify", *contents, "missing", ".", "--json", status=1).out)
    assert [row["ok"] for row in rows] == [True] + [False] * 6
    assert "checksum" in rows[1]["error"]
    assert "100%" not in command("verify", "good", "--no-progress").err
    assert "good:   0%" in command("verify", "good", "--progress").err


def append(path, count, **options):
    batches = [{"x": torch.randn(3, 50), "y": torch.arange(3)} for _ in range(count)]
    with open(path, "ab") as file:
        for batch in batches:
            gw.save(batch, file, **options)
    return {name: torch.cat([batch[name] for batch in batches]) for name in "xy"}


def test_appended_messages_are_verified_inspected_and_converted(command, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADWIRE_KEY", "secret")
    whole = append("a.gw", 4, key="secret")
    assert command("verify", "a.gw").out == "a.gw: ok, signature valid\n"
    summary = json.loads(command("inspect", "a.gw", "--json").out)
    assert (summary["messages"], summary["size"]) == (4, (tmp_path / "a.gw").stat().st_size)
    assert [(each["shape"], each["bytes"]) for each in summary["tensors"]] == [
        ([12, 50], 2400),
        ([12], 96),
    ]
    assert "Messages 4" in command("inspect", "a.gw").out
    for target, load in ("b.pt", torch.load), ("b.gw", gw.load):
        assert command("convert", "a.gw", target).err == ""
        assert_bit_equal(load(target), whole)
    append("a.gw", 1)
    for arguments in ["verify", "a.gw"], ["convert", "a.gw", "c.pt"]:
        assert re.search("message 5, at byte .*no signature", command(*arguments, status=1).err)


def test_a_truncated_last_message_is_reported_by_every_command(command, tmp_path):
    whole = append("a.gw", 3)
    os.truncate("a.gw", (tmp_path / "a.gw").stat().st_size - 10)
    assert re.search("message 3, at byte .*truncated", command("verify", "a.gw", status=1).err)
    shown = command("inspect", "a.gw")
    assert "Messages 2" in shown.out
    assert "message 3 is truncated" in shown.err
    assert "truncated" in command("convert", "a.gw", "b.pt", "--strict", status=1).err
    assert "truncated" in command("convert", "a.gw", "b.pt").err
    assert_bit_equal(torch.load("b.pt"), {name: each[:6] for name, each in whole.items()})


def test_inspect_adds_up_what_appended_graphs_disclose(command):
    with open("a.gw", "wb") as file:
        for route in "cut", "lifted", "lifted":
            save_network(file, route)
    summary = json.loads(command("inspect", "a.gw", "--json").out)
    assert (summary["graph"], summary["bytes"]["weight"]) == ("lifted", 2 * 2560)


def test_signatures(command, monkeypatch):
    save_network("signed.gw", key="secret")
    save_network("plain.gw")
    assert "unchecked" in command("verify", "signed.gw").out
    monkeypatch.setenv("GRADWIRE_KEY", "secret")
    assert "signature valid" in command("verify", "signed.gw").out
    assert "Tanh" in command("graph", "signed.gw").out
    assert "no signature" in command("verify", "plain.gw", status=1).err
    monkeypatch.setenv("GRADWIRE_KEY", "")
    assert "is empty" in command("verify", "plain.gw", status=1).err
    monkeypatch.setenv("GRADWIRE_KEY", "other")
    for name in ("verify", "graph"):
        assert "signature is wrong" in command(name, "signed.gw", status=1).err


@pytest.mark.parametrize("size", [1, 35, 36, 37, 1000])
def test_a_signature_is_checked_in_pieces_of_any_size(size):
    file = io.BytesIO(gw.dumps(torch.ones(50), key="secret"))
    right, wrong = SignatureCheck("secret"), SignatureCheck("other")
    while piece := memoryview(file.read(size)):
        right.update(piece)
        wrong.update(piece)
    right.finish()
    with pytest.raises(gw.FormatError, match="signature is wrong"):
        wrong.finish()


def test_graph_writes_each_format_and_runs_no_op(command, tmp_path):
    save_network("a.gw")
    description = gw.describe("a.gw")
    with gw.record() as record:
        assert command("graph", "a.gw").out == f"{description}\n"
        assert json.loads(command("graph", "a.gw", "--json").out) == description.to_dict()
        command("graph", "a.gw", "-o", "a.dot", "--ops")
        command("graph", "a.gw", "-o", "a.html")
    assert gw.describe(record).ops == []
    assert (tmp_path / "a.dot").read_text() == description.to_dot(ops=True)
    assert (tmp_path / "a.html").read_text() == description.to_html()
    assert "Tanh" not in command("graph", "a.gw", "--depth", "0").out


def test_without_graphviz_a_page_is_made_and_a_picture_is_not(command, monkeypatch):
    save_network("a.gw")
    monkeypatch.setenv("PATH", "")
    assert "needs Graphviz" in command("graph", "a.gw", "-o", "a.svg", status=1).err
    page = command("graph", "a.gw", "--format", "html").out
    assert page.startswith("<!doctype html>")
    assert page.rstrip() == gw.describe("a.gw").to_html().rstrip()


@pytest.mark.parametrize(
    "arguments", [["-o", "a.xyz"], ["-o", "a.gw", "--json"], ["--depth", "-1"]]
)
def test_graph_refuses_wrong_usage(command, arguments):
    save_network("a.gw")
    with pytest.raises(SystemExit, match="2"):
        command("graph", "a.gw", *arguments)
    command("verify", "a.gw")


@pytest.mark.parametrize("name", ["inspect", "verify", "graph"])
def test_other_files_get_one_line_and_names_stay_text(command, tmp_path, name):
    (tmp_path / "other").write_bytes(b"x" * 100)
    (tmp_path / "hostile").write_bytes(hostile_message())
    for path in ("other", "missing"):
        assert command(name, path, status=1).err.count("\n") == 1
    assert command(name, "hostile").out.replace("\n", "").isprintable()


def test_inspect_gives_a_checkpoints_bytes_their_roles(command):
    model = nn.Sequential(nn.Embedding(10, 4, sparse=True), nn.Linear(4, 8), nn.BatchNorm1d(8))
    loose = nn.Parameter(torch.ones(8))
    optimizer = torch.optim.SGD([*model[1:].parameters(), loose], momentum=0.9)
    (model(torch.arange(3)) * loose).square().sum().backward()
    optimizer.step()
    extra = {"losses": torch.zeros(5), "view": model[1].weight.detach()}
    gw.save_checkpoint("run.gw", model, optimizer, state={"draws": torch.Generator()}, extra=extra)

    summary = json.loads(command("inspect", "run.gw", "--json").out)
    trained = 4 * (32 + 8 + 16 + 8)
    sizes = {role: size for role, size in summary["bytes"].items() if size}
    assert sizes.pop("random") >= 2 * torch.get_rng_state().numel()
    assert sizes.pop("metadata")
    assert sizes == {
        "weight": trained + 4 * 40,
        "buffer": 4 * 16 + 8,
        "gradient": trained + 3 * (8 + 4 * 4),
        "optimizer": trained,
        "extra": 20,
    }
    roles = {row["path"]: row["roles"] for row in summary["tensors"]}
    assert roles["obj['members']['model']['state_dict']['2.running_var']"] == ["buffer"]
    text = command("inspect", "run.gw").out
    assert "a checkpoint of model, optimizer, state.draws" in text
    assert "\nvalue " not in text


@pytest.mark.parametrize("folder", ["version1", "version1-split"])
def test_inspect_knows_the_roles_in_a_checkpoint_of_the_first_release(command, folder):
    path = Path(__file__).parents[1] / "compatibility" / folder / "checkpoint.gw"
    sizes = json.loads(command("inspect", str(path), "--json").out)["bytes"]
    assert sizes["value"] == 0
    assert sizes["weight"] > 0
    assert sizes["random"] > 0


def test_inspect_takes_any_dict_that_calls_itself_a_checkpoint(command):
    x = torch.ones(2)
    odd = {"kind": "module", "state_dict": x, "gradients": {1: 2}, "digests": [[]]}
    for members in (None, x, {3: x, "a": odd, "b": {"kind": "optimizer", "loose": {0: 1}}}):
        gw.save({"format": "gradwire.checkpoint", "members": members, "x": x}, "odd.gw")
        sizes = json.loads(command("inspect", "odd.gw", "--json").out)["bytes"]
        assert sum(sizes.values()) - sizes["metadata"] == 8
