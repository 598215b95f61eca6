"""How many round trips a training step through a Remote waits for.

The same steps run through a relay with and without a delay. The time that the delay adds to a step,
divided by the delay, is the count. Steps run in a row, so a wait that is put off counts too.
"""

from functools import partial

from torch import nn

import gradwire as gw
from benchmarks.harness import best_times, print_table
from benchmarks.relays import Delay
from benchmarks.servers import running, served_both_ways
from benchmarks.small_model import loss_of, make_batch, make_half, make_optimizer

ROUND_TRIP = 0.04


def count_round_trips(address: str, steps: int, rounds: int) -> dict[str, float]:
    relay, batch = Delay(address, 0), make_batch()
    with gw.Remote(relay.address) as remote:
        model = nn.Sequential(make_half(), remote)
        optimizer = make_optimizer(model.parameters())

        def step(round_trip: float, clips: bool) -> None:
            relay.round_trip = round_trip
            optimizer.zero_grad()
            loss_of(model(batch)).backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

        def count(clips: bool) -> float:
            delays = {"near": partial(step, 0, clips), "far": partial(step, ROUND_TRIP, clips)}
            times = best_times(delays, rounds=rounds, calls=steps)
            return (times["far"] - times["near"]) / ROUND_TRIP

        return {"a step": count(False), "with `clip_grad_norm_`": count(True)}


def main(steps: int = 10, rounds: int = 5) -> None:
    with running(served_both_ways(make_half, make_optimizer)) as servers:
        counts = {
            name: count_round_trips(server.address, steps, rounds)
            for name, server in servers.items()
        }
    print_table(
        "Round trips that a training step waits for",
        ["Served with", *next(iter(counts.values()))],
        [[name, *(f"{each:.1f}" for each in row.values())] for name, row in counts.items()],
    )


if __name__ == "__main__":
    main()
