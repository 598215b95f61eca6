"""A step is ordered and whole: every later call sees it, and a refused one changes nothing."""

import contextlib
import copy
import struct
import threading

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._sessions.request_queue import RequestQueue
from support.compare import assert_bit_equal
from support.links import (
    CALL,
    PATIENCE,
    Peer,
    attach,
    encode_frame,
    hello,
    in_thread,
    raw_socket,
    read_frame,
    serving,
    sgd,
    train_step,
    weights_of,
)
from support.many_clients import adam, back_half, batch_loss, front_half, serve_back
from support.split_runs import serving_for, small_halves, small_loss

CLIENTS = 5
OWNERS = pytest.mark.parametrize("owner", ["client", "server"])


def train_in_one_process(steps):
    back, fronts = back_half(), [front_half(client) for client in range(CLIENTS)]
    server, optimizers = adam(back), [adam(front) for front in fronts]
    for step in range(steps):
        client = step % CLIENTS
        train_step(
            optimizers[client], batch_loss(nn.Sequential(fronts[client], back), client, step)
        )
        server.step()
        server.zero_grad()
    return [weights_of(each) for each in (back, *fronts)]


def step_when_told(pipe, address, client):
    with gw.Remote(address) as remote:
        model = nn.Sequential(front_half(client), remote)
        optimizer = adam(model)
        while (step := pipe.recv()) is not None:
            train_step(optimizer, batch_loss(model, client, step))
            pipe.send(None)
    pipe.send(weights_of(model[0]))


@pytest.mark.parametrize("steps", [50, pytest.param(5000, marks=pytest.mark.slow)])
def test_five_processes_in_turn_end_bit_equal_to_one(steps):
    with contextlib.ExitStack() as stack:
        # With no patience, only the steps' own order keeps the clients apart.
        server = stack.enter_context(Peer(serve_back, {"patience": 0}))
        address = server.hear()
        clients = [stack.enter_context(Peer(step_when_told, address, x)) for x in range(CLIENTS)]
        for step in range(steps):
            clients[step % CLIENTS].tell(step)
            clients[step % CLIENTS].hear()
        for each in (*clients, server):
            each.tell(None)
        assert [each.hear() for each in (server, *clients)] == train_in_one_process(steps)


def test_five_clients_of_one_thread_end_bit_equal_to_one_process():
    with Peer(serve_back, {}) as server, contextlib.ExitStack() as stack:
        address = server.hear()
        remotes = [stack.enter_context(gw.Remote(address)) for _ in range(CLIENTS)]
        models = [nn.Sequential(front_half(at), each) for at, each in enumerate(remotes)]
        optimizers = [adam(model) for model in models]
        for step in range(150):
            client = step % CLIENTS
            train_step(optimizers[client], batch_loss(models[client], client, step))
        server.tell()
        found = [server.hear(), *(weights_of(model[0]) for model in models)]
    assert found == train_in_one_process(150)


@OWNERS
def test_step_returns_only_once_another_client_would_see_it(owner):
    back, finished, x = nn.Linear(4, 2), [], torch.randn(3, 4)
    whole = copy.deepcopy(back)

    def stepped():
        threading.Event().wait(0.02)
        finished.append(None)

    with serving_for(owner, back, stepped=stepped) as address:
        trainer, reader = gw.Remote(address), gw.Remote(address)
        optimizers = sgd(trainer), sgd(whole)
        for count in range(1, 4):
            for model, optimizer in zip((trainer, whole), optimizers, strict=True):
                model(x).square().sum().backward()
                optimizer.step()
            assert len(finished) == count
            with torch.no_grad():
                assert_bit_equal(reader(x), whole(x))


def everything_of(optimizer, *modules):
    state = [
        {key: x.cpu().tolist() for key, x in each.items()} for each in optimizer.state.values()
    ]
    return state, [weights_of(each) for each in modules]


@OWNERS
@pytest.mark.parametrize("uses_closure", [False, True])
def test_a_step_that_the_server_refuses_changes_nothing_on_either_side(owner, uses_closure):
    front, back = small_halves()
    with serving_for(owner, back, patience=0) as address, gw.Remote(address) as other:
        model = nn.Sequential(front, gw.Remote(address))
        optimizer, before = adam(model), []

        def be_overtaken():
            small_loss(model).backward()
            in_thread(lambda: train_step(sgd(other), other(torch.ones(8)).sum())).result()
            before.append(everything_of(optimizer, front, back))

        if owner == "client":
            train_step(sgd(other), other(torch.ones(8)).sum())
        if not uses_closure:
            be_overtaken()
        before.append(everything_of(optimizer, front, back))
        with pytest.raises(gw.GraphError, match="another client"):
            optimizer.step(be_overtaken if uses_closure else None)
        assert everything_of(optimizer, front, back) == before[-1]


