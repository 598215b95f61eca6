"""Three processes train one model, and end with the bits of one-process training."""

import contextlib
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import Peer, join_group, sgd, weights_of

STEPS = 50


def make_parts():
    torch.manual_seed(1)
    return [
        nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)),
        nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Flatten()),
        nn.Sequential(nn.GELU(), nn.Linear(64, 16), nn.LayerNorm(16), nn.Linear(16, 3)),
    ]


def batches():
    generator = torch.Generator().manual_seed(2)
    for step in range(STEPS):
        rows = 2 + step % 5
        images = torch.randn(rows, 2, 8, 8, generator=generator)
        yield images, torch.randint(3, (rows,), generator=generator)


def train(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for images, labels in batches():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()


def open_link(rank, other, transport, folder):
    if transport == "gloo":
        return gw.Link.from_group(other)
    address = folder / f"socket{max(rank, other)}"
    return gw.connect(address) if rank < other else gw.listen(address).accept()


def run_with_links(rank, part, transport, folder):
    optimizer = torch.optim.Adam(part.parameters(), lr=0.01)
    before = open_link(rank, rank - 1, transport, folder) if rank > 0 else None
    after = open_link(rank, rank + 1, transport, folder) if rank < 2 else None
    for images, labels in batches():
        optimizer.zero_grad()
        if before is not None:
            images, labels = before.recv()
        if after is None:
            nn.functional.cross_entropy(part(images), labels).backward()
        else:
            after.send((part(images), labels)).backward()
        optimizer.step()


def run_with_remotes(pipe, rank, part, transport):
    model = part
    if rank < 2:
        remote = gw.Remote(gw.Link.from_group(rank + 1) if transport == "gloo" else pipe.recv())
        model = nn.Sequential(part, remote)
    if rank == 0:
        train(model)
    else:
        address = gw.Link.from_group(rank - 1) if transport == "gloo" else 0
        optimizer = torch.optim.Adam(part.parameters(), lr=0.01)
        gw.serve(model, address, optimizer=optimizer, ready=pipe.send)
    if rank < 2:
        remote.close()


def run_part(pipe, rank, style, transport, folder):
    part = make_parts()[rank]
    if transport == "gloo":
        join_group(rank, 3, folder / "store")
    if style == "links":
        run_with_links(rank, part, transport, folder)
    else:
        run_with_remotes(pipe, rank, part, transport)
    pipe.send(weights_of(part))


@pytest.fixture(scope="module")
def expected():
    parts = make_parts()
    train(nn.Sequential(*parts))
    return [weights_of(part) for part in parts]


@pytest.mark.parametrize("transport", ["sockets", "gloo"])
@pytest.mark.parametrize("style", ["links", "remotes"])
def test_fifty_steps_are_bit_equal(style, transport, expected, tmp_path):
    needs_addresses = (style, transport) == ("remotes", "sockets")
    with contextlib.ExitStack() as stack:
        peers = [
            stack.enter_context(Peer(run_part, rank, style, transport, tmp_path))
            for rank in range(3)
        ]
        if needs_addresses:
            peers[1].tell(peers[2].hear())
            peers[0].tell(peers[1].hear())
        for rank, peer in enumerate(peers):
            if needs_addresses and rank > 0:
                peer.signal(signal.SIGTERM)
            assert peer.hear() == expected[rank]
        assert [peer.exit_status() for peer in peers] == [0, 0, 0]


def make_stages():
    torch.manual_seed(3)
    return nn.Linear(4, 4), nn.Sequential(nn.Tanh(), nn.Linear(4, 2))


def shard(replica, step):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(10 * step + replica))


def run_replica(pipe, rank, folder):
    join_group(rank, 4, folder / "store")
    stage, replica = divmod(rank, 2)
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    part = make_stages()[stage]
    wrapped = nn.parallel.DistributedDataParallel(part, process_group=groups[stage])
    optimizer = sgd(part)
    with gw.Link.from_group((rank + 2) % 4) as link:
        for step in range(5):
            optimizer.zero_grad()
            if stage == 0:
                link.send(wrapped(shard(replica, step))).backward()
            else:
                wrapped(link.recv()).square().mean().backward()
            optimizer.step()
    pipe.send([parameter.tolist() for parameter in part.parameters()])
    dist.destroy_process_group()


def test_stages_wrapped_in_distributed_data_parallel(tmp_path):
    stages = make_stages()
    whole = nn.Sequential(*stages)
    optimizer = sgd(whole)
    for step in range(5):
        optimizer.zero_grad()
        whole(torch.cat([shard(0, step), shard(1, step)])).square().mean().backward()
        optimizer.step()
    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(Peer(run_replica, rank, tmp_path)) for rank in range(4)]
        found = [[torch.tensor(values) for values in peer.hear()] for peer in peers]
        assert [peer.exit_status() for peer in peers] == [0] * 4
    assert_bit_equal([found[0], found[2]], [found[1], found[3]])
    torch.testing.assert_close(found[0] + found[2], [each.detach() for each in whole.parameters()])


def run_ring(pipe, rank, folder):
    join_group(rank, 3, folder / "store")
    after, before = gw.Link.from_group((rank + 1) % 3), gw.Link.from_group((rank - 1) % 3)
    x = torch.full((6 << 20,), float(rank), requires_grad=True)
    ticket = after.send(x * 1)
    before.recv().square().sum().backward()
    ticket.backward()
    with pytest.raises(ValueError, match="cannot link to rank"):
        gw.Link.from_group(rank)
    pipe.send(torch.equal(x.grad, 2 * x))


def test_a_ring_of_large_messages_over_gloo(tmp_path):
    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(Peer(run_ring, rank, tmp_path)) for rank in range(3)]
        assert [peer.hear() for peer in peers] == [True] * 3
        assert [peer.exit_status() for peer in peers] == [0] * 3
