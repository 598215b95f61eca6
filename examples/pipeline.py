"""A two-stage pipeline with micro-batches, over torch.distributed.

    torchrun --standalone --nproc-per-node 2 examples/pipeline.py

The first stage sends all its micro-batches before it waits for a gradient, so the stages overlap.
"""

import torch
import torch.distributed as dist
from torch import nn

import gradwire as gw

STEPS, MICRO_BATCHES = 100, 4


def run_first_stage(link: gw.Link) -> None:
    stage = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 128))
    optimizer = torch.optim.Adam(stage.parameters(), lr=3e-3)
    for _ in range(STEPS):
        batch = torch.randn(256, 16)
        tickets = [link.send((stage(x), x.sin().sum(1))) for x in batch.chunk(MICRO_BATCHES)]
        for ticket in tickets:
            ticket.backward()
        optimizer.step()
        optimizer.zero_grad()


def run_last_stage(link: gw.Link) -> None:
    stage = nn.Sequential(nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 1))
    optimizer = torch.optim.Adam(stage.parameters(), lr=3e-3)
    for step in range(STEPS):
        total = 0.0
        for _ in range(MICRO_BATCHES):
            h, target = link.recv()
            loss = nn.functional.mse_loss(stage(h).squeeze(1), target) / MICRO_BATCHES
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0 or step == STEPS - 1:
            print(f"step {step}: loss {total:.3f}")


def main() -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    with gw.Link.from_group(1 - rank) as link:
        (run_first_stage if rank == 0 else run_last_stage)(link)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
