"""The way home: `dumps_grads` and `backward`."""

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal, backpropagate
from support.processes import in_fresh_process
from support.routes import both_routes, both_routes_and_cut, leaf, send


def reply_to(message, scale=1.0):
    loaded = gw.loads(message)
    (loaded * scale).sum().backward()
    return gw.dumps_grads(loaded)


@both_routes_and_cut
def test_leaves_need_no_names(route):
    a, b = leaf(3), leaf(3)
    y, message = send(route, lambda: a * b)
    reply = in_fresh_process(reply_to, message)
    assert type(reply) is bytes
    gw.backward(y, reply)
    assert_bit_equal([a.grad, b.grad], [b, a])


@both_routes_and_cut
def test_a_reply_is_never_a_difference_of_gradients(route):
    x = leaf(3)
    x.grad = torch.full((3,), 1e10)  # Adding 0.5 to this changes no bit.
    y, message = send(route, lambda: x * 0.5)
    reply = reply_to(message)
    x.grad = None
    gw.backward(y, reply)
    assert x.grad.tolist() == [0.5] * 3


@both_routes_and_cut
def test_a_reply_holds_what_was_collected_since_the_last_one(route):
    x = leaf(2)
    y, message = send(route, lambda: x * 2)
    loaded = gw.loads(message)
    for scales, expected in ([1, 10], 22), ([100], 200), ([], None):
        for scale in scales:
            (loaded * scale).sum().backward(retain_graph=True)
        x.grad = None
        gw.backward(y, gw.dumps_grads(loaded), retain_graph=True)
        assert_bit_equal(x.grad, expected and torch.full((2,), float(expected)))


@both_routes
def test_the_receivers_own_use_of_grad_does_not_reach_the_reply(route):
    x = leaf(2)
    y, message = send(route, lambda: x * 2, names={"x": x})
    loaded = gw.loads(message)
    loaded.sum().backward()
    gw.leaves(loaded)["x"].grad.zero_()
    gw.backward(y, gw.dumps_grads(loaded))
    assert x.grad.tolist() == [2, 2]


@both_routes
def test_messages_bound_to_one_model_each_reply_with_their_own_gradients(route):
    w, mine = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    first, first_message = send(route, lambda: w * 2, names={"w": w})
    _, second_message = send(route, lambda: w * 30, names={"w": w})
    loaded = [gw.loads(message, names={"w": mine}) for message in (first_message, second_message)]
    (loaded[0] + loaded[1] + mine * 400).sum().backward()
    gw.backward(first, gw.dumps_grads(loaded[0]))
    assert w.grad.tolist() == [2, 2]


@both_routes_and_cut
def test_none_stays_none(route):
    used, unused = leaf(2), leaf(2)
    sent, message = send(route, lambda: {"used": used * 2, "unused": unused * 2, "step": 1})
    loaded = gw.loads(message)
    loaded["used"].sum().backward()
    gw.backward(sent, gw.dumps_grads(loaded))
    assert used.grad.tolist() == [2, 2]
    assert unused.grad is None


@both_routes_and_cut
def test_a_leaf_that_is_sent_itself_gets_its_gradient(route):
    x = leaf(2)
    sent, message = send(route, lambda: (x, x * 2))
    loaded = gw.loads(message)
    (loaded[0] * 10 + loaded[1]).sum().backward()
    gw.backward(sent, gw.dumps_grads(loaded))
    assert x.grad.tolist() == [12, 12]


@both_routes_and_cut
def test_a_sparse_gradient_stays_sparse(route):
    table, tokens = nn.Embedding(9, 2, sparse=True), torch.tensor([4, 1, 4])
    y, message = send(route, lambda: table(tokens))
    (expected,) = torch.autograd.grad(y.sum(), table.weight, retain_graph=True)
    gw.backward(y, reply_to(message))
    assert_bit_equal(table.weight.grad.coalesce(), expected.coalesce())


@both_routes_and_cut
def test_a_reply_to_another_message_is_refused(route):
    x = leaf(3)
    first, _ = send(route, lambda: x * 2)
    _, message = send(route, lambda: x * 2)
    with pytest.raises(gw.GraphError, match="message"):
        gw.backward(first, reply_to(message))
    assert x.grad is None


@both_routes_and_cut
def test_replies_may_come_in_any_order_and_to_each_sending(route):
    x = leaf(2)
    first, first_message = send(route, lambda: x * 2)
    second, second_message = send(route, lambda: x * 30)
    again = gw.dumps(first, graph=route != "cut")
    gw.backward(second, reply_to(second_message))
    gw.backward(first, reply_to(first_message), retain_graph=True)
    gw.backward(first, reply_to(again, scale=100))
    assert x.grad.tolist() == [232, 232]


def test_what_is_not_a_reply_is_refused():
    y, message = send("cut", leaf(3).exp)
    reply = reply_to(message)
    with pytest.raises(gw.Error, match="reply"):
        gw.backward(y, message)
    with pytest.raises(gw.FormatError):
        gw.backward(y, reply[:-1])
    with pytest.raises(gw.GraphError):
        gw.backward(leaf(3).exp(), reply)


def test_only_a_loaded_object_has_a_reply():
    with pytest.raises(gw.GraphError, match="load"):
        gw.dumps_grads(leaf(3).exp())


@both_routes_and_cut
def test_the_senders_hooks_and_accumulation_run_as_usual(route):
    x, calls = leaf(2), []
    x.grad = torch.ones(2)
    y, message = send(route, lambda: x * 2)
    x.register_hook(lambda gradient: gradient * 10)
    x.register_post_accumulate_grad_hook(lambda tensor: calls.append(tensor.grad.tolist()))
    gw.backward(y, reply_to(message))
    assert calls == [[21, 21]]


def test_backward_frees_the_graph_of_a_cut_unless_told_to_retain_it():
    x = leaf(2)
    y, message = send("cut", x.exp)
    gw.backward(y, reply_to(message), retain_graph=True)
    gw.backward(y, reply_to(message))
    assert_bit_equal(x.grad, 2 * y)
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()


def test_a_reply_goes_to_the_tensor_as_it_was_when_sent():
    x = leaf(2)
    y, message = send("cut", lambda: x * 2)
    y.mul_(50)
    gw.backward(y, reply_to(message))
    assert x.grad.tolist() == [2, 2]


def relay(message, route):
    loaded = gw.loads(message)
    onward, onward_message = send(route, lambda: loaded.sin())
    gw.backward(onward, in_fresh_process(reply_to, onward_message))
    return gw.dumps_grads(loaded)


@both_routes_and_cut
@pytest.mark.parametrize("onward_route", ["saved", "recorded", "cut"])
def test_gradients_come_home_through_two_hops(route, onward_route):
    x = leaf(5)
    (expected,) = torch.autograd.grad(x.exp().sin().sum(), x)
    y, message = send(route, x.exp)
    gw.backward(y, relay(message, onward_route))
    assert_bit_equal(x.grad, expected)


@both_routes_and_cut
def test_an_in_place_op_on_the_received_tensor_is_part_of_the_gradient(route):
    x = leaf(8)
    y, message = send(route, lambda: x * 2)
    loaded = gw.loads(message)
    backpropagate(loaded.relu_())
    gw.backward(y, gw.dumps_grads(loaded))
    again = x.detach().requires_grad_()
    backpropagate((again * 2).relu_())
    assert_bit_equal(x.grad, again.grad)
