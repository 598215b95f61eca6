"""The CPU time that each side spends on the ops of an offloaded model.

The models are deep and narrow, so they do almost no arithmetic. What is left is the cost that a
real model has beside a fast GPU.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import gradwire as gw
from benchmarks.harness import milliseconds, print_table
from benchmarks.offload import TOKEN, make_step, work
from benchmarks.servers import running

Task = Callable[[], object]


def narrow_model(kind: str, layers: int) -> nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    tokens = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **heads, **tokens))


def layers_of(model: nn.Module) -> nn.ModuleList:
    return next(each for each in model.modules() if isinstance(each, nn.ModuleList))


def next_token(model: nn.Module, mode: Callable[[], Any]) -> Task:
    """Each call reads one more token, so the cache has a length that it never had before."""
    model.eval()
    ids, cache = torch.tensor([[5]]), None

    def step() -> None:
        nonlocal ids, cache
        with mode():
            output = model(ids, past_key_values=cache, use_cache=True)
            ids, cache = output.logits.argmax(-1), output.past_key_values

    return step


def tasks_for(model: nn.Module) -> Iterator[tuple[str, Task]]:
    yield "a token", next_token(model, torch.no_grad)
    yield "a token under `inference_mode`", next_token(model, torch.inference_mode)
    yield "an AdamW step", make_step(model, 8)


def cost_of(task: Task, clocks: list[Callable[[], float]]) -> list[float]:
    starts = [clock() for clock in clocks]
    task()
    return [clock() - start for clock, start in zip(clocks, starts, strict=True)]


def main(
    kinds: tuple[str, ...] = ("llama", "gpt2", "phi3"), layers: int = 32, rounds: int = 40
) -> None:
    rows = []
    with running({"worker": work}) as servers:
        worker = servers["worker"]
        for kind in kinds:
            local, remote = narrow_model(kind, layers), narrow_model(kind, layers)
            session = gw.offload(layers_of(remote), worker.address, token=TOKEN)
            clocks = [worker.cpu_time, lambda of=session: of.sent_bytes, time.process_time]
            with contextlib.closing(session):
                pairs = zip(tasks_for(local), tasks_for(remote), strict=True)
                for (name, local_task), (_, remote_task) in pairs:
                    costs = [
                        cost_of(local_task, clocks[2:]) + cost_of(remote_task, clocks)
                        for _ in range(rounds)
                    ]
                    alone, there, sent, here = torch.tensor(costs).median(0).values.tolist()
                    ratios = f"{here / alone:.2f}", f"{there / alone:.2f}"
                    rows.append((kind, name, milliseconds(alone), *ratios, f"{sent / 1000:.1f}"))
    header = ["Model", "", "ms in one process", "Client / that", "Worker / that", "KB sent"]
    print_table(f"Median CPU time, with {layers} layers of width 32 on a worker", header, rows)


if __name__ == "__main__":
    main()