def test_an_op_that_has_failed_stops_the_next_step_before_anything_changes():
    front, back = small_halves()
    with serving(back, trainable=True) as address, gw.Remote(address) as remote:
        model = nn.Sequential(front, remote)
        optimizer = adam(model)
        train_step(optimizer, small_loss(model))
        small_loss(model).backward()
        before = everything_of(optimizer, front, back)
        torch.div(integers := remote[1].bias.detach().long() * 0, integers, rounding_mode="floor")
        with pytest.raises(gw.GraphError, match="ZeroDivision"):
            optimizer.step()
        assert everything_of(optimizer, front, back) == before


@pytest.mark.parametrize("lost", ["state", "gradients"])
def test_a_step_on_what_a_closed_session_held_changes_nothing_until_a_state_is_loaded(lost):
    whole, (front, back) = nn.Sequential(*small_halves()), small_halves()
    reference = adam(whole)
    with serving_for("client", back) as address, gw.Remote(address) as remote:
        model = nn.Sequential(front, remote)
        optimizer = adam(model)
        if lost == "state":
            train_step(optimizer, small_loss(model))
            train_step(reference, small_loss(whole))
            remote.close()
            optimizer.zero_grad()
        small_loss(model).backward()
        if lost == "gradients":
            remote.close()
        with pytest.raises(gw.LinkError, match="nothing has stepped"):
            optimizer.step()
        assert (weights_of(front), weights_of(back)) == tuple(map(weights_of, whole))
        remote.close()
        optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
        optimizer.zero_grad()
        for _ in range(2):
            train_step(optimizer, small_loss(model))
            train_step(reference, small_loss(whole))
    assert (weights_of(front), weights_of(back)) == tuple(map(weights_of, whole))


def test_no_server_steps_if_another_of_the_model_refuses():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    with (
        serving(first, optimizer=sgd(first)) as one,
        serving(second, optimizer=sgd(second), patience=0) as two,
    ):
        model, other = nn.Sequential(gw.Remote(one), gw.Remote(two)), gw.Remote(two)
        optimizer, before = sgd(model), weights_of(first)
        model(torch.ones(4)).sum().backward()
        train_step(sgd(other), other(torch.ones(4)).sum())
        with pytest.raises(gw.GraphError, match="another client's step"):
            optimizer.step()
    assert weights_of(first) == before


class ClippingInAHelper(torch.optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
        self.apply_gradients()

    def apply_gradients(self):
        super().step()


@OWNERS
def test_an_optimizer_may_clip_before_it_calls_its_base_class(owner):
    whole, (front, back) = nn.Sequential(*small_halves()), small_halves()
    with serving_for(owner, back) as address, gw.Remote(address) as remote:
        for model in (whole, nn.Sequential(front, remote)):
            optimizer = ClippingInAHelper(model.parameters(), lr=0.1, momentum=0.9)
            for _ in range(3):
                train_step(optimizer, small_loss(model))
    assert weights_of(nn.Sequential(front, back)) == weights_of(whole)


def test_a_request_on_a_new_connection_cannot_overtake_one_on_the_old(monkeypatch):
    order, is_admitted, has_run = [], threading.Event(), threading.Event()
    start_or_queue = RequestQueue.start_or_queue

    def dawdle_over_the_first(queue, job):
        if not is_admitted.is_set():
            is_admitted.set()
            has_run.wait(0.3)
        return start_or_queue(queue, job)

    def call(number):
        fields = struct.pack("<QQ?B", 0, 1, False, 0)
        return encode_frame(CALL, 0, number, fields, gw.dumps(((number,), {}, b"", [])))

    monkeypatch.setattr(RequestQueue, "start_or_queue", dawdle_over_the_first)
    with (
        serving(lambda number: order.append(number) or has_run.set()) as address,
        raw_socket(address) as old,
        raw_socket(address) as new,
    ):
        old.sendall(hello("remote") + attach() + call(1))
        assert is_admitted.wait(PATIENCE)
        new.sendall(hello("remote") + attach(resumes=True, unanswered=[1]) + call(2))
        while read_frame(new)[2] != 2:
            pass
    assert order == [1, 2]
