"""Links that carry more than a plain cut: graphs, programs, coded values and device memory."""

import copy
import dataclasses
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradwire as gw
from gradwire._transport import nccl
from support import host_device
from support.compare import assert_bit_equal, backpropagate, gradients_of
from support.links import Peer, join_group, linked, serving
from support.models import small_network
from support.processes import in_fresh_process


def test_a_graph_is_refused_and_both_sides_hear_why():
    with linked() as (near, far):
        ticket = near.send(nn.Linear(2, 2)(torch.ones(2)), graph=True)
        for wait in (far.recv, ticket.backward):
            with pytest.raises(gw.GraphError, match="accept_graph=True"):
                wait()
        near.send("still open")
        assert far.recv() == "still open"


@pytest.mark.filterwarnings("ignore:a Ticket was dropped")
def test_a_program_is_refused_unless_accepted():
    x = torch.randn(2, 3)
    stage = gw.stage(nn.Linear(3, 2), (x,))
    with serving(lambda module, x: module(x)) as address:  # noqa: SIM117
        with pytest.raises(gw.GraphError, match="accept_graph=True"):
            gw.Remote(address)(stage, x)
    with linked(accept_graph=True) as (near, far):
        near.send(stage)
        assert_bit_equal(far.recv()(x), stage(x))


@pytest.mark.parametrize("passes", [0, 1, 2])
def test_an_accepted_graph_sends_its_leaves_gradients_home(passes):
    front, x = small_network(), torch.randn(6, 4)
    h = front(x)
    for _ in range(passes):
        backpropagate(h, retain_graph=True)
    expected = gradients_of(front)
    front.zero_grad()
    with linked(accept_graph=True) as (near, far):
        ticket = near.send(h, graph=True, model=front)
        received = far.recv()
        assert received.grad_fn.name() == h.grad_fn.name()
        for number in range(passes):
            backpropagate(received, retain_graph=number < passes - 1)
        del received
        assert ticket.backward() is (passes > 0)
    assert_bit_equal(gradients_of(front), expected)


def test_a_record_with_weights_by_reference():
    front, x = small_network(), torch.randn(6, 4)
    bound = copy.deepcopy(front)
    with gw.record(front) as record:
        h = front(x)
    with linked(accept_graph=True) as (near, far):
        ticket = near.send(h, graph=True, record=record, model=front, weights="ref")
        backpropagate(far.recv(model=bound))
        ticket.backward()
    found = gradients_of(front)
    front.zero_grad()
    backpropagate(h)
    assert_bit_equal([found, gradients_of(bound)], [gradients_of(front)] * 2)


def test_a_cut_never_takes_over_the_receiver_s_own_weight():
    front = nn.Linear(2, 2)
    own = copy.deepcopy(front)
    with linked() as (near, far):
        ticket = near.send([front.weight, front(torch.ones(2))], model=front)
        for wait in (lambda: far.recv(model=own), ticket.backward):
            with pytest.raises(gw.GraphError, match="'weight' is both in the cut and bound"):
                wait()
        del ticket
        assert not near._mailboxes.abandoned
    assert own.weight.is_leaf


def test_a_graph_that_continues_across_a_link_cannot_travel():
    x = torch.ones(2, requires_grad=True)
    with linked() as (near, far):
        ticket = near.send(x * 2)
        h = far.recv().sin()
        with pytest.raises(gw.GraphError, match="another process"):
            gw.dumps(h)
        h.sum().backward()
        ticket.backward()
    assert_bit_equal(x.grad, 2 * (2 * x).cos())


def test_leaves_parameters_and_retained_gradients_go_home():
    weight, x = nn.Parameter(torch.randn(3)), torch.randn(3, requires_grad=True)
    h = x * 2
    h.retain_grad()
    with serving(lambda a, b, c: (a * b * c).sum()) as address:
        gw.Remote(address)(weight, x, h).backward()
        with torch.no_grad():
            assert not gw.Remote(address)(weight, x, h).requires_grad
    assert_bit_equal([weight.grad, h.grad], [x * h, weight * x])
    torch.testing.assert_close(x.grad, 4 * weight * x)


def test_a_sparse_gradient_comes_home_sparse():
    table = torch.randn(9, 2, requires_grad=True)
    with serving(lambda t: nn.functional.embedding(torch.tensor([4]), t, sparse=True)) as address:
        gw.Remote(address)(table).sum().backward()
    assert table.grad.is_sparse
    assert table.grad.to_dense().sum(1).tolist() == [0, 0, 0, 0, 2, 0, 0, 0, 0]


