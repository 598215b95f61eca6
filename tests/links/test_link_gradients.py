"""What a Link carries, and the gradients that come back."""

import gc
import os
import threading

import pytest
import torch
from torch import nn

import gradwire as gw
from support.cases import CASES
from support.compare import assert_bit_equal, backpropagate, gradients_of, tensors_in
from support.links import Peer, eventually, in_thread, linked

LARGE = 6 << 20


@pytest.fixture(params=["tcp", "unix"])
def ends(request, tmp_path):
    with linked(0 if request.param == "tcp" else tmp_path / "socket") as pair:
        yield pair


@pytest.fixture
def pair():
    with linked() as made:
        yield made


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def backpropagate_everything(pipe):
    with gw.listen() as listener:
        pipe.send(listener.address)
        for message in listener.accept():
            backpropagate(message)


@pytest.fixture(scope="module")
def far_end():
    with Peer(backpropagate_everything) as peer:
        with gw.connect(peer.hear()) as link:
            yield link
        assert peer.exit_status() == 0


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_known_cases_across_processes(case, far_end):
    forward, leaves = case()
    backpropagate(forward())
    expected = gradients_of(leaves)
    forward, leaves = case()
    assert far_end.send(forward()).backward()
    torch.testing.assert_close(gradients_of(leaves), expected)


def test_nested_values_with_changing_shapes(ends):
    near, far = ends
    layer = nn.Linear(3, 3)
    for rows in (1, 5, 0, 2):
        h = layer(torch.randn(rows, 3))
        message = {"h": [h], "labels": torch.arange(rows), "plain": (h.detach() + 1, "text", 2.5)}
        expected = torch.autograd.grad(h.square().sum(), layer.weight, retain_graph=True)[0]
        ticket = near.send(message)
        received = far.recv()
        assert_bit_equal(received, message)
        assert [tensor.requires_grad for tensor in tensors_in(received)] == [True, False, False]
        received["h"][0].square().sum().backward()
        layer.zero_grad()
        assert ticket.backward()
        assert_bit_equal(layer.weight.grad, expected)


def test_in_place_ops_on_overlapping_views(pair):
    def back(first, second):
        second.mul_(3)
        first.relu_()
        return first.sum() + second.square().sum()

    near, far = pair
    x = leaf(6, 2)
    h = x * 2
    expected = torch.autograd.grad(back(h[:4], h[2:]), x)[0]
    h = x * 2
    ticket = near.send((h[:4], h[2:]))
    back(*far.recv()).backward()
    ticket.backward()
    assert_bit_equal(x.grad, expected)


def test_the_sender_may_change_what_it_sent(pair):
    near, far = pair
    x = leaf(3)
    h = x + 1
    ticket = near.send(h)
    h.mul_(5)
    received = far.recv()
    assert_bit_equal(received, x + 1)
    received.sum().backward()
    ticket.backward()
    assert_bit_equal(x.grad, torch.ones(3))


def test_an_unused_output_gets_none(pair):
    near, far = pair
    used, unused = leaf(2), leaf(2)
    ticket = near.send([used * 2, unused * 2])
    far.recv()[0].sum().backward()
    ticket.backward()
    assert_bit_equal([used.grad, unused.grad], [torch.full((2,), 2.0), None])


@pytest.mark.parametrize("how", ["dropped", "released", "grad", "inputs"])
def test_nobody_waits_for_a_message_without_a_gradient(pair, how):
    near, far = pair
    x, weight = leaf(2), leaf(2)
    ticket = near.send(x * 2)
    h = far.recv()
    if how == "grad":
        torch.autograd.grad((h * weight).sum(), [h, weight])
    if how == "inputs":
        (h * weight).sum().backward(inputs=[h, weight])
    if how == "released":
        far.release()
        with pytest.raises(gw.GraphError, match="released"):
            h.sum().backward()
    else:
        del h
    assert ticket.backward() is False
    assert x.grad is None


