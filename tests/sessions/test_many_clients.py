"""Queues, turns and places on a server, and a close that delivers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._sessions.turns import ClientScheduler, TurnRequest
from support.links import CALL, PATIENCE, eventually, in_thread, linked, serving, sgd, train_step
from support.relays import FrameRelay


def on_threads(count, function):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


def test_a_queue_of_calls_that_is_longer_than_the_timeout_fails_nobody():
    with serving(lambda number: time.sleep(0.25) or number) as address:
        assert on_threads(12, lambda at: gw.Remote(address, timeout=2)(at)) == list(range(12))


def test_a_queue_for_turns_that_is_longer_than_the_timeout_fails_nobody():
    def train(_):
        with gw.Remote(address, timeout=2) as remote:
            y = remote(torch.ones(4))
            time.sleep(0.25)
            train_step(sgd(remote), y.sum())

    back = nn.Linear(4, 4)
    with serving(back, optimizer=sgd(back), patience=10) as address:
        on_threads(12, train)
        assert gw.Remote(address).state_dict()["server_steps"].tolist() == [12]


def test_a_queue_that_stands_still_is_a_timeout():
    release = threading.Event()
    with serving(lambda: release.wait(PATIENCE)) as address:
        with pytest.raises(gw.LinkTimeout, match="did not answer"):
            gw.Remote(address, timeout=0.5)()
        release.set()


def test_a_client_that_always_has_a_graph_pending_cannot_keep_its_turn():
    done, started = threading.Event(), threading.Event()

    def hog():
        remote = gw.Remote(address)
        pending = remote(torch.ones(4))
        started.set()
        while not done.wait(0.01):
            pending = remote(torch.ones(4))
        return pending

    back = nn.Linear(4, 4)
    with serving(back, optimizer=sgd(back), patience=0.5) as address:
        hogging = in_thread(hog)
        assert started.wait(PATIENCE)
        try:
            with gw.Remote(address, timeout=PATIENCE / 3) as remote:
                assert remote(torch.ones(4)).requires_grad
        finally:
            done.set()
        hogging.result(PATIENCE)


def test_turns_pass_in_order_of_arrival_and_end_with_patience():
    turns = ClientScheduler(patience=1.0, timeout=60.0)
    assert turns.admit(TurnRequest(1, 11, "a"), "first", now=0)
    assert turns.pass_on(0) == []
    assert not turns.admit(TurnRequest(2, 12, "b"), "second", now=0.1)
    assert not turns.admit(TurnRequest(3, 13, "c"), "third", now=0.2)
    assert turns.pass_on(0.9) == []
    assert turns.pass_on(1.1) == ["second"]
    turns.drop("b")
    assert turns.pass_on(1.2) == ["third"]


def test_one_client_s_threads_do_not_wait_for_each_other():
    release = threading.Event()
    with serving(lambda x: release.wait(PATIENCE) and x) as address, FrameRelay(address) as relay:
        remote = gw.Remote(relay.address)
        results = in_thread(on_threads, 8, remote)
        eventually(lambda: sum(each.kind == CALL for each in relay.log) == 8)
        release.set()
        assert results.result(PATIENCE) == list(range(8))


def test_micro_batches_on_threads_accumulate_into_one_step():
    back = nn.Linear(4, 1, bias=False)
    nn.init.zeros_(back.weight)
    with serving(back, trainable=True) as address, gw.Remote(address) as remote:
        optimizer = torch.optim.SGD(remote.parameters(), lr=1)
        for _ in range(5):
            on_threads(8, lambda at: remote(torch.full((4,), float(at))).backward())
            optimizer.step()
            optimizer.zero_grad()
    assert back.weight.tolist() == [[-5 * sum(range(8))] * 4]


def test_idle_clients_give_up_their_places_and_come_back():
    with serving(nn.Identity(), limits=gw.Limits(connections=2)) as address:
        remotes = [gw.Remote(address) for _ in range(3)]
        assert [remote(at) for at, remote in enumerate(remotes * 2)] == list(range(6))


def send_and_close(link, count):
    for _ in range(count):
        link.send(torch.ones(4096, requires_grad=True))
    link.close()


def test_close_delivers_for_as_long_as_the_peer_reads():
    with linked(timeout=1.0, far={"timeout": PATIENCE}) as (near, far):
        sending = in_thread(send_and_close, near, 120)
        assert sum(time.sleep(0.02) is None for _ in far) == 120
        sending.result(PATIENCE)


def test_close_raises_if_the_peer_reads_no_more():
    over_tcp = linked(timeout=0.5, shared_memory=False)
    with over_tcp as (near, _), pytest.raises(gw.LinkTimeout, match="delivered"):
        send_and_close(near, 40)
