"""One split training step between two processes on loopback, over a Link and over its rivals.

In every contender the front scales a tensor by a weight, the back does the same and takes the mean
as its loss, and the gradient returns and reaches the front's weight. That is as little computing
as a step can have, so the transport shows.
"""

import contextlib
import multiprocessing
import os
import socket
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.autograd as distributed_autograd
from torch import Tensor, nn
from torch.distributed import pipelining, rpc

import gradwire as gw
from benchmarks.harness import Prepared, best_times, print_times

# Bytes of activation, steps in a turn, and rounds.
SIZES = {"16 KiB": (16 << 10, 10, 200), "16 MiB": (16 << 20, 1, 30)}

Step = Callable[[], object]


class Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


PART = Scale()


def loss_of(h: Tensor) -> Tensor:
    return PART(h).mean()


def by_hand(rank: int, x: Tensor, send: Callable, receive: Callable) -> Step:
    """Both sides know the shape, nothing is checked, and a wait has no limit."""

    def front() -> None:
        h = PART(x)
        send(h.detach())
        receive(gradient := torch.empty_like(h))
        h.backward(gradient)

    def back() -> None:
        receive(h := torch.empty_like(x))
        loss_of(h.requires_grad_()).backward()
        send(h.grad)

    return back if rank else front


def over_socket(rank: int, x: Tensor, connected: socket.socket) -> Step:
    def send(tensor: Tensor) -> None:
        connected.sendall(tensor.numpy())

    def receive(tensor: Tensor) -> None:
        connected.recv_into(tensor.numpy(), 0, socket.MSG_WAITALL)

    return by_hand(rank, x, send, receive)


def over_gloo(rank: int, x: Tensor) -> Step:
    return by_hand(rank, x, lambda t: dist.send(t, 1 - rank), lambda t: dist.recv(t, 1 - rank))


def over_link(rank: int, x: Tensor, link: gw.Link) -> Step:
    if rank == 0:
        return lambda: link.send(PART(x)).backward()
    return lambda: loss_of(link.recv()).backward()


def over_pipelining(rank: int, x: Tensor) -> Step:
    stage = pipelining.PipelineStage(PART, rank, 2, torch.device("cpu"))
    schedule = pipelining.ScheduleGPipe(stage, 1, loss_fn=lambda y, _: y.mean())
    target = torch.zeros(1)
    return (lambda: schedule.step(target=target)) if rank else (lambda: schedule.step(x))


def over_rpc(x: Tensor) -> None:
    with distributed_autograd.context() as context:
        distributed_autograd.backward(context, [rpc.rpc_sync("1", loss_of, (PART(x),))])


class Ends:
    """One process's ends of all the transports."""

    def __init__(self, rank: int, folder: Path, pipe: Connection) -> None:
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["TP_SOCKET_IFNAME"] = "lo"
        self.rank = rank
        dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/rpc")
        rpc.init_rpc(str(rank), rank=rank, world_size=2, rpc_backend_options=options)
        self.group_link = gw.Link.from_group(1 - rank, timeout=600)
        if rank == 0:
            raw, linked, served = pipe.recv()
            self.socket, self.link = socket.create_connection(raw), gw.connect(linked)
            self.tcp_link = gw.connect(linked, shared_memory=False)
            self.remote = gw.Remote(served)
        else:
            raw, listener = socket.create_server(("127.0.0.1", 0)), gw.listen()

            def ready(served: str) -> None:
                pipe.send((raw.getsockname(), listener.address, served))

            server = {"module": loss_of, "address": 0, "ready": ready}
            threading.Thread(target=gw.serve, kwargs=server, daemon=True).start()
            self.socket, self.link = raw.accept()[0], listener.accept()
            self.tcp_link = listener.accept()
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def steps(self, size: int) -> dict[str, Step]:
        x, front = torch.randn(1, size // 4), self.rank == 0
        return {
            "raw socket": over_socket(self.rank, x, self.socket),
            "Link": over_link(self.rank, x, self.link),
            "Link over TCP": over_link(self.rank, x, self.tcp_link),
            "gloo": over_gloo(self.rank, x),
            "Link.from_group": over_link(self.rank, x, self.group_link),
            "pipelining": over_pipelining(self.rank, x),
            # These two have a server that needs no loop, and take the loss back to the client.
            "Remote": (lambda: self.remote(PART(x)).backward()) if front else bool,
            "RPC": (lambda: over_rpc(x)) if front else bool,
        }

    def close(self) -> None:
        self.group_link.close()
        rpc.shutdown()
        dist.destroy_process_group()


def run_back(folder: Path, pipe: Connection) -> None:
    with contextlib.closing(Ends(1, folder, pipe)) as ends:
        for size, *_ in SIZES.values():
            steps = ends.steps(size)
            while name := pipe.recv():
                steps[name]()
                for _ in range(pipe.recv()):
                    steps[name]()


def time_steps(
    steps: dict[str, Step], count: int, rounds: int, pipe: Connection
) -> dict[str, float]:
    def contender(name: str) -> Prepared:
        def warm_up() -> None:
            pipe.send(name)
            pipe.send(count)
            steps[name]()

        def run(_: None) -> None:
            for _ in range(count):
                steps[name]()

        return Prepared(warm_up, run)

    times = best_times({name: contender(name) for name in steps}, rounds=rounds)
    pipe.send(None)
    return {name: seconds / count for name, seconds in times.items()}


def main() -> None:
    processes = multiprocessing.get_context("spawn")
    pipe, far = processes.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        back = processes.Process(target=run_back, args=(Path(folder), far), daemon=True)
        back.start()
        with contextlib.closing(Ends(0, Path(folder), pipe)) as ends:
            for label, (size, count, rounds) in SIZES.items():
                times = time_steps(ends.steps(size), count, rounds, pipe)
                print_times(f"One step, {label} each way", times, baseline="raw socket")
                print(f"\nRPC / Link: {times['RPC'] / times['Link']:.2f}", end="; ")
                print(f"over TCP: {times['RPC'] / times['Link over TCP']:.2f}")
        back.join()


if __name__ == "__main__":
    main()