def test_a_message_that_needs_no_gradient_is_not_waited_for(pair):
    assert pair[0].send(torch.ones(2)).backward() is False


@pytest.mark.parametrize("size", [4, 100_000])
def test_many_in_flight_answered_in_any_order(ends, size):
    near, far = ends
    inputs = [leaf(size) for _ in range(8)]

    def answer():
        received = [far.recv() for _ in inputs]
        for index in (5, 0, 7, 2, 1, 6, 3, 4):
            (received[index] * index).sum().backward()

    answering = in_thread(answer)
    tickets = [near.send(x + 1) for x in inputs]
    for index in (4, 1, 0, 7, 6, 5, 2, 3):
        assert tickets[index].backward()
        assert_bit_equal(inputs[index].grad, torch.full((size,), float(index)))
    answering.result()


def test_both_sides_send_large_messages_at_once(ends):
    def exchange(link, value):
        x = torch.full((LARGE,), value, requires_grad=True)
        ticket = link.send(x * 1)
        link.recv().square().sum().backward()
        ticket.backward()
        return x.grad

    other = in_thread(exchange, ends[1], 2.0)
    assert_bit_equal(exchange(ends[0], 1.0), torch.full((LARGE,), 2.0))
    assert_bit_equal(other.result(), torch.full((LARGE,), 4.0))


def test_threads_share_a_link(pair):
    near, far = pair

    def send(value):
        for _ in range(25):
            x = torch.full((30_000,), value, requires_grad=True)
            near.send(x * 1).backward()
            assert_bit_equal(x.grad, 2 * x)

    def answer():
        for _ in range(50):
            far.recv().square().sum().backward()

    jobs = [in_thread(answer), in_thread(answer), *(in_thread(send, n + 1.0) for n in range(4))]
    for job in jobs:
        job.result()


@pytest.mark.parametrize("last", ["frees", "drops", "closes"])
def test_every_pass_of_the_peer_comes_home(pair, last):
    near, far = pair
    x = leaf(3)
    ticket = near.send(x.sin())
    h = far.recv()
    h.sum().backward(retain_graph=True)
    with pytest.raises(gw.LinkTimeout, match="retain_graph=True"):
        ticket.backward(timeout=0.05)
    assert x.grad is None
    (h * 3).sum().backward(retain_graph=last != "frees")
    if last == "drops":
        del h
    elif last == "closes":
        far.close()
    assert ticket.backward()
    assert_bit_equal(x.grad, x.cos() + 3 * x.cos())


def test_a_gradient_is_applied_at_most_once(pair):
    near, far = pair
    x = leaf(3)
    ticket = near.send(x * 2)
    h = far.recv()
    h.sum().backward()
    with pytest.raises(gw.GraphError, match="retain_graph"):
        h.sum().backward()
    ticket.backward(retain_graph=True)
    with pytest.raises(gw.GraphError, match="at most once"):
        ticket.backward()
    assert_bit_equal(x.grad, torch.full((3,), 2.0))


def test_a_local_loss_joins_the_pass(pair):
    near, far = pair
    x = leaf(3)
    h = x.tanh()
    expected = torch.autograd.grad(h.square().sum() + h.sum(), x, retain_graph=True)[0]
    ticket = near.send(h)
    far.recv().square().sum().backward()
    ticket.backward(h.sum())
    assert_bit_equal(x.grad, expected)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.filterwarnings("ignore:a Ticket was dropped")
def test_double_backward_raises(pair):
    near, far = pair
    near.send(leaf(3) * 2)
    with pytest.raises(gw.GraphError, match="double backward"):
        far.recv().square().sum().backward(create_graph=True)


