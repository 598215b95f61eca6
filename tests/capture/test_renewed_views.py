"""A view whose base has changed gets its new node on demand, which decides the order of sums."""

import pytest
import torch

import gradwire as gw
from support.compare import assert_bit_equal
from support.processes import in_fresh_process
from support.routes import (
    assert_crosses,
    both_routes,
    case_of,
    each_program,
    eager,
    observe,
    receive,
    send,
)


def prepare(x):
    """A base, and two views that it has changed under. Many elements make any reordering show."""
    base = x.repeat(8, 8)
    first, second = base[:-1], base.view(-1)
    base.sin_()
    return base, first, second


def total(base, first, second):
    return base.cos().sum() + first.sin().sum() + second.tanh().sum() + base.exp().sum()


def asked_by_an_op_that_is_dropped(x):
    base, first, second = prepare(x)
    first.max()
    return total(base, first, second)


def asked_by_the_user(x):
    base, first, second = prepare(x)
    assert second.grad_fn is not first.grad_fn
    return total(base, first, second)


def sent_without_another_use(x):
    base, first, second = prepare(x)
    second.max()
    return first, second, base.cos().sum() + base.exp().sum()


@both_routes
@each_program([asked_by_an_op_that_is_dropped, asked_by_the_user, sent_without_another_use])
def test_sums_keep_their_order(route, program):
    assert_crosses(route, case_of(program))


def first_history_asked_by_an_op_that_is_dropped(x):
    base = x.repeat(2, 2)
    base.detach_()
    view = base.t()
    base[0] = x.mean()
    view.clone()
    return view.mul_(2).sin()


@both_routes
def test_a_view_that_gained_a_history_can_be_written_to(route):
    assert_crosses(route, case_of(first_history_asked_by_an_op_that_is_dropped))


def test_the_end_of_a_record_renews_no_view():
    def recorded(x):
        with gw.record():
            tensors = prepare(x)
            tensors[0][0].mul_(2)
        return total(*tensors)

    def plain(x):
        tensors = prepare(x)
        tensors[0][0].mul_(2)
        return total(*tensors)

    assert_bit_equal(eager(case_of(recorded)), eager(case_of(plain)))


def test_a_view_that_only_the_record_asks_is_summed_alike_on_both_sides():
    def program(x):
        base, first, second = prepare(x)
        torch.zeros_like(second)
        return total(base, first, second)

    expected = eager(case_of(program))
    torch.manual_seed(0)
    forward, leaves = case_of(program)()
    result, message = send("recorded", forward, names=leaves)
    sent = observe(result, leaves)
    assert_bit_equal(in_fresh_process(receive, message), sent)
    torch.testing.assert_close(sent["gradients"], expected["gradients"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("recorded", [False, True])
def test_a_view_that_was_made_under_no_grad(recorded):
    """It requires grad and has no edge, so what is computed from it alone leads to no leaf."""
    weight = torch.randn(4, 4, requires_grad=True)
    with gw.record() as record:
        with torch.no_grad():
            column, row = weight[:, 1], weight.exp()[0]
        alone = column.sin().cumsum(0)
        sent = [weight, alone, alone[1:] + row[1:], torch.ones(4).mul_(column), alone * weight]
    loaded = gw.loads(gw.dumps(sent, record=record if recorded else None))
    for each, expected in zip(loaded[1:], sent[1:], strict=True):
        assert torch.equal(each, expected)
        assert each.grad_fn is not None
    for group in sent, loaded:
        sum(each.sum() for each in group[1:]).backward()
    assert torch.equal(loaded[0].grad, weight.grad)
