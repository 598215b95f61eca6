"""A view with wide gaps costs its reader its own size, unless something depends on its strides."""

import random
import struct

import pytest
import torch
from torch import nn

import gradwire as gw
from support import host_device
from support.compare import assert_bit_equal, backpropagate, gradients_of
from support.links import serving
from support.processes import in_fresh_process
from support.routes import assert_crosses, both_routes, each_program, leaf, round_trip

SMALL = gw.Limits(tensor_bytes=1 << 16)


def table():
    return torch.randn(6, 20, 3000)


def axis_order(tensor):
    axes = [axis for axis in range(tensor.dim()) if tensor.size(axis) > 1]
    return sorted(axes, key=tensor.stride)


WINDOWS = {
    "window": lambda big: big[:, :, 5:33],
    "column": lambda big: big[:, :, 7],
    "narrow column": lambda big: big[1:2, :, 7:8],
    "tile": lambda big: big[1:4, 2:9, 100:200:3],
    "one sample": lambda big: big[:1, 2:9, 1:40:2],
    "permuted": lambda big: big[:, 3:6, :40].permute(2, 0, 1),
    "diagonal": lambda big: big.diagonal(0, 1, 2),
    "conjugate": lambda big: big.view(torch.complex64)[:, :, :3].conj(),
}


@each_program(WINDOWS)
def test_a_window_arrives_dense_with_its_dimensions_in_order(program):
    window = program(table())
    loaded = gw.loads(gw.dumps(window), limits=SMALL)
    assert_bit_equal(loaded, window)
    assert loaded.untyped_storage().nbytes() == window.nbytes
    assert axis_order(loaded) == axis_order(window)


def test_narrow_gaps_and_small_spans_keep_their_strides():
    views = [table()[:, :, :1000], torch.randn(10, 50)[:, 0]]
    assert [each.stride() for each in round_trip(views)] == [each.stride() for each in views]


@each_program(
    {
        "expanded": lambda big: big[0, :, None, :4].expand(20, 1000, 4),
        "sliding": lambda big: big.view(120, 3000)[:, :4].unfold(0, 50, 2),
    }
)
def test_repeats_stay_repeats(program):
    sent = program(table())
    message = gw.dumps(sent)
    loaded = gw.loads(message, limits=SMALL)
    for each in sent, loaded:
        each[1, 0, 0] = 5
    assert_bit_equal(loaded, sent)
    assert len(message) < 2500


@each_program(
    {
        "columns": lambda big: [big[:, :, :4], big[:, :, 4], big[:, :, -1]],
        "tiles": lambda big: [big[:3, :, :4], big[3:, :, :4], big[:, :9, 4:8], big[:, 9:, 4:8]],
        "row between": lambda big: [big[:, :, :4], big[2, 3, 10:50]],
    }
)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_windows_that_only_interleave_are_compact_too(program, requires_grad):
    views = program(table().requires_grad_(requires_grad) * 2)
    assert_bit_equal(gw.loads(gw.dumps(views, graph=False), limits=SMALL), views)


def random_view(big, chance):
    def part(size):
        start = chance.randrange(min(size, 8))
        return slice(start, start + chance.randint(1, 9), chance.randint(1, 3))

    return big[tuple(map(part, big.shape))].permute(chance.sample(range(3), 3))


def test_random_windows_overlap_just_where_they_did():
    chance, big = random.Random(0), torch.randn(12, 12, 200)
    for _ in range(300):
        views = [random_view(big, chance) for _ in range(chance.randint(1, 4))]
        loaded = round_trip(views)
        for group in views, loaded:
            for index, view in enumerate(group):
                view.add_(index + 1)
        assert_bit_equal(loaded, views)


def rounds_by_layout(window):
    product = window @ torch.linspace(-1, 1, window.size(-1))
    return window.sigmoid().sum() + window.sum(0).square().sum() + product.sin().sum()


def answer(message):
    window = gw.loads(message, limits=SMALL)
    loss = rounds_by_layout(window)
    loss.backward()
    return loss.detach(), gw.dumps_grads(window)


@each_program(
    {name: WINDOWS[name] for name in ("window", "column", "tile", "one sample", "permuted")}
)
def test_a_cut_at_a_window_gives_the_same_bits(program):
    x = table().requires_grad_()
    expected = rounds_by_layout(program(x * 2))
    window = program(x * 2)
    loss, reply = in_fresh_process(answer, gw.dumps(window, graph=False))
    gw.backward(window, reply)
    assert_bit_equal([loss, x.grad], [expected, *torch.autograd.grad(expected, x)])


def test_a_leaf_with_gaps_keeps_the_layout_of_its_gradient():
    weight = nn.Parameter(table()[0, :, :30].t())
    loaded = gw.loads(gw.dumps(weight), limits=SMALL)
    for each in weight, loaded:
        each.square().sum().backward()
    assert loaded.grad.stride() == weight.grad.stride()


class Head(nn.Module):
    def forward(self, window, scale):
        return rounds_by_layout(window) * scale


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_server_computes_the_same_bits_from_a_window(requires_grad):
    x, scale = table().requires_grad_(requires_grad), leaf()
    found = []
    with serving(Head(), limits=SMALL) as address, gw.Remote(address) as remote:
        for head in Head(), remote:
            x.grad = scale.grad = None
            backpropagate(loss := head(x[:, :, 5:33], scale))
            found.append([loss, gradients_of({"x": x, "scale": scale})])
    assert_bit_equal(*found)


@both_routes
def test_a_graph_keeps_the_strides_that_it_depends_on(route):
    def case():
        x = table()[0, :, :30].requires_grad_()
        return lambda: x.as_strided((20, 3), (3000, 2)).sin(), {"x": x}

    assert_crosses(route, case)


@both_routes
def test_a_window_beside_a_graph_is_compact(route):
    x, labels = leaf(3), table()[:, :, 0]
    with gw.record() as record:
        y = x.exp()
    message = gw.dumps((y, labels), record=record if route == "recorded" else None)
    assert_bit_equal(gw.loads(message, limits=SMALL), (y, labels))


OVERLAPPING = {
    "windows of columns": lambda table: [table[:, start : start + 4] for start in range(4)],
    "growing rows": lambda table: [table[:end, :6] for end in range(10, 16)],
    "a run among them": lambda table: [table[:, :6], table[:, 1:7], table[3]],
    "one view": lambda table: [table.as_strided((8, 8, 8), (4, 6, 10))],
}


def send_overlapping_views(name, on_device):
    table = torch.arange(160.0).view(16, 10) + 1000.25
    sent = OVERLAPPING[name](table.to(host_device.install()) if on_device else table)
    unsent = set(table.flatten().tolist())
    for view in OVERLAPPING[name](table):
        unsent -= set(view.flatten().tolist())
    message = gw.dumps(sent)
    assert unsent
    assert [value for value in unsent if struct.pack("f", value) in message] == []
    received = gw.loads(message, map_location="cpu")
    assert_bit_equal(received, OVERLAPPING[name](table))
    assert len({view.untyped_storage().data_ptr() for view in received}) == 1


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("name", OVERLAPPING)
def test_what_lies_between_overlapping_views_stays_at_home(name, on_device):
    in_fresh_process(send_overlapping_views, name, on_device)


def test_a_view_that_overlaps_itself_costs_what_it_spans():
    view = torch.arange(400_000.0).as_strided((10_000,) * 3, (4, 6, 10))
    received = gw.loads(gw.dumps(view))
    assert torch.equal(received[::999, ::777, -1], view[::999, ::777, -1])