def test_the_node_sends_nothing_when_called_outside_a_pass(pair):
    near, far = pair
    x = leaf(3)
    ticket = near.send(x * 2)
    h = far.recv()
    with pytest.raises(gw.GraphError, match="another process"), torch.no_grad():
        h.grad_fn.apply(torch.ones(3))
    del h
    gc.collect()
    assert ticket.backward() is False


def test_a_pending_graph_keeps_its_connection_open():
    x = leaf(2)
    with gw.listen() as listener:
        ticket = gw.connect(listener.address).send(x * 2)
        h = listener.accept().recv()
    gc.collect()
    h.sum().backward()
    assert ticket.backward()


def test_a_timeout_leaves_the_link_usable(pair):
    near, far = pair
    with pytest.raises(gw.LinkTimeout, match="no message"):
        far.recv(timeout=0.05)
    near.send("late")
    assert far.recv() == "late"


@pytest.mark.filterwarnings("ignore:a Ticket was dropped")
def test_what_was_sent_before_a_close_arrives(ends):
    near, far = ends
    for _ in range(3):
        near.send(leaf(2) * 2)
    near.close()
    assert sum(1 for _ in far) == 3
    with pytest.raises(gw.LinkError, match="closed"):
        near.send(1)


def test_an_exception_in_a_with_block_reaches_the_peer(pair):
    near, far = pair
    ticket = near.send(leaf(2) * 2)
    with pytest.raises(KeyError), far:
        raise KeyError("no such label")
    with pytest.raises(gw.LinkError, match="KeyError: 'no such label'"):
        ticket.backward()


@pytest.mark.filterwarnings("ignore:a Ticket was dropped")
def test_a_sender_that_drops_its_tickets_hoards_nothing(pair):
    near, far = pair
    for _ in range(50):
        near.send(leaf(2) * 2)
        far.recv().sum().backward()
    eventually(lambda: near.send(0) and not near._mailboxes.abandoned)
    assert not near._mailboxes.answers


@pytest.mark.filterwarnings("ignore:This process")
def test_a_forked_child_leaves_the_link_alone(pair):
    near, far = pair
    ticket = near.send(leaf(2) * 2)
    h = far.recv()
    child = os.fork()
    if child == 0:
        try:
            del h
            far.close()
            near.send(1)
        except gw.LinkError as error:
            os._exit("parent process" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    h.sum().backward()
    assert ticket.backward()


def test_closing_ends_another_thread_s_wait(pair):
    waiting = in_thread(pair[0].recv)
    threading.Event().wait(0.05)
    pair[0].close()
    with pytest.raises(gw.LinkError, match="closed"):
        waiting.result(5)


@pytest.mark.parametrize("loss", [torch.tensor(1.0), torch.ones(2, requires_grad=True), 1.0])
def test_a_bad_local_loss_does_not_spend_the_ticket(pair, loss):
    near, far = pair
    x = leaf(3)
    ticket = near.send(x * 2)
    far.recv().sum().backward()
    with pytest.raises((TypeError, ValueError), match="loss must be"):
        ticket.backward(loss)
    assert ticket.backward()
    assert_bit_equal(x.grad, torch.full((3,), 2.0))


@pytest.mark.parametrize("grad_mode", [False, True])
def test_a_message_received_in_inference_mode_keeps_its_way_home(pair, grad_mode):
    near, far = pair
    x = leaf(3)
    ticket = near.send(x * 1)
    with torch.inference_mode(), torch.set_grad_enabled(grad_mode):
        h = far.recv()
    h.sin().sum().backward()
    assert ticket.backward()
    assert_bit_equal(x.grad, x.cos())


def test_dropping_a_ticket_warns_only_if_a_gradient_could_have_come(ends, recwarn):
    near, _ = ends
    weight = torch.ones(2, requires_grad=True)
    near.send(weight.detach())
    assert not [each for each in recwarn if "Ticket" in str(each.message)]
    with pytest.warns(UserWarning, match="dropped before its backward") as caught:
        near.send(weight * 2)
    assert caught[-1].filename == __file__
