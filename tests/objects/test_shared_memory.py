"""Identity, ties and overlaps hold."""

import pytest
import torch

import gradwire as gw
from support.compare import assert_bit_equal, backpropagate, gradients_of
from support.routes import both_routes, both_routes_and_cut, each_program, leaf, round_trip, send


def test_one_tensor_twice_is_one_tensor_and_costs_once():
    tensor = torch.randn(10_000)
    message = gw.dumps({"a": tensor, "b": [tensor]})
    loaded = gw.loads(message)
    assert loaded["a"] is loaded["b"][0]
    assert len(message) < tensor.nbytes + 1000


def test_equal_tensors_stay_apart():
    first, second = round_trip([torch.zeros(3), torch.zeros(3)])
    first += 1
    assert not second.any()


def test_copy_on_write_clones_stay_apart_and_keep_their_own_views():
    def clones():
        weight = torch.arange(6.0)
        first, second = weight._lazy_clone(), weight._lazy_clone()
        return [weight, first, second, first[2:], second.detach()[:3], weight.view(2, 3)]

    sent, expected = clones(), clones()
    loaded = round_trip(sent)
    assert all(torch._C._is_cow_tensor(tensor) for tensor in sent)
    for group in expected, loaded:
        for index, tensor in enumerate(group):
            tensor.add_(10**index)
    assert_bit_equal(loaded, expected)


@pytest.mark.parametrize("recorded", [False, True])
def test_a_saved_tensor_is_not_changed_through_its_copy_on_write_clone(recorded):
    x = torch.randn(5, requires_grad=True)
    with gw.record() as record:
        y = x.exp()
    sent = [x, y, y.detach()._lazy_clone(), x.detach()._lazy_clone()]
    loaded_x, loaded_y, *clones = gw.loads(gw.dumps(sent, record=record if recorded else None))
    for clone in clones:
        clone.zero_()
    loaded_y.sum().backward()
    assert_bit_equal([loaded_x.detach(), loaded_x.grad], [x.detach(), y.detach()])


def test_overlapping_views_still_overlap():
    base = torch.arange(24.0).view(4, 6)
    views = [base[:3], base[2:, 1::2], base.t()[1], base.view(torch.int32)[2]]
    loaded = round_trip(views)
    for group in views, loaded:
        group[0].mul_(-3)
        group[1].add_(0.5)
    assert_bit_equal(loaded, views)


def test_a_complex_tensor_and_its_parts_still_overlap():
    base = torch.randn(5, dtype=torch.complex64)
    views = [base.imag[1:], base[1:], base.conj()]
    loaded = round_trip(views)
    for group in views, loaded:
        group[0].add_(1)
    assert_bit_equal(loaded, views)


@each_program(
    {
        "row": lambda big: [big[500]],
        "column": lambda big: [big[:, 3]],
        "corner": lambda big: [big[:20, :20]],
        "first_and_last_row": lambda big: [big[0], big[-1]],
        "expanded_row": lambda big: [big[7].expand(1000, 1000)],
    }
)
def test_a_small_view_costs_its_own_bytes(program):
    views = program(torch.randn(1000, 1000))
    message = gw.dumps(views)
    assert len(message) < 4000 * len(views) + 1000
    assert_bit_equal(gw.loads(message), views)


@both_routes_and_cut
def test_a_small_view_of_an_activation_costs_its_own_bytes(route):
    x = leaf(500, 1)
    _, message = send(route, lambda: (x.expand(500, 500) + 1)[10:12])
    assert len(message) < 10_000


@both_routes
def test_a_leaf_in_the_object_and_under_the_graph_is_one_tensor(route):
    x = leaf(3)
    _, message = send(route, lambda: {"x": x, "y": x * x}, names={"x": x})
    loaded = gw.loads(message)
    assert gw.leaves(loaded["y"])["x"] is loaded["x"]
    loaded["y"].sum().backward()
    assert_bit_equal(loaded["x"].grad, 2 * x.detach())


@both_routes
def test_all_tensors_share_one_graph(route):
    x = leaf(3)

    def forward():
        middle = x.exp()
        return middle, middle * 3

    middle, end = gw.loads(send(route, forward)[1])
    assert end.grad_fn.next_functions[0][0] is middle.grad_fn
    assert_bit_equal(torch.autograd.grad(end.sum(), middle)[0], torch.full((3,), 3.0))


