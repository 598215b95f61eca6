"""Clients share the weights that they do not write, and nothing else."""

import copy
import functools
import hashlib
import re
import signal
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._cli import main
from gradwire._offload import weights
from gradwire._offload.worker import device_memory
from gradwire._offload.worker.store import digest_of
from gradwire._remote_tensors.tensor import Geometry, make_remote
from gradwire._sessions import requests
from support.compare import assert_bit_equal
from support.links import eventually, in_thread
from support.processes import run_python
from support.workers import (
    TOKEN,
    WorkerProcess,
    discarding,
    middle,
    offload_to,
    pretend_memory,
    small_network,
    train,
)

MEGABYTES = 32 << 20


def large(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))).requires_grad_(False)


def uploads(worker, model):
    with discarding(worker.offload(model)) as far:
        return round(far.sent_bytes / MEGABYTES, 2)


@pytest.mark.unsanitized
def test_a_second_client_uploads_nothing_and_takes_no_memory():
    first, second, x = large(), large(), torch.randn(2, 1024)
    expected = first(x)
    with WorkerProcess() as worker, discarding(worker.offload(first)):
        first(x)
        before = worker.resident_bytes()
        with discarding(worker.offload(second)) as far:
            assert far.sent_bytes < MEGABYTES / 100
            assert_bit_equal(second(x), expected)
            assert worker.resident_bytes() - before < MEGABYTES / 10


def test_clients_that_train_do_not_meet(worker):
    def run(offloads, steps):
        model = copy.deepcopy(start)
        far = offloads and worker.offload(middle(model))
        train(model, torch.optim.AdamW(model.parameters(), lr=0.1, fused=True), steps)
        return far, model.state_dict()

    start = small_network()
    for steps, running in [(steps, in_thread(run, True, steps)) for steps in (0, 20, 30)] + [
        (0, None)
    ]:
        far, state = running.result() if running else run(True, 0)
        assert_bit_equal(state, run(False, steps)[1])
        far.close(discard=True)


