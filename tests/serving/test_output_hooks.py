"""The gradient of a call's output is the whole of it, or watching it is an error."""

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import Calling, serving


def make_back():
    def forward(self, x):
        features = self.body(x).tanh()
        return self.head(features), features

    torch.manual_seed(1)
    return Calling(forward, body=nn.Linear(4, 4), head=nn.Linear(4, 2))


def by_a_hook(loss, output, x):
    seen = []
    output.register_hook(lambda gradient: seen.append(gradient.clone()) or -gradient)
    loss.backward()
    return seen, x.grad


def by_retain_grad(loss, output, x):
    output.retain_grad()
    loss.backward()
    return output.grad


def by_grad(loss, output, x):
    return torch.autograd.grad(loss, output)


def by_grad_with_the_input(loss, output, x):
    return torch.autograd.grad(loss, [x, output])


def by_backward_with_the_input(loss, output, x):
    loss.backward(inputs=[x, output])
    return output.grad, x.grad


def by_backward(loss, output, x):
    loss.backward(inputs=[output])
    return output.grad


WATCHES = [by_a_hook, by_retain_grad, by_grad, by_grad_with_the_input, by_backward_with_the_input]


@pytest.fixture(scope="module")
def remote():
    with serving(make_back(), trainable=True) as address, gw.Remote(address) as remote:
        yield remote


def run(model, watch, watched, used):
    x = torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()
    outputs = model(x)
    return watch(sum(outputs[at].square().sum() for at in used), outputs[watched], x)


@pytest.mark.parametrize("watch", WATCHES)
def test_watching_an_output_that_another_depends_on_is_an_error(remote, watch):
    with pytest.raises(gw.GraphError, match="on which another output depends"):
        run(remote, watch, 1, used=[0, 1])


@pytest.mark.parametrize(
    "watch", [by_a_hook, by_retain_grad, by_grad, by_backward_with_the_input, by_backward]
)
def test_it_is_one_too_if_the_client_makes_no_other_use_of_that_output(remote, watch):
    with pytest.raises(gw.GraphError, match="on which another output depends"):
        run(remote, watch, 1, used=[0])


@pytest.mark.parametrize("watch", WATCHES)
@pytest.mark.parametrize("used", [[0], [0, 1]], ids=str)
def test_an_output_that_nothing_depends_on_may_be_watched(remote, watch, used):
    assert_bit_equal(run(remote, watch, 0, used), run(make_back(), watch, 0, used))


@pytest.mark.parametrize("watch", WATCHES)
def test_so_may_one_whose_dependents_the_loss_does_not_use(remote, watch):
    assert_bit_equal(run(remote, watch, 1, [1]), run(make_back(), watch, 1, [1]))


def test_the_gradient_of_the_input_alone_may_be_asked_for_through_both_outputs(remote):
    def of_the_input(loss, output, x):
        return torch.autograd.grad(loss, x)

    assert_bit_equal(*(run(each, of_the_input, 1, [0, 1]) for each in (remote, make_back())))