@both_routes
def test_two_leaves_over_one_memory_keep_their_own_gradients(route):
    memory = torch.randn(6)
    leaves = {"a": memory[:4].requires_grad_(), "b": memory[2:].requires_grad_()}
    y, message = send(route, lambda: leaves["a"] * leaves["b"].sin(), names=leaves)
    loaded = gw.loads(message)
    backpropagate([y, y])
    backpropagate([loaded, loaded])
    assert_bit_equal(gradients_of(gw.leaves(loaded)), gradients_of(leaves))


def gradient_after_writing(route, program, written):
    """The gradient after an in-place op on one of the views, at home and on a receiver."""
    x = torch.arange(16.0).view(4, 4).requires_grad_()
    views, message = send(route, lambda: program(x + 1), names={"x": x})

    def finish(tensors):
        tensors[written].mul_(3)
        # Whole numbers, so that the order of a sum cannot matter.
        sum(
            (tensor * tensor).sum() * (index + 2) for index, tensor in enumerate(tensors)
        ).backward()

    def at_home():
        again = x.detach().requires_grad_()
        finish(program(again + 1))
        return again.grad

    def on_receiver():
        loaded = gw.loads(message)
        finish(loaded)
        gw.backward(views, gw.dumps_grads(loaded))
        return x.grad

    return at_home, on_receiver


@both_routes_and_cut
@pytest.mark.parametrize("written", [0, 1])
@each_program(
    {
        "base_and_row": lambda h: (h, h[1]),
        "row_and_base": lambda h: (h[1], h),
        "base_and_transpose": lambda h: (h, h.t()),
        "overlapping_slices": lambda h: (h[:3], h[1:, ::2]),
        "row_and_column": lambda h: (h[1], h[:, 2]),
        "flat_and_diagonal": lambda h: (h.view(-1), h.diagonal()),
    }
)
def test_differentiable_tensors_that_share_memory_arrive_as_views_of_one_base(
    route, program, written
):
    at_home, on_receiver = gradient_after_writing(route, program, written)
    assert_bit_equal(on_receiver(), at_home())


@both_routes_and_cut
@pytest.mark.parametrize("written", [0, 1])
@each_program(
    {
        "detached_twin": lambda h: (h, h.detach()),
        "real_and_complex": lambda h: (h[:2], torch.view_as_complex(h.view(8, 2))[1:].imag),
        "expanded": lambda h: (h[:2], h[1:3], h[0].expand(3, 4)),
    }
)
def test_other_sharing_gives_the_same_gradient_or_raises(route, program, written):
    at_home, on_receiver = gradient_after_writing(route, program, written)
    expected = at_home()
    try:
        actual = on_receiver()
    except (RuntimeError, gw.GraphError):
        return
    assert_bit_equal(actual, expected)


@both_routes
def test_writing_to_a_root_that_its_node_saved_raises_as_it_does_at_home(route):
    loaded = gw.loads(send(route, leaf(3).exp)[1])
    loaded.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loaded.sum().backward()


@both_routes
@each_program(
    {
        "saved_input": lambda h: (h.sin(), h),
        "view_of_saved_input": lambda h: (h.sin(), h[1:]),
        "base_of_saved_view": lambda h: (h[1:].sin(), h),
        "detached_twin_of_saved_input": lambda h: (h.sin(), h, h.detach()),
    }
)
def test_writing_to_a_tensor_that_another_node_saved_raises_as_it_does_at_home(route, program):
    x = leaf(4)
    result, *_, saved = gw.loads(send(route, lambda: program(x * 2))[1])
    saved.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@both_routes
def test_writing_to_a_detached_twin_of_a_saved_tensor_does_not_change_the_gradient(route):
    x = leaf(4)
    sent, message = send(route, lambda: ((h := x * 2).sin(), h.detach()), names={"x": x})
    result, twin = gw.loads(message)
    twin.add_(1)
    if route == "saved":
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
    else:
        # The record has recomputed what it saved, in memory of its own.
        backpropagate(sent)
        backpropagate(result)
        assert_bit_equal(gradients_of(gw.leaves(result)), gradients_of({"x": x}))


@both_routes
def test_an_optimizer_step_on_a_loaded_leaf_before_backward_raises_as_it_does_at_home(route):
    w = leaf(3)
    loaded = gw.loads(send(route, w.sin, names={"w": w})[1])
    with torch.no_grad():
        gw.leaves(loaded)["w"].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loaded.sum().backward()
