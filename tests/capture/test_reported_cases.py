"""Scenarios from public bug reports, by both routes and across a cut."""

import pytest
import torch

import gradwire as gw
from support import cases
from support.compare import backpropagate, gradients_of, tensors_in
from support.processes import in_fresh_process
from support.routes import assert_crosses, both_routes, each_program, eager, refusal, send

TRAVELLING = [case for case in cases.CASES if case is not cases.case_gradient_hooks]


@both_routes
@each_program(TRAVELLING)
def test_a_case_crosses(route, program):
    assert_crosses(route, program)


def reply_to(message):
    loaded = gw.loads(message)
    backpropagate(loaded)
    return gw.dumps_grads(loaded)


@each_program(cases.CASES)
def test_a_case_comes_home_across_a_cut(program):
    forward, leaves = program()
    sent, message = send("cut", forward)
    gw.backward(sent, in_fresh_process(reply_to, message))
    found = {name: value for name, value in gradients_of(leaves).items() if value is not None}
    # Gradients that are summed on both sides of a cut agree to rounding.
    torch.testing.assert_close(found, eager(program)["gradients"], rtol=1e-6, atol=1e-6)


@both_routes
def test_the_hooks_case_is_refused(route):
    assert "case_gradient_hooks" in refusal(route, cases.case_gradient_hooks)


def rectify_in_place(obj):
    backpropagate([tensor.relu_() for tensor in tensors_in(obj)])


@both_routes
def test_the_loaded_output_takes_an_in_place_relu(route):
    assert_crosses(route, cases.case_inplace_relu_at_cut, rectify_in_place)


@pytest.mark.parametrize("reentrant", [False, True])
@both_routes
def test_both_kinds_of_checkpointed_batch_norm(route, reentrant):
    assert_crosses(route, lambda: cases.checkpointed_batchnorm(reentrant))
