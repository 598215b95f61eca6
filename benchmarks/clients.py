"""A server's CPU time for a training step, with one client and with many.

Each client is a thread of this process, with a Remote and a connection of its own. They all train
the server's one module, which has its own optimizer. A server spins while it waits for a quick
peer, which adds to the baseline, so one client is also measured at a distance.
"""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import gradwire as gw
from benchmarks.harness import print_times
from benchmarks.relays import Delay
from benchmarks.servers import Server, running, serve_module
from benchmarks.small_model import loss_of, make_batch, make_half, make_optimizer

BASELINE = "one client"

Train = Callable[[int], None]


class Crowd(NamedTuple):
    connected: int
    training: int
    round_trip: float = 0


def make_client(remote: gw.Remote) -> Train:
    optimizer, batch = make_optimizer(remote.parameters()), make_batch().requires_grad_()

    def train(steps: int) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            loss_of(remote(batch)).backward()
            optimizer.step()

    return train


def cpu_time_of_a_step(
    server: Server, clients: list[Train], steps: int, threads: ThreadPoolExecutor
) -> float:
    share = steps // len(clients)
    start = server.cpu_time()
    list(threads.map(lambda train: train(share), clients))
    return (server.cpu_time() - start) / (share * len(clients))


def main(many: int = 200, steps: int = 600, rounds: int = 6) -> None:
    crowds = {
        BASELINE: Crowd(connected=1, training=1),
        "one client, at a 1 ms round trip": Crowd(connected=1, training=1, round_trip=1e-3),
        f"{many} clients, all training": Crowd(connected=many, training=many),
        f"{many} clients, one training": Crowd(connected=many, training=1),
    }
    far_side = partial(serve_module, make_half, make_optimizer, limits=gw.Limits(connections=many))
    with running(dict.fromkeys(crowds, far_side)) as servers, contextlib.ExitStack() as stack:
        threads, turns = stack.enter_context(ThreadPoolExecutor(many)), {}
        for name, (connected, training, round_trip) in crowds.items():
            server = servers[name]
            address = Delay(server.address, round_trip).address if round_trip else server.address
            remotes = [stack.enter_context(gw.Remote(address)) for _ in range(connected)]
            clients = [make_client(remote) for remote in remotes]
            turns[name] = partial(cpu_time_of_a_step, server, clients[:training], steps, threads)
        # Each server has a clock of its own, which `best_times` has no place for.
        samples = [{name: turn() for name, turn in turns.items()} for _ in range(rounds)]
    times = {name: min(sample[name] for sample in samples) for name in crowds}
    print_times("The server's CPU time for one training step", times, baseline=BASELINE)


if __name__ == "__main__":
    main()