@dataclasses.dataclass
class Batch:
    h: torch.Tensor


def test_classes_are_rebuilt_only_when_allowed():
    with linked() as (near, far):
        for _ in range(2):
            near.send(Batch(torch.ones(1)))
        assert isinstance(far.recv(), dict)
        with pytest.raises(TypeError, match="does not take key"):
            far.recv(key="secret")
        assert isinstance(far.recv(allow=[Batch]), Batch)


def test_what_cannot_travel_is_named_and_costs_nothing():
    with linked() as (near, far):
        with pytest.raises(gw.GraphError, match=r"obj\['bad'\]"):
            near.send({"bad": object()})
        with pytest.raises(TypeError, match="send does not take replies"):
            near.send(0, replies=False)
        near.send(1)
        assert far.recv() == 1


@pytest.mark.parametrize("size", [300, 100_000])
@pytest.mark.parametrize("codec", ["sparse", "zstd", "bf16"])
def test_codecs_work_in_both_directions(codec, size):
    def coded(tensor):
        return tensor.bfloat16().float() if codec == "bf16" else tensor

    x, weight = torch.randn(size, requires_grad=True), torch.randn(size)
    with serving(lambda h: h * weight, codec=codec) as address:
        y = gw.Remote(address, codec=codec)(x.relu())
        assert_bit_equal(y, coded(coded(x.relu()) * weight))
        y.backward(weight)
    assert_bit_equal(x.grad, torch.where(x > 0, coded(coded(weight) * weight), 0))


def train_on_a_device():
    host_device.install()
    back = nn.Linear(3, 2)
    x = torch.randn(4, 3, requires_grad=True)
    expected = torch.autograd.grad(back(x).sum(), x)[0]
    on_device = x.detach().to("host").requires_grad_()
    with serving(back) as address:
        y = gw.Remote(address)(on_device)
        y.backward(torch.ones(4, 2).to("host"))
    assert (y.device.type, on_device.grad.device.type) == ("host", "host")
    assert_bit_equal(on_device.grad.cpu(), expected)


def test_tensors_land_on_the_device_of_whoever_uses_them():
    in_fresh_process(train_on_a_device)


def awkward_message(x):
    h = x * 2
    return [h[:4], h[2:], x.sin().T, x[0].expand(3, 5), torch.arange(3), x[:0], x[1].sum(), "text"]


def awkward_loss(message):
    message[0].mul_(3)
    return sum((each * each).sum() for each in message[:-1])


def join_with_lanes(rank, folder):
    """gloo and the CPU stand in for NCCL and a GPU."""
    join_group(rank, 2, folder / "store")
    nccl.backend_of = lambda _: nccl.Backend(torch.device("cpu"), dist.ProcessGroupGloo)


def run_with_lanes(pipe, rank, folder):
    join_with_lanes(rank, folder)
    carried, send = [], nccl.NcclTransport.send
    nccl.NcclTransport.send = lambda self, memory: carried.append(len(memory)) or send(self, memory)
    inputs = [torch.randn(rows, 5, requires_grad=True) for rows in (6, 50_000, 7)]
    with gw.Link.from_group(1 - rank) as link:
        tickets = [link.send(awkward_message(x)) for x in inputs]
        for message in reversed([link.recv() for _ in inputs]):
            assert [each.stride() for each in message[2:4]] == [(1, 5), (0, 1)]
            awkward_loss(message).backward()
        for ticket, x in zip(tickets, inputs, strict=True):
            ticket.backward()
            expected = torch.autograd.grad(awkward_loss(awkward_message(x)), x)[0]
            torch.testing.assert_close(x.grad, expected)
    pipe.send(len(carried))


def test_device_memory_goes_by_its_own_lanes(tmp_path):
    with Peer(run_with_lanes, 0, tmp_path) as first, Peer(run_with_lanes, 1, tmp_path) as second:
        assert (first.hear(), second.hear()) == (6, 6)
        assert (first.exit_status(), second.exit_status()) == (0, 0)


def values_for_lanes():
    torch.manual_seed(0)
    waves, grid = torch.randn(3, dtype=torch.complex128), torch.randn(4, 6)
    return {
        "odd sizes": [torch.ones(3, dtype=torch.bool), torch.tensor(7, dtype=torch.int16), waves],
        "lazy": [waves.conj(), (waves * 2).conj().imag],
        "gaps and overlaps": [grid[:, ::2], grid.unfold(1, 3, 1), grid.view(torch.int32)[1]],
        "others": [grid.bfloat16(), grid.relu().to_sparse()],
    }


