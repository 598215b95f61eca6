"""Which tensors go to an accelerator, and which thread runs their backward.

Each case runs on the stand-in device, and under `make test-gpu` on a real GPU.
"""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import gradwire as gw
from support import host_device
from support.links import linked, serving, sgd, train_step
from support.processes import in_fresh_process
from support.routes import ROUTES, send

CPU = torch.device("cpu")
CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def what_was_on_the_cpu_beside_an_accelerator_stays(device):
    mixed = gw.dumps([torch.tensor([3, 2]), torch.ones(2).to(device), torch.tensor(0.5)])

    def places(message, location):
        return [each.device for each in gw.loads(message, map_location=location)]

    assert places(mixed, device) == places(mixed, str(device)) == [CPU, device, CPU]
    assert places(mixed, lambda _: device) == places(mixed, {"cpu": device}) == [device] * 3
    assert places(mixed, "meta") == [torch.device("meta")] * 3
    assert places(gw.dumps([torch.tensor([3, 2]), torch.ones(2)]), device) == [device] * 2


@case
def a_graph_keeps_its_lengths_on_the_cpu(device):
    for route in ROUTES:
        for home, location in (device, device), (CPU, device), (device, lambda _: device):
            x = torch.randn(3, 2, 4).to(home).requires_grad_()

            def forward(x=x):
                return pack_padded_sequence(x * torch.tensor(2.0), torch.tensor([3, 2])).data

            y, message = send(route, forward, names={"x": x})
            received = gw.loads(message, map_location=location)
            assert (received.device, received.grad_fn._saved_result1.device) == (device, CPU)
            received.sum().backward()
            y.sum().backward()
            assert torch.equal(gw.leaves(received)["x"].grad.cpu(), x.grad.cpu())


@case
def a_packed_sequence_keeps_its_sizes_on_the_cpu(device):
    sent = pack_padded_sequence(torch.randn(3, 2, 4), torch.tensor([2, 3]), enforce_sorted=False)
    received = gw.loads(gw.dumps(sent), map_location=device)
    assert [each.device for each in received] == [device, CPU, device, device]
    assert torch.equal(received.batch_sizes, sent.batch_sizes)


@case
def attention_keeps_its_seeds_on_the_cpu(device):
    op = torch.ops.aten._scaled_dot_product_efficient_attention.default
    x = torch.randn(1, 2, 8, 8).to(device).requires_grad_()
    results = x.detach() * 2, x.new_zeros(1, 2, 32), torch.tensor(7), torch.tensor(8)
    y = gw._C.call_with_outputs(op, (x, x, x, None, True, 0.5), results, {"scale": 0.3})[0]
    for location in device, lambda _: device:
        node = gw.loads(gw.dumps(y), map_location=location).grad_fn
        assert (node._saved_philox_seed.device, node._saved_philox_offset.device) == (CPU, CPU)
        assert (node._saved_philox_seed, node._saved_scale) == (7, 0.3)


class Packing(nn.Linear):
    def forward(self, lengths, x, shift):
        packed = pack_padded_sequence(x + shift, lengths)
        padded, _ = pad_packed_sequence(packed._replace(data=super().forward(packed.data)))
        return padded.tensor_split(lengths[1:])[0], str(lengths.device)


@case
def a_server_packs_sequences_for_any_client(device):
    plain, lengths, x = Packing(4, 2), torch.tensor([3, 2]), torch.randn(3, 2, 4).requires_grad_()
    expected = plain(lengths, x, torch.arange(4))[0]
    expected.sum().backward()
    with serving(copy.deepcopy(plain).to(device)) as address:
        for home in device, CPU:
            sent = x.detach().to(home).requires_grad_()
            y, place_of_lengths = gw.Remote(address)(lengths, sent, torch.arange(4).to(home))
            assert y.device == home
            assert place_of_lengths == "cpu" or home == CPU
            y.sum().backward()
            torch.testing.assert_close([y.cpu(), sent.grad.cpu()], [expected, x.grad])


@case
def a_chain_of_servers_trains_in_one_process(device):
    plain = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).to(device)
    front, middle, back = copy.deepcopy(plain)
    x = torch.randn(3, 4).to(device)
    with serving(back, optimizer=sgd(back), timeout=10) as last:
        tier = nn.Sequential(middle, gw.Remote(last, timeout=10))
        with serving(tier, optimizer=sgd(tier), timeout=10) as address:
            split = nn.Sequential(front, gw.Remote(address, timeout=10))
            for model in plain, split:
                optimizer = sgd(model)
                for _ in range(2):
                    train_step(optimizer, model(x).square().sum())
            torch.testing.assert_close(split(x).cpu(), plain(x).cpu())


@case
def a_ticket_does_not_wait_for_the_devices_thread(device):
    held, finished = threading.Event(), threading.Event()
    x, other = (torch.ones(2).to(device).requires_grad_() for _ in range(2))
    waits = []
    blocked = other * 2
    blocked.register_hook(lambda _: (held.set(), waits.append(finished.wait(10)))[1])
    with linked() as (near, far):
        ticket = near.send(x * 3)
        far.recv().sum().backward()
        peer = threading.Thread(target=blocked.sum().backward)
        peer.start()
        assert held.wait(10)
        ticket.backward()
        finished.set()
        peer.join()
    assert (waits, x.grad.tolist()) == ([True], [3, 3])


def on_stand_in(check):
    torch.manual_seed(0)
    check(host_device.install())


@pytest.mark.parametrize("check", CASES)
def test_placement_on_the_stand_in(check):
    in_fresh_process(on_stand_in, check)


@pytest.mark.gpu
@pytest.mark.parametrize("check", CASES)
def test_placement_on_a_gpu(check):
    check(torch.device("cuda", 0))
