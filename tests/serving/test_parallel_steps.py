"""`clients_per_step`: the server steps once on the mean of several clients' gradients."""

import contextlib
import signal
import threading
import time

import pytest
import torch
from torch import nn

import gradwire as gw
from support.links import (
    PATIENCE,
    Calling,
    Peer,
    eventually,
    in_thread,
    serving,
    sgd,
    train_step,
    weights_of,
)
from support.many_clients import back_half, batch_loss, front_half, serve_back

TIMEOUT = 2.0


def train_in_one_process(clients, rounds):
    """Each front steps on its own gradient, and the back on their mean."""
    back, fronts = back_half(), [front_half(client) for client in range(clients)]
    optimizer = sgd(nn.ModuleList([back, *fronts]))
    for step in range(rounds):
        optimizer.zero_grad()
        for client, front in enumerate(fronts):
            batch_loss(nn.Sequential(front, back), client, step).backward()
        for parameter in back.parameters():
            parameter.grad /= clients
        optimizer.step()
    return [weights_of(each) for each in (back, *fronts)]


def assert_equal_to_rounding(found, expected):
    def values(modules):
        weights = (data for module in modules for data in module.values())
        return [torch.frombuffer(bytearray(data), dtype=torch.float32) for data in weights]

    torch.testing.assert_close(values(found), values(expected), rtol=1e-4, atol=1e-5)


def run_client(pipe, address, client, rounds, step):
    with gw.Remote(address) as remote:
        model = nn.Sequential(front_half(client), remote)
        optimizer = sgd(model)
        for number in range(rounds):
            optimizer.zero_grad()
            batch_loss(model, client, number).backward()
            if step == "manual":
                assert remote.step()
            optimizer.step()
    pipe.send(weights_of(model[0]))


@pytest.mark.parametrize(("step", "clients"), [("auto", 5), ("manual", 2)])
def test_processes_in_parallel_end_as_one_process_to_rounding(step, clients):
    with contextlib.ExitStack() as stack:
        options = {"clients_per_step": clients, "step": step}
        server = stack.enter_context(Peer(serve_back, options, sgd))
        address = server.hear()
        peers = [Peer(run_client, address, client, 20, step) for client in range(clients)]
        fronts = [stack.enter_context(peer).hear() for peer in peers]
        server.tell()
        assert_equal_to_rounding([server.hear(), *fronts], train_in_one_process(clients, 20))


def step_when_told(pipe, address, client, timeout):
    """Says when its backward has run, and then what became of its step."""
    remote = gw.Remote(address, timeout=timeout)
    model = nn.Sequential(front_half(client), remote)
    optimizer = sgd(model)
    while True:
        optimizer.zero_grad()
        batch_loss(model, client, 0).backward()
        pipe.send(None)
        pipe.recv()
        try:
            optimizer.step()
        except gw.Error as error:
            pipe.send((type(error), weights_of(model[0]), len(optimizer.state)))
        else:
            pipe.send((None, weights_of(model[0]), len(optimizer.state)))


@pytest.mark.parametrize("moment", ["before its step", "inside its step"])
def test_a_killed_client_gives_the_others_an_error_and_changes_no_weight(moment):
    back = back_half()
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(serving(back, optimizer=sgd(back), clients_per_step=3))
        others = [Peer(step_when_told, address, client, TIMEOUT) for client in range(2)]
        victim = Peer(step_when_told, address, 2, PATIENCE)
        for peer in (*others, victim):
            stack.enter_context(peer).hear()
        if moment == "inside its step":
            victim.tell()
            time.sleep(0.3)
        victim.signal(signal.SIGKILL)
        victim.exit_status()
        time.sleep(0.1)

        start = time.monotonic()
        for peer in others:
            peer.tell()
        for client, peer in enumerate(others):
            assert peer.hear() == (gw.LinkTimeout, weights_of(front_half(client)), 0)
        assert time.monotonic() - start < PATIENCE / 2
        assert weights_of(back) == weights_of(back_half())

        # With a new third client, the step goes through as if nothing had happened.
        peers = [*others, stack.enter_context(Peer(step_when_told, address, 2, TIMEOUT))]
        for peer in peers:
            peer.hear()
        for peer in peers:
            peer.tell()
        fronts = [peer.hear()[1] for peer in peers]
        assert_equal_to_rounding([weights_of(back), *fronts], train_in_one_process(3, 1))


def test_a_client_without_a_gradient_for_a_parameter_counts_as_zero():
    def forward(self, name):
        return getattr(self, name).sum()

    back = Calling(forward, **{name: nn.Parameter(torch.zeros(1)) for name in "abc"})

    def train(name):
        with gw.Remote(address) as remote:
            train_step(sgd(remote), remote(name))

    optimizer = torch.optim.SGD(back.parameters(), lr=1.0)
    with serving(back, optimizer=optimizer, clients_per_step=4) as address:
        for job in [in_thread(train, name) for name in "aaab"]:
            job.result(PATIENCE)
    assert [each.item() for each in back.parameters()] == [-0.75, -0.25, 0]


def test_each_client_clips_its_own_gradients_before_the_mean():
    back = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(back.weight)

    def train(x):
        with gw.Remote(address) as remote:
            optimizer = sgd(remote)
            remote(torch.tensor([x])).backward()
            nn.utils.clip_grad_value_(remote.parameters(), 1.0)
            optimizer.step()

    optimizer = torch.optim.SGD(back.parameters(), lr=1.0)
    with serving(back, optimizer=optimizer, clients_per_step=2) as address:
        for job in [in_thread(train, x) for x in (0.5, 100.0)]:
            job.result(PATIENCE)
    assert back.weight.item() == -0.75


def test_others_may_evaluate_while_a_client_waits_and_a_stop_ends_its_wait():
    back, has_gradients = nn.Linear(4, 1), threading.Event()
    before = weights_of(back)

    def train():
        remote = gw.Remote(address)
        optimizer = sgd(remote)
        remote(torch.ones(4)).backward()
        has_gradients.set()
        optimizer.step()

    with serving(back, optimizer=sgd(back), clients_per_step=2) as address, torch.no_grad():
        waiting = in_thread(train)
        eventually(has_gradients.is_set)
        for _ in range(20):
            assert torch.equal(gw.Remote(address)(torch.ones(4)), back(torch.ones(4)))
        assert not waiting.done()
    with pytest.raises(gw.LinkError, match="stop"):
        waiting.result(PATIENCE)
    assert weights_of(back) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clients_per_step": 0}, "positive integer"),
        ({"clients_per_step": 2.0}, "positive integer"),
        ({"clients_per_step": 2, "optimizer": None}, "needs optimizer="),
        ({"clients_per_step": 2, "optimizer": None, "trainable": True}, "needs optimizer="),
        ({"clients_per_step": 3, "limits": gw.Limits(connections=2)}, "more than the connections"),
    ],
)
def test_a_count_that_cannot_work_is_refused_at_once(options, message):
    back = nn.Linear(1, 1)
    with pytest.raises(ValueError, match=message):
        gw.serve(back, 0, **{"optimizer": sgd(back), **options})