def test_the_least_recently_used_weights_go_past_the_cap():
    with WorkerProcess(memory=MEGABYTES * 5 // 2) as worker:
        assert [uploads(worker, large(seed)) for seed in (1, 2, 1, 3, 1)] == [1, 1, 0, 1, 0]
        assert uploads(worker, large(2)) >= 0.5


def test_the_cache_outlasts_a_restart_and_survives_damage(tmp_path):
    x, folder = torch.randn(2, 1024), tmp_path / "weights"
    with WorkerProcess(cache=folder) as worker:
        assert uploads(worker, large()) == 1
    files = sorted((each for each in folder.iterdir()), key=lambda each: -each.stat().st_size)
    files[0].write_bytes(files[0].read_bytes()[:-100])
    files[1].write_bytes(files[2].read_bytes())
    with WorkerProcess(cache=folder, memory=0) as worker:
        assert [uploads(worker, large()) for _ in range(2)] == [0.25, 0]
        with discarding(worker.offload(model := large())):
            assert_bit_equal(model(x), large()(x))


@pytest.fixture
def neighbours(worker):
    """A layer of one client's, and the proxy of another client."""
    layer = nn.Linear(3, 3)
    digest = hashlib.sha256(layer.weight.detach().numpy().tobytes()).digest()
    with discarding(worker.offload(layer)):
        layer(torch.ones(3))
        with discarding(worker.offload(nn.ReLU())) as other:
            yield layer, digest, other._worker


def test_a_digest_alone_claims_nothing(neighbours):
    _, digest, other = neighbours
    assert other.ask(requests.OfferWeights(), [digest])[1] == [True]
    number = other.queue.reserve(1)
    claim = number, digest, digest, ((3, 3), (3, 1), 0, torch.float32)
    assert other.ask(requests.ClaimWeights(), [claim]) == [False]
    assert other.read_tensors([number]) == [None]


def test_a_wrong_digest_gives_nobody_wrong_weights(worker, monkeypatch):
    first, second = nn.Linear(5, 5, bias=False), nn.Linear(5, 5, bias=False)
    expected = second.weight.clone().detach()
    with monkeypatch.context() as patch:
        patch.setattr(weights, "digest_of", lambda *_: digest_of(expected))
        worker.offload(first).close(discard=True)
    with discarding(worker.offload(second)):
        assert_bit_equal(second.weight.detach(), expected)


def test_a_handle_means_nothing_to_another_session(neighbours):
    layer, _, other = neighbours
    forged = make_remote(
        other.queue.handle(other, layer.weight._handle.number, 0, 0), Geometry.of(layer.weight)
    )
    with pytest.raises(gw.GraphError, match="does not have this tensor"):
        (forged + 1).tolist()


def test_new_memory_is_zeros(neighbours):
    weight = neighbours[0].weight.detach()
    weight.new_ones(1000).tolist()
    assert not weight.new_empty(1000).any()


@pytest.mark.parametrize("name", ["aten::from_file", "aten::set_", "gw::attach", "prim::Print"])
def test_only_listed_ops_run(neighbours, name):
    with pytest.raises(gw.GraphError, match="does not run"):
        neighbours[2].run_op(name, (), {})


def test_a_client_s_memory_is_capped():
    with WorkerProcess(limits=gw.Limits(tensor_bytes=MEGABYTES // 2)) as worker:
        model, layer = large(), nn.Linear(2, 2)
        with pytest.raises(gw.LimitError, match="tensor_bytes"):
            worker.offload(model)
        assert_bit_equal(model.state_dict(), large().state_dict())
        with worker.offload(layer):
            bias = layer.bias.detach()
            with pytest.raises(gw.LimitError, match=r"new_ones failed .*tensor_bytes"):
                bias.new_ones(1 << 40).sum().item()
            with pytest.raises(gw.LimitError, match="tensor_bytes"):
                [bias.new_ones(50_000) for _ in range(500)][-1].tolist()
            assert bias.new_ones(1 << 20).sum() == 1 << 20


CLIENT = """
import sys, time, torch, gradwire as gw
layer = torch.nn.Linear(2, 2)
gw.offload(layer, sys.argv[1], token=sys.argv[2])
held = layer.bias.new_ones(1 << 25)
print(held[0].item(), flush=True)
sys.stdin.read()
"""


@pytest.mark.unsanitized
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_client_s_tensors_end_with_it(is_killed):
    with WorkerProcess(timeout=1) as worker:
        command = [sys.executable, "-c", CLIENT, worker.address, TOKEN]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
            assert client.stdout.readline()
            before = worker.resident_bytes()
            if is_killed:
                client.kill()
        eventually(lambda: worker.resident_bytes() < before - (120 << 20))


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("GRADWIRE_TOKEN", raising=False)
    refused = run_python("-m", "gradwire", "worker", "0", check=False)
    assert (refused.returncode, "GRADWIRE_TOKEN" in refused.stderr) == (1, True)
    monkeypatch.setenv("GRADWIRE_TOKEN", TOKEN)
    command = [
        sys.executable,
        "-m",
        "gradwire",
        "worker",
        "0",
        "--cache",
        tmp_path / "a b",
        "--client-memory",
        "0.01",
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            words = process.stdout.readline().replace(",", "").split()
            assert "trusted" in words
            with offload_to(words[2], layer := nn.Linear(2, 2), name="first\n"):
                with pytest.raises(gw.LimitError):
                    layer.bias.new_ones(1 << 22).tolist()
                with pytest.raises(gw.GraphError):
                    layer.bias[torch.tensor([9])].tolist()
                assert main(["status", words[2]]) == 0
        finally:
            process.send_signal(signal.SIGTERM)
        log = process.communicate()[1]
    assert process.returncode == 0
    events = f"cpu .* torch {re.escape(torch.__version__)}", "1 has started", "index 9", "has ended"
    assert all(map(re.search, events, lines := log.splitlines())), log
    assert len(lines) == len(events)
    status = capsys.readouterr().out
    assert "a client may hold 10.2 MiB" in status
    assert re.search(r"Weight store  24 B.*\n\n.*\n +1  first\\n  127.0.0.1:\d+ .* no\n$", status)
    assert len(list((tmp_path / "a b").iterdir())) == 2


@pytest.mark.unsanitized
def test_a_trained_weight_is_held_once_and_given_to_nobody():
    model = large()
    with WorkerProcess() as worker, discarding(worker.offload(model)):
        model(torch.ones(1024))
        before = worker.resident_bytes()
        for parameter in model.parameters():
            parameter.data.mul_(2)
        model(torch.ones(1024))
        assert worker.resident_bytes() - before < MEGABYTES / 4
        with discarding(worker.offload(second := large())):
            assert_bit_equal(second.state_dict(), large().state_dict())


def test_kept_weights_make_way_for_a_client_s_tensors():
    with WorkerProcess(set_up=functools.partial(pretend_memory, 3 * MEGABYTES)) as worker:
        assert [uploads(worker, large()) for _ in range(2)] == [1, 0]
        with discarding(worker.offload(layer := nn.Linear(2, 2))):
            assert layer.bias.new_ones(5 * MEGABYTES // 8)[0] == 1
        assert uploads(worker, large()) >= 0.75


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/\n", {"memory.max": 4096}),
        ("0::/job/step\n", {"job/memory.max": 4096, "job/step/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/docker/a\n", {"memory/memory.limit_in_bytes": 4096}),
    ],
)
def test_the_caps_follow_a_container_s_limit(tmp_path, monkeypatch, groups, limits):
    for name, text in (limits | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}")
    monkeypatch.setattr(device_memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(device_memory, "_ALL_GROUPS", tmp_path)
    assert device_memory.total_bytes(torch.device("cpu")) == 4096


def test_a_named_session_s_weights_are_never_evicted():
    model, x = large(), torch.ones(1024)
    with WorkerProcess(timeout=0.4, memory=0) as worker:
        far = worker.offload(model, name="idle")
        far._worker.close()  # As when its process ends.
        time.sleep(1)
        with discarding(worker.offload(model, name="idle")) as again:
            assert again.sent_bytes < MEGABYTES / 100
            assert_bit_equal(model(x), large()(x))
