"""`ssh://` addresses, against a real sshd."""

import json
import os
import sys
import venv

import pytest
import safetensors.torch
import torch
from torch import nn

import gradwire as gw
from gradwire._cli import main
from support.compare import assert_bit_equal
from support.links import eventually
from support.sshd import running_sshd
from support.workers import discarding, middle, small_network, train


@pytest.fixture(scope="module")
def sshd():
    with running_sshd() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{server.programs}{os.pathsep}{os.environ['PATH']}")
        yield server


def test_one_call_trains_through_lost_connections_and_leaves_nothing(sshd, tmp_path, capsys):
    def kill_ssh(*_):
        for process in sshd.clients() if is_armed else ():
            killed.append(process.kill())

    model, twin, killed, is_armed = small_network(), small_network(), [], False
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    expected = train(twin, torch.optim.Adam(twin.parameters(), lr=0.1), 4)
    model[5].register_forward_hook(kill_ssh)
    model[2].weight.register_hook(kill_ssh)
    optimizer.register_step_post_hook(kill_ssh)
    status = ["status", "ssh://box", "--python", sys.prefix, "--device", "cpu:0", "--json"]
    with gw.offload(middle(model), "ssh://box", python=sys.prefix):
        losses, is_armed = train(model, optimizer, 1), True
        losses, is_armed = losses + train(model, optimizer, 2, 1), False
        losses += train(model, optimizer, 1, 3)
        # A second call joins that worker, which may read any file of its user's.
        source, layer = nn.Linear(2, 2), nn.Linear(2, 2, device="meta")
        safetensors.torch.save_file(source.state_dict(), path := tmp_path / "a b.safetensors")
        with discarding(gw.offload(layer, "ssh://box", python=sys.prefix, weights=path)):
            assert_bit_equal(layer.state_dict(), source.state_dict())
            assert main(status) == 0
            sessions = json.loads(capsys.readouterr().out)["sessions"]
            assert [each["has_trained"] for each in sessions] == [True, False]
    assert len(killed) >= 5
    assert losses == expected
    assert_bit_equal(model.state_dict(), twin.state_dict())
    assert not sshd.clients()
    eventually(lambda: not sshd.started())
    assert main(status) == 1
    assert "no worker is running" in capsys.readouterr().err
    (log,) = sshd.folder.glob("gradwire-user-*/*.log")
    assert "session 1 has ended" in log.read_text()


@pytest.mark.slow
def test_a_worker_that_dies_is_not_replaced_by_an_empty_one(sshd):
    with discarding(gw.offload(layer := nn.Linear(2, 2), "ssh://box", python=sys.executable)):
        (worker,) = (x for x in sshd.started() if "gradwire._offload.worker.child" in x.cmdline())
        worker.kill()
        with pytest.raises(gw.LinkError, match="the worker at ssh://box has ended"):
            layer(torch.ones(2))
    eventually(lambda: not sshd.started())


@pytest.mark.parametrize(
    ("address", "options", "words"),
    [
        ("ssh://locked", {}, "(?s)Permission denied.*ssh-copy-id"),
        ("ssh://box", {"python": "~/absent/python"}, "(?s)absent/python.*Pass python="),
        pytest.param(
            "ssh://box",
            {"python": sys.executable, "device": "abacus"},
            "the device abacus is not available",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_failure_has_the_other_side_s_words_and_the_remedy(sshd, address, options, words):
    with pytest.raises(gw.LinkError, match=words):
        gw.offload(nn.Linear(2, 2), address, **options)
    assert not sshd.clients()


def test_an_environment_without_gradwire(sshd, tmp_path):
    venv.create(tmp_path / "bare")
    python = tmp_path / "isolated python"
    python.write_text(f'#!/bin/sh\necho Welcome\nexec {tmp_path}/bare/bin/python -I "$@"\n')
    python.chmod(0o755)
    with pytest.raises(gw.LinkError, match=r"(?s)No module named 'gradwire'.*Install torch and"):
        gw.offload(nn.Linear(2, 2), "ssh://box", python=python)


def test_an_option_s_text_stays_text(sshd, tmp_path):
    python = f"a'; touch {tmp_path}/one; '$(touch {tmp_path}/two)"
    with pytest.raises(gw.LinkError, match="Pass python="):
        gw.offload(nn.Linear(2, 2), "ssh://box", python=python)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("address", "options"),
    [
        ("ssh://", {}),
        ("ssh://-V", {}),
        ("ssh://-l@box", {}),
        ("ssh://box true", {}),
        ("ssh://box\n", {}),
        ("ssh://box:99999", {}),
        ("ssh://box/folder", {}),
        ("ssh://box", {"python": "-c"}),
        ("ssh://box", {"python": "a\nb"}),
        ("127.0.0.1:0", {"device": "cpu"}),
    ],
)
def test_wrong_addresses_and_options_start_nothing(monkeypatch, address, options):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ValueError, match=r"ssh|python="):
        gw.offload(nn.Linear(2, 2), address, **options)


def test_a_machine_without_ssh(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(gw.LinkError, match="needs OpenSSH's client"):
        gw.offload(nn.Linear(2, 2), "ssh://me@[::1]:22")
