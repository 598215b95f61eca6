"""Tensors at addresses that are no multiple of their elements' size, as in a mapped file."""

import numpy as np
import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal, backpropagate, gradients_of
from support.processes import in_fresh_process
from support.routes import assert_crosses, both_routes, round_trip, send


def unaligned(values, shift=1):
    memory = bytearray(values.nbytes + shift)
    moved = torch.frombuffer(memory, dtype=values.dtype, offset=shift).view(values.shape)
    assert moved.data_ptr() % moved.element_size()
    return moved.copy_(values.detach())


def network(shift):
    """Its first and last layers are two parameters over one memory."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 64))
    for parameter in model.parameters() if shift else ():
        parameter.data = unaligned(parameter, shift)
    model[3].weight.data = model[0].weight.data
    return model


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("codec", [None, "sparse"])
def test_ties_and_overlaps_hold(dtype, codec):
    base = unaligned(torch.randn(40, 6).relu().to(dtype), 3)
    views = [base.detach(), base.detach(), base[2:, 1::2], base.t()[1], base.view(torch.uint8)[1:]]
    loaded = gw.loads(gw.dumps(views, codec=codec))
    for group in views, loaded:
        group[0].mul_(-3)
        group[2].add_(0.5)
    assert_bit_equal(loaded, views)
    assert loaded[0].data_ptr() % loaded[0].element_size() == 0


def test_bytes_around_an_unaligned_tensor_still_hold_it(tmp_path):
    memory = bytearray(range(41))
    inner = torch.frombuffer(memory, dtype=torch.int32, offset=5, count=4)
    sent = [torch.frombuffer(memory, dtype=torch.uint8), inner]
    gw.save(sent, tmp_path / "x.gw")
    loaded = gw.load(tmp_path / "x.gw", mmap=True)
    for group in sent, loaded:
        group[1].neg_()
    assert_bit_equal(loaded, sent)


@pytest.mark.parametrize("codec", ["fp16", "bf16", "int8", "rot8"])
def test_a_lossy_codec_gives_what_it_gives_for_an_aligned_copy(codec):
    values = torch.randn(1001)
    moved, aligned = (
        gw.loads(gw.dumps(each, graph=False, codec=codec)) for each in (unaligned(values), values)
    )
    assert_bit_equal(moved, aligned)


def test_fields_of_packed_records_travel():
    records = np.zeros(9, [("a", "f4"), ("tag", "u1"), ("b", "f4"), ("padding", "u1", 3)])
    records["a"], records["tag"], records["b"] = range(9), 7, range(10, 19)
    fields = [torch.from_numpy(records[name]) for name in ("a", "tag", "b")]
    assert_bit_equal(round_trip(fields), fields)


def test_an_overlap_by_a_part_of_an_element_is_refused():
    memory = bytearray(64)
    pair = [torch.frombuffer(memory, dtype=torch.float32, offset=at, count=8) for at in (0, 1)]
    with pytest.raises(gw.GraphError, match="whole number of elements"):
        gw.dumps(pair)


@both_routes
@pytest.mark.parametrize("shift", [1, 2, 7])
def test_a_graph_rounds_as_it_does_over_the_senders_addresses(route, shift):
    def case():
        # BLAS sums a product of a matrix and a vector in another order if the matrix is unaligned.
        weight = unaligned(torch.randn(300, 70), shift).requires_grad_()
        x = torch.randn(1, 70, requires_grad=True)
        return lambda: (x @ weight.t()).tanh() @ weight, {"weight": weight, "x": x}

    assert_crosses(route, case)


def test_values_beside_a_graph_that_is_not_run_are_aligned(tmp_path):
    weight = unaligned(torch.randn(9)).requires_grad_()
    gw.save((weight, weight.sin()), tmp_path / "x.gw")
    for graph, remainder in (True, weight.data_ptr() % 4), (False, 0):
        loaded, _ = gw.load(tmp_path / "x.gw", graph=graph, mmap=True)
        assert loaded.data_ptr() % 4 == remainder
        assert_bit_equal(loaded, weight)


def bound_gradients(message, shift):
    model = network(shift)
    backpropagate(gw.loads(message, model=model))
    return gradients_of(dict(model.named_parameters()))


@both_routes
@pytest.mark.parametrize(("sender", "reader"), [(1, 0), (0, 2), (1, 3)])
def test_weights_by_reference_stay_at_home_and_bind(route, sender, reader):
    model, x = network(sender), torch.randn(8, 64, requires_grad=True)
    y, message = send(route, lambda: model(x), model=model, weights="ref")
    assert len(message) < model[0].weight.nbytes
    backpropagate(y)
    expected = gradients_of(dict(model.named_parameters()))
    assert_bit_equal(in_fresh_process(bound_gradients, message, reader), expected)


@both_routes
def test_frozen_weights_stay_at_home_too(route):
    model, x = network(1).requires_grad_(False), torch.randn(8, 64, requires_grad=True)
    _, message = send(route, lambda: model(x), model=model, weights="ref")
    assert len(message) < model[0].weight.nbytes


@both_routes
@pytest.mark.parametrize("weights", ["embed", "ref"])
def test_a_saved_view_is_guarded_by_the_readers_weight(route, weights):
    model, own, x = network(1), network(2), torch.randn(8, 64, requires_grad=True)
    loaded = gw.loads(send(route, lambda: model(x), model=model, weights=weights)[1], model=own)
    with torch.no_grad():
        own[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loaded.sum().backward()


def test_a_checkpoint_holds_a_tied_weight_once(tmp_path):
    model, resumed = network(1), network(3)
    for parameter in resumed.parameters():
        parameter.data.zero_()
    gw.save_checkpoint(tmp_path / "moved.gw", model)
    gw.save_checkpoint(tmp_path / "aligned.gw", network(0))
    assert (tmp_path / "moved.gw").stat().st_size == (tmp_path / "aligned.gw").stat().st_size
    gw.load_checkpoint(tmp_path / "moved.gw", resumed)
    assert_bit_equal(dict(resumed.state_dict()), dict(model.state_dict()))


def test_a_stage_keeps_its_tie():
    model, x = network(1), torch.randn(8, 64)
    model[3].weight = model[0].weight
    stage = round_trip(gw.stage(model, (x,)))
    assert stage.get_parameter("3.weight") is stage.get_parameter("0.weight")
    assert_bit_equal(stage(x), model(x))