def send_and_close_at_once(pipe, rank, folder):
    join_with_lanes(rank, folder)
    with gw.Link.from_group(1 - rank) as link:
        if rank == 0:
            link.send(values_for_lanes())
        else:
            # The last transfer ends after the stream does.
            nccl.NcclTransport._synchronize = lambda _: time.sleep(0.3)
            assert_bit_equal(list(link), [values_for_lanes()])


def test_lanes_deliver_any_values_before_a_close(tmp_path):
    run = send_and_close_at_once
    with Peer(run, 0, tmp_path) as first, Peer(run, 1, tmp_path) as second:
        assert (first.exit_status(), second.exit_status()) == (0, 0)


def answer_before_anyone_reads(pipe, rank, folder):
    join_with_lanes(rank, folder)
    x = torch.ones(2, requires_grad=True)
    with gw.Link.from_group(1 - rank, timeout=20) as link:
        if rank == 0:
            tickets = [link.send(x * 2) for _ in range(150)]
            dist.barrier()
            assert all(ticket.backward() for ticket in tickets)
            assert x.grad.tolist() == [300, 300]
        else:
            for _ in range(150):
                link.recv().sum().backward()
            dist.barrier()


def test_many_small_answers_may_wait_over_a_group(tmp_path):
    run = answer_before_anyone_reads
    with Peer(run, 0, tmp_path) as first, Peer(run, 1, tmp_path) as second:
        assert (first.exit_status(), second.exit_status()) == (0, 0)


def packets_of_every_size():
    torch.manual_seed(0)
    sizes = [0, 5, 60_000, 1 << 16, 70_000, 9, 1 << 20, 3, (3 << 20) + 1, 1, 2, 40_000]
    return [torch.randint(256, (size,), dtype=torch.uint8) for size in sizes]


def exchange_at_every_pace(pipe, rank, folder):
    """The pauses hand the waiting from the reader to the stream's thread, and back."""
    join_group(rank, 2, folder / "store")
    with gw.Link.from_group(1 - rank, timeout=30) as link:
        for pause in (0, 0.002, 0.025):
            for values in packets_of_every_size():
                if rank == 0:
                    link.send(values)
                    assert torch.equal(link.recv(), values)
                else:
                    link.send(link.recv())
                time.sleep(pause * rank)
        with pytest.raises(gw.LinkTimeout):
            link.recv(timeout=0.05)
        dist.barrier()
        # Both send more than the windows hold, and then less than that with nobody reading.
        link.send(torch.full((10 << 20,), rank, dtype=torch.int32))
        assert link.recv().eq(1 - rank).all()
        for values in packets_of_every_size() * 3:
            link.send(values)
        dist.barrier()
        assert_bit_equal([link.recv() for _ in range(36)], packets_of_every_size() * 3)
        dist.barrier()


def test_a_group_keeps_bytes_in_order_at_every_pace(tmp_path):
    run = exchange_at_every_pace
    with Peer(run, 0, tmp_path) as first, Peer(run, 1, tmp_path) as second:
        assert (first.exit_status(), second.exit_status()) == (0, 0)


def interrupt_after_quick_steps(pipe, rank, folder):
    join_group(rank, 2, folder / "store")
    link = gw.Link.from_group(1 - rank, timeout=1000)
    for number in range(50):
        link.send(number)
        assert link.recv() == number
    if rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(gw.LinkError if rank else KeyboardInterrupt):
        link.recv()
    dist.barrier()


def test_ctrl_c_ends_a_wait_over_a_group_and_leaves_the_job_s_own(tmp_path):
    run = interrupt_after_quick_steps
    with Peer(run, 0, tmp_path) as first, Peer(run, 1, tmp_path) as second:
        assert (first.exit_status(), second.exit_status()) == (0, 0)


def close_at_the_same_moment(pipe, rank, folder):
    join_group(rank, 2, folder / "store")
    for lag in range(30):
        with gw.Link.from_group(1 - rank) as link:
            link.send(rank)
            assert link.recv() == 1 - rank
            time.sleep(rank * lag / 1000)


def test_a_goodbye_that_comes_too_late_over_a_group_is_no_lost_message(tmp_path):
    run = close_at_the_same_moment
    with Peer(run, 0, tmp_path) as first, Peer(run, 1, tmp_path) as second:
        assert (first.exit_status(), second.exit_status()) == (0, 0)
