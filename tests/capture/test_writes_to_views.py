"""An in-place op on a view gives its base a CopySlices, which travels as itself."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from support.compare import assert_bit_equal
from support.processes import in_fresh_process
from support.routes import (
    assert_crosses,
    case_of,
    each_program,
    eager,
    leaf,
    observe,
    receive,
    refusal,
    round_trip,
    send,
)
from support.specification import REQUIRES_GRAD, Op, Writer


def rows_of_a_buffer(x, w):
    out, state = torch.zeros(4, 4), x[0]
    for step in range(4):
        state = (state @ w).tanh()
        out[step] = state
    return out


def constants_and_other_dtypes(x):
    out = x.sin()
    out[0] = 2.0
    out[1, ::2] = torch.ones(2)
    out[2] = x[1].double()
    out[3, 3] = x[0, 0]
    out[:, 1].zero_()
    return out


def broadcast_into_a_permuted_base(x, w):
    out = x.repeat(2, 3, 1, 1).contiguous(memory_format=torch.channels_last) * 2
    out[1, :, 1:].transpose(0, 2)[::2] = w[0, :3]
    return out


def base_with_gaps_and_an_offset(x):
    out = torch.zeros(9, 9999)[1::2, 1:5].detach()
    out[1:, 2] = x[0, 1:]
    out[2] += x[3]
    return out


def indices_and_masks(x, w):
    out = x * 2
    out[1:][torch.tensor([2, 0])] = w[:2]
    out[:2].masked_fill_(w[:2] > 0, 0.5)
    out[:, 1:].index_add_(0, torch.tensor([3, 3]), w[:2, 1:])
    return out


def saves_other_arguments(x, w):
    out = x * 2
    out[:2].addmm_(x[:2], w, alpha=0.5)
    out[1].addcmul_(x[0], w[1])
    return out


def saves_a_view_without_history(x):
    out = torch.randn(4, 4)
    out[1] *= x[0]
    return out


def saves_the_view(x, w):
    out = x * 2
    out[1] *= w[0]
    out[3] += x[2]
    out[:, 2].sin_()
    out.diagonal().div_(w[1])
    return out


def saves_the_result(x):
    out = x * 2
    out[1:, ::2].sigmoid_()
    return out


def saves_both(x, w):
    out = x.exp() + 1
    out[2].pow_(w[0])
    return out


def sent_with_a_view(x, w):
    out = x * 2
    out[0] = w[1]
    return out, out[:2].t()


def in_an_activation_checkpoint(x, w):
    return checkpoint(lambda *both: saves_the_view(*both).cos(), x, w, use_reentrant=False)


TWICE = [
    rows_of_a_buffer,
    constants_and_other_dtypes,
    broadcast_into_a_permuted_base,
    base_with_gaps_and_an_offset,
    indices_and_masks,
    saves_other_arguments,
    saves_a_view_without_history,
]
ONCE = [saves_the_view, saves_the_result, saves_both]


@each_program([*TWICE, *ONCE, sent_with_a_view, in_an_activation_checkpoint])
def test_gradients_are_the_same_and_nothing_is_traced(program):
    assert_crosses("saved", case_of(program))
    forward, leaves = case_of(program)()
    message = send("saved", forward, names=leaves)[1]
    assert b"gw::copy_slices" in message
    assert b"gw::traced" not in message


@each_program([rows_of_a_buffer, *ONCE])
def test_a_loaded_graph_travels_on_and_keeps_to_a_budget(program):
    expected = eager(case_of(program))
    torch.manual_seed(0)
    forward, leaves = case_of(program)()
    loaded = gw.loads(gw.dumps(forward(), names=leaves), limits=gw.Limits(replay_bytes=1 << 20))
    assert type(loaded.grad_fn).__name__ == "CopySlices"
    assert_bit_equal(receive(gw.dumps(loaded, names=gw.leaves(loaded))), expected)


@each_program(ONCE)
@pytest.mark.parametrize("pack", [torch.Tensor.clone, torch.Tensor.detach, torch.Tensor.cpu])
def test_the_reader_s_hooks_pack_the_saved_values(program, pack):
    expected = eager(case_of(program))
    torch.manual_seed(0)
    forward, leaves = case_of(program)()
    message = gw.dumps(forward(), names=leaves)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed):
        loaded = gw.loads(message)
    assert_bit_equal(observe(loaded, gw.leaves(loaded)), expected)


@each_program([rows_of_a_buffer, saves_both])
def test_it_moves_to_another_device(program):
    loaded = round_trip(case_of(program)()[0](), map_location="meta")
    loaded.sum().backward()
    assert [item.grad.is_meta for item in gw.leaves(loaded).values()] == [True, True]


def second_derivatives(out, leaves):
    inputs = [leaves[name] for name in sorted(leaves)]
    firsts = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
    return torch.autograd.grad(sum(first.square().sum() for first in firsts), inputs)


@each_program(TWICE)
def test_second_derivatives_are_the_same(program):
    forward, leaves = case_of(program)()
    out = forward()
    loaded = gw.loads(gw.dumps(out, names=leaves))
    assert_bit_equal(second_derivatives(loaded, gw.leaves(loaded)), second_derivatives(out, leaves))


@each_program(ONCE)
def test_a_second_derivative_through_a_saved_view_is_refused(program):
    forward, _ = case_of(program)()
    loaded = round_trip(round_trip(forward()))
    with pytest.raises(gw.GraphError, match="cannot be differentiated again"):
        second_derivatives(loaded, gw.leaves(loaded))


def test_overwriting_a_saved_result_is_noticed_on_either_side():
    loaded = round_trip(saves_the_result(leaf(4, 4)))
    loaded.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loaded.sum().backward()
    assert "modified in place" in refusal("saved", case_of(lambda x: saves_the_result(x).mul_(2)))


def test_a_freed_node_is_refused():
    out = leaf(4).clone()
    out[0] = 1.0
    out.sum().backward()
    with pytest.raises(gw.GraphError, match=r"CopySlices.*already freed"):
        gw.dumps(out)


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        ctx.mark_dirty(tensor)
        return tensor.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


def custom_function(x):
    out = x * 2
    Doubles.apply(out[1])
    return out


def real_part(x, w):
    out = torch.complex(x, w)
    out.real[0] = w[1]
    return out.abs()


def empty_view(x):
    out = x * 2
    out[4:] = x[0]
    return out


def lossy_hook(x, w):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda packed: packed):
        return saves_the_view(x, w)


@each_program([custom_function, real_part, empty_view, lossy_hook])
def test_other_writes_are_traced(program):
    assert_crosses("saved", case_of(program))


def test_a_view_that_is_moved_within_its_base_crosses_with_a_record():
    def program(x):
        out = x * 2
        return out[2].as_strided_((3,), (2,), 1).sin()

    assert_crosses("recorded", case_of(program))


def test_a_description_has_the_node_and_its_inputs():
    message = gw.dumps(rows_of_a_buffer(leaf(4, 4), leaf(4, 4)))
    writes = [op for op in gw.describe(message).ops if op.name == "CopySlices"]
    assert [len(op.inputs) for op in writes] == [1, 2, 2, 2]


def hand_made(name, place, saved):
    writer = Writer()
    zeros = writer.tensor(torch.zeros(4))
    source = writer.tensor(torch.ones(2), REQUIRES_GRAD)
    saved = [None if item is None else writer.tensor(item) for item in saved]
    arguments = None, zeros, zeros, place, (name, (source,), {}), saved
    return writer.graph([Op("gw::copy_slices", arguments)], like=torch.zeros(4))


def test_a_message_made_from_the_format_s_page_loads():
    loaded = gw.loads(hand_made("aten::copy_", ([2], [2], 1), (None, None)))
    loaded.backward(torch.arange(4.0))
    assert [item.grad.tolist() for item in gw.leaves(loaded).values()] == [[1.0, 3.0]]


@pytest.mark.parametrize(
    ("name", "place", "saved", "problem"),
    [
        ("aten::set_.source_Tensor", ([2], [1], 0), None, "not an in-place op"),
        ("aten::add.Tensor", ([2], [1], 0), None, "not an in-place op"),
        ("aten::t_", ([2], [1], 0), None, "not an in-place op"),
        ("gw::fill_mask", ([2], [1], 0), None, "not an in-place op"),
        ("aten::copy_", ([2], [1], 3), None, "reaches outside"),
        ("aten::copy_", ([2], [-1], 1), None, "negative"),
        ("aten::mul_.Tensor", ([2], [1], 0), torch.ones(1), "another shape"),
    ],
)
def test_a_wrong_message_is_refused(name, place, saved, problem):
    with pytest.raises(gw.GraphError, match=problem):
        gw.loads(hand_made(name, place, (saved, None)))


def send_and_free_a_long_chain():
    x = leaf(2)
    out = x.clone()
    for step in range(40_000):
        out[step % 2].sin_()
    loaded = round_trip(out)
    for result in out, loaded:
        result.sum().backward(retain_graph=True)
    gradients = x.grad, *(item.grad for item in gw.leaves(loaded).values())
    del out, loaded, result
    return gradients


@pytest.mark.slow
def test_a_long_chain_is_freed_without_overflowing_the_stack():
    assert_bit_equal(*in_fresh_process(send_and_free_a_long_chain))
