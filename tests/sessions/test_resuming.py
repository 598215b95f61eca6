"""A lost connection is unseen by the training code. A lost server is an error, and never stale."""

import copy
import itertools

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import Peer, serving, sgd, synchronize, train_step, weights_of
from support.relays import FrameRelay
from support.split_runs import serving_for, small_halves, small_loss

KINDS = ["client", "server", "manual"]


def make_back():
    """A forward that ran twice would show in its statistics."""
    return small_halves()[1].insert(1, nn.BatchNorm1d(8))


def serve_back(pipe, kind):
    while pipe.recv():
        back = make_back()
        options = {"step": "manual"} if kind == "manual" else {}
        with serving_for(kind, back, **options) as address:
            pipe.send(address)
            pipe.recv()
        pipe.send(weights_of(back))


def one_step(model, optimizer, kind):
    optimizer.zero_grad()
    for rows in (slice(0, 4), slice(4, 8)):
        small_loss(model, rows).backward()
    if kind != "manual":
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    elif isinstance(model[1], gw.Remote):
        model[1].step()
    optimizer.step()


def three_steps(model, kind, before_second=bool):
    optimizer = sgd(model)
    for step in range(3):
        if step == 1:
            before_second()
        one_step(model, optimizer, kind)


def run_with_cuts(server, kind, cuts, **options):
    """Returns both halves' weights, and the relay."""
    server.tell(True)
    front = small_halves()[0]
    with FrameRelay(server.hear()) as relay, gw.Remote(relay.address, **options) as remote:

        def plan():
            synchronize(remote)
            relay.mark = len(relay.log)
            for cut in cuts:
                relay.cut(*cut)

        three_steps(nn.Sequential(front, remote), kind, plan)
    server.tell()
    return [weights_of(front), server.hear()], relay


def unbroken(kind):
    whole = nn.Sequential(small_halves()[0], make_back())
    three_steps(whole, kind)
    return [weights_of(half) for half in whole]


@pytest.mark.parametrize("how", ["before", "inside", "after"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_at_each_frame_of_a_step_changes_nothing(kind, how):
    expected = unbroken(kind)
    with Peer(serve_back, kind) as server:
        weights, relay = run_with_cuts(server, kind, [])
        assert weights == expected
        frames_in_a_step = (len(relay.log) - relay.mark) // 2
        assert frames_in_a_step >= 10
        for frame in range(frames_in_a_step + 1):
            weights, relay = run_with_cuts(server, kind, [(frame, how)])
            assert relay.cuts == 1
            assert weights == expected, f"cut at frame {frame}"


def test_cuts_while_it_resumes_change_nothing():
    expected = unbroken("client")
    with Peer(serve_back, "client") as server:
        for first, gap in itertools.product((2, 3), range(1, 7)):
            cuts = [(first, "after"), (first + gap, "inside")]
            weights, relay = run_with_cuts(server, "client", cuts)
            assert (relay.cuts, weights) == (2, expected)


@pytest.mark.parametrize("frame", [2, 3])
def test_a_connection_that_goes_silent_is_replaced_within_the_timeout(frame):
    with Peer(serve_back, "server") as server:
        weights, relay = run_with_cuts(server, "server", [(frame, "mute")], timeout=3)
    assert (relay.cuts, weights) == (1, unbroken("server"))


@pytest.fixture
def address(tmp_path):
    return tmp_path / "socket"


@pytest.mark.parametrize("owner", ["client", "server"])
def test_a_server_that_comes_back_with_older_weights_is_never_used(owner, address):
    x, first = torch.ones(4), nn.Linear(4, 4)
    second = copy.deepcopy(first)
    remote = gw.Remote(address)
    with serving_for(owner, first, address=address):
        at_start = copy.deepcopy(remote.state_dict())
        train_step(sgd(remote), remote(x).sum())
        synchronize(remote)
    with serving_for(owner, second, address=address):
        for _ in range(2):
            with pytest.raises(gw.LinkError, match="restarted with older weights"):
                remote(x)
        remote.load_state_dict(at_start)
        assert_bit_equal(remote(x).detach(), second(x).detach())


def test_a_server_that_comes_back_from_its_last_step_goes_on(address):
    back, x = nn.Linear(4, 4), torch.ones(4)
    whole, far, remote = copy.deepcopy(back), sgd(back), gw.Remote(address)
    optimizer, whole_optimizer = None, sgd(whole)
    for _ in range(2):
        with serving(back, address, optimizer=far):
            optimizer = optimizer or sgd(remote)
            train_step(optimizer, remote(x).square().sum())
            synchronize(remote)
        train_step(whole_optimizer, whole(x).square().sum())
    assert weights_of(back) == weights_of(whole)


def test_a_graph_that_a_restart_has_lost_is_an_error(address):
    remote, x = gw.Remote(address), torch.ones(4, requires_grad=True)
    with serving(nn.Tanh(), address):
        y = remote(x)
    with serving(nn.Tanh(), address):
        with pytest.raises(gw.LinkError, match=r"stopped|restarted"):
            y.sum().backward()
        remote(x).sum().backward()
    assert_bit_equal(x.grad, torch.autograd.grad(x.tanh().sum(), x)[0])


def test_own_statistics_that_a_restart_has_lost_are_an_error(address):
    remote, x = gw.Remote(address), torch.randn(3, 4)
    with serving(nn.BatchNorm1d(4).eval(), address), torch.no_grad():
        remote.train()(x)
    with serving(nn.BatchNorm1d(4).eval(), address), pytest.raises(gw.LinkError):
        remote.eval()(x)


def test_a_server_that_comes_back_with_other_parameters_is_an_error(address):
    remote = gw.Remote(address)
    with serving(nn.Linear(4, 4), address, trainable=True), torch.no_grad():
        remote(torch.ones(4))
    with (
        serving(nn.Linear(4, 2), address, trainable=True),
        pytest.raises(gw.LinkError, match="serves other parameters"),
    ):
        remote(torch.ones(4))
