"""A round of split learning, in which each of several clients takes one step.

Each client is a thread with a Remote of its own. Its front stands for a slow device: it sleeps, for
a third of its time in the forward and for the rest in the backward, so a client needs no core.
"""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from torch import nn

import gradwire as gw
from benchmarks.harness import best_times, print_times
from benchmarks.servers import running, serve_module
from benchmarks.small_model import loss_of, make_batch, make_half, make_optimizer

PARALLEL, IN_TURN, AT_WILL = "in parallel", "in turn", "all at once, with the server's turns"


def make_client(remote: gw.Remote, front_seconds: float) -> Callable[[], None]:
    front, batch = make_half(), make_batch()
    optimizer = make_optimizer(nn.Sequential(front, remote).parameters())

    def step() -> None:
        optimizer.zero_grad()
        time.sleep(front_seconds / 3)
        activations = front(batch)
        activations.register_hook(lambda _: time.sleep(front_seconds * 2 / 3))
        loss_of(remote(activations)).backward()
        optimizer.step()

    return step


def main(clients: int = 8, front_seconds: float = 0.05, rounds: int = 10) -> None:
    serve = partial(serve_module, make_half, make_optimizer)
    services = {PARALLEL: partial(serve, clients_per_step=clients), IN_TURN: serve}
    with running(services) as servers, contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(clients))

        def make_round(server: str, each: Callable[..., object]) -> Callable[[], object]:
            remotes = [gw.Remote(servers[server].address) for _ in range(clients)]
            steps = [make_client(stack.enter_context(x), front_seconds) for x in remotes]
            return lambda: list(each(lambda step: step(), steps))

        contenders = {
            PARALLEL: make_round(PARALLEL, threads.map),
            AT_WILL: make_round(IN_TURN, threads.map),
            IN_TURN: make_round(IN_TURN, map),
        }
        times = best_times(contenders, rounds=rounds)
    title = f"One round of {clients} clients, whose fronts take {front_seconds * 1e3:g} ms each"
    print_times(title, times, baseline=PARALLEL)


if __name__ == "__main__":
    main()
