"""A training step of half of GPT-2, with the client's AdamW and with the server's.

The client has next to nothing of its own to compute, so a step's time is the served half's.
"""

import contextlib
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn
from transformers import GPT2Config
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

import gradwire as gw
from benchmarks.harness import best_times, print_times
from benchmarks.servers import running, serve_module

BASELINE = "the server's AdamW"


class Half(nn.Module):
    """Half of the blocks, with random weights."""

    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(GPT2Block(config, n) for n in range(config.n_layer // 2)))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.blocks(hidden)


def make_optimizer(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-4)


def make_step(half: nn.Module, hidden: Tensor) -> Callable[[], None]:
    model = nn.Sequential(nn.LayerNorm(hidden.shape[-1]), half).train()
    optimizer = make_optimizer(model.parameters())

    def step() -> None:
        model(hidden).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main(tokens: int = 128, rounds: int = 15, **sizes: int) -> None:
    config = GPT2Config(attn_implementation="sdpa", **sizes)
    make_half, hidden = partial(Half, config), torch.randn(1, tokens, config.n_embd)
    far_sides = {
        BASELINE: partial(serve_module, make_half, make_optimizer),
        "the client's AdamW": partial(serve_module, make_half, None),
    }
    with running(far_sides) as servers, contextlib.ExitStack() as stack:
        halves = {
            name: stack.enter_context(gw.Remote(server.address)) for name, server in servers.items()
        }
        halves["one process"] = make_half()
        steps = {name: make_step(half, hidden) for name, half in halves.items()}
        times = best_times(steps, rounds=rounds)
    title = f"One step of {config.n_layer // 2} GPT-2 blocks, on {tokens} tokens"
    print_times(title, times, baseline=BASELINE)


if __name__ == "__main__":
    main()
