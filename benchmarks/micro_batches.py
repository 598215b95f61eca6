"""A training step of several micro-batches on a long link: threads on one Remote, and pipelines.

The baseline is a pipeline written on Link that does what a Remote does: the outputs come back, and
the loss is computed here. One with the loss on the far side saves a round trip.
"""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from torch import Tensor, nn

import gradwire as gw
from benchmarks.harness import best_times, print_times
from benchmarks.relays import Delay
from benchmarks.servers import Ready, running, served_both_ways
from benchmarks.small_model import loss_of, make_batch, make_half, make_optimizer

ROUND_TRIP = 0.04
MICRO_BATCHES = 8
BASELINE = "pipeline on `Link`"

Step = Callable[[], None]


def run_far_stage(has_loss: bool, ready: Ready) -> None:
    back = make_half()
    optimizer = make_optimizer(back.parameters())
    with gw.listen() as listener:
        ready(listener.address)
        link = listener.accept()
    with contextlib.suppress(gw.LinkError):
        while True:
            optimizer.zero_grad()
            outputs = (back(link.recv()) for _ in range(MICRO_BATCHES))
            if has_loss:
                for output in outputs:
                    loss_of(output).backward()
            else:
                for ticket in [link.send(output) for output in outputs]:
                    ticket.backward()
            optimizer.step()


def over_link(link: gw.Link, batches: list[Tensor], has_loss: bool) -> Step:
    front = make_half()
    optimizer = make_optimizer(front.parameters())

    def step() -> None:
        optimizer.zero_grad()
        tickets = [link.send(front(batch)) for batch in batches]
        if has_loss:
            for _ in batches:
                loss_of(link.recv()).backward()
        for ticket in tickets:
            ticket.backward()
        optimizer.step()

    return step


def over_remote(remote: gw.Remote, batches: list[Tensor], map_batches: Callable) -> Step:
    model = nn.Sequential(make_half(), remote)
    optimizer = make_optimizer(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        list(map_batches(lambda batch: loss_of(model(batch)).backward(), batches))
        optimizer.step()

    return step


def main(steps: int = 2, rounds: int = 10) -> None:
    batches = [make_batch() for _ in range(MICRO_BATCHES)]
    modules = served_both_ways(make_half, make_optimizer)
    loss_is_far = {BASELINE: False, f"{BASELINE}, loss on the far side": True}
    stages = {name: partial(run_far_stage, is_far) for name, is_far in loss_is_far.items()}
    with running(stages | modules) as servers, contextlib.ExitStack() as stack:
        addresses = {
            name: Delay(server.address, ROUND_TRIP).address for name, server in servers.items()
        }
        threads = stack.enter_context(ThreadPoolExecutor(MICRO_BATCHES))
        contenders = {}
        for name, is_far in loss_is_far.items():
            link = stack.enter_context(gw.connect(addresses[name]))
            contenders[name] = over_link(link, batches, has_loss=not is_far)
        remotes = {name: stack.enter_context(gw.Remote(addresses[name])) for name in modules}
        for how, map_batches in {"on threads": threads.map, "in a loop": map}.items():
            for name, remote in remotes.items():
                contenders[f"`Remote` {how}, {name}"] = over_remote(remote, batches, map_batches)
        times = best_times(contenders, rounds=rounds, calls=steps)
    title = f"One step of {MICRO_BATCHES} micro-batches, at a {ROUND_TRIP * 1e3:.0f} ms round trip"
    print_times(title, times, baseline=BASELINE)


if __name__ == "__main__":
    main()
