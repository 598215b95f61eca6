"""What NCCL and torchrun ask of a link between ranks. gloo and the CPU stand in for NCCL and
GPUs."""

import os
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import gradwire as gw
from gradwire._transport import nccl
from support.links import Peer, join_group, strike_self
from support.processes import in_fresh_process


class WatchedGroup:
    """Fails if its process has two transfers under way."""

    alone = threading.Lock()

    def __init__(self, *arguments):
        self.group = dist.ProcessGroupGloo(*arguments)

    def abort(self):
        self.group.abort()

    def send(self, *arguments):
        return self._start(self.group.send, arguments)

    def recv(self, *arguments):
        return self._start(self.group.recv, arguments)

    def _start(self, transfer, arguments):
        assert self.alone.acquire(blocking=False), "two transfers at once"
        work = transfer(*arguments)

        def wait(timeout):
            work.wait(timeout)
            time.sleep(0.002)
            self.alone.release()

        return SimpleNamespace(wait=wait)


def join_watched(rank, size, folder):
    join_group(rank, size, folder / "store")
    nccl.backend_of = lambda _: nccl.Backend(torch.device("cpu"), WatchedGroup)


def exchange_in_a_ring(pipe, rank, folder):
    join_watched(rank, 3, folder)
    links = {peer: gw.Link.from_group(peer, timeout=20) for peer in range(3) if peer != rank}
    for step in range(10):
        for link in links.values():
            link.send(torch.tensor([rank, step]))
    for peer, link in links.items():
        assert [link.recv().tolist() for _ in range(10)] == [[peer, step] for step in range(10)]
    dist.barrier()
    for link in links.values():
        link.close()


def test_a_process_runs_one_transfer_at_a_time_and_a_ring_does_not_stall(tmp_path):
    run = exchange_in_a_ring
    with Peer(run, 0, tmp_path) as a, Peer(run, 1, tmp_path) as b, Peer(run, 2, tmp_path) as c:
        assert [each.exit_status() for each in (a, b, c)] == [0, 0, 0]


def lose_a_peer_in_a_transfer(pipe, rank, folder):
    join_watched(rank, 2, folder)
    if rank == 0:
        WatchedGroup.send = lambda *_: strike_self("killed")
    link = gw.Link.from_group(1 - rank, timeout=20)
    if rank == 0:
        link.send(torch.ones(3))
    with pytest.raises(gw.LinkError):
        link.recv()
    pipe.send(nccl._transferring.acquire(timeout=20))


def test_a_peer_lost_in_a_transfer_is_an_error_and_frees_the_device(tmp_path):
    run = lose_a_peer_in_a_transfer
    with Peer(run, 0, tmp_path), Peer(run, 1, tmp_path) as survivor:
        assert survivor.hear() is True


def choose_a_backend(folder):
    # torch gives a group with no named backend NCCL where it finds a GPU, and calls it "undefined".
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(init_method=f"file://{folder}/store", rank=0, world_size=1)
    assert nccl.backend_of(None) is None
    dist.distributed_c10d._world.pg_backend_config[dist.group.WORLD] = "cuda:nccl"
    torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 1
    dist.ProcessGroupNCCL = lambda *_: os.environ["TORCH_NCCL_BLOCKING_WAIT"]
    backend, before = nccl.backend_of(None), dict(os.environ)
    assert (backend.device, backend.make_group()) == (torch.device("cuda", 1), "1")
    assert os.environ == before


def test_a_group_that_chose_nccl_gets_it_without_a_watchdog(tmp_path):
    in_fresh_process(choose_a_backend, tmp_path)


def run_an_attempt(pipe, rank, port, attempt):
    """Only the link uses the store that outlives the attempt."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=2)
    dist.ProcessGroup.get_group_store = lambda _: store
    time.sleep(0.2 * rank)  # The other finds the keys of the earlier attempt.
    link = gw.Link.from_group(1 - rank, timeout=10)
    link.send(attempt)
    heard = link.recv()
    if rank == 0:
        link = [link, gw.Link.from_group(1)]  # Its peer ends before it makes this one.
    pipe.send(heard)
    pipe.recv()


def test_ranks_find_each_other_after_a_restart():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for attempt in "first", "second":
        with (
            Peer(run_an_attempt, 0, store.port, attempt) as a,
            Peer(run_an_attempt, 1, store.port, attempt) as b,
        ):
            assert (a.hear(), b.hear()) == (attempt, attempt)
