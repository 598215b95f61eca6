"""The CPU time that each side spends on the ops of an offloaded model.

The models are deep and narrow, so they do almost no arithmetic. What is left is the cost that a
real model has beside a fast GPU.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import gradwire as gw
from benchmarks.harness import best_times, in_new_process, milliseconds, print_table
from benchmarks.offload import TOKEN, make_step, work
from benchmarks.servers import running

Task = Callable[[], object]
Clocks = list[Callable[[], float]]


def narrow_model(kind: str, layers: int) -> nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    tokens = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **heads, **tokens))


def layers_of(model: nn.Module) -> nn.ModuleList:
    return next(each for each in model.modules() if isinstance(each, nn.ModuleList))


def next_token(
    model: nn.Module, mode: Callable[[], Any], prompt: int = 1, device: str = "cpu"
) -> Task:
    """Each call reads one more token, so the cache has a length that it never had before."""
    model.eval()
    ids, cache = torch.full((1, prompt), 5), None

    def step() -> None:
        nonlocal ids, cache
        with mode():
            output = model(ids.to(device), past_key_values=cache, use_cache=True)
            ids, cache = output.logits[:, -1:].argmax(-1).cpu(), output.past_key_values

    return step


def tasks_for(model: nn.Module) -> Iterator[tuple[str, Task]]:
    yield "a token", next_token(model, torch.no_grad)
    # The longer prompt keeps it from using the plans that were made for the first task's lengths.
    yield "a token under `inference_mode`", next_token(model, torch.inference_mode, prompt=50)
    yield "an AdamW step", make_step(model, 8)


def costs_of(local: Task, remote: Task, clocks: Clocks, rounds: int) -> tuple[str, ...]:
    """The table's cells. `clocks` give the server's CPU time, and the bytes sent to it."""

    def measure(task: Task, clocks: Clocks) -> list[float]:
        starts = [clock() for clock in clocks]
        task()
        return [clock() - start for clock, start in zip(clocks, starts, strict=True)]

    own = [time.process_time]
    costs = [measure(local, own) + measure(remote, own + clocks) for _ in range(rounds)]
    alone, client, server, sent = torch.tensor(costs).median(0).values.tolist()
    return (
        milliseconds(alone),
        f"{client / alone:.2f}",
        f"{server / alone:.2f}",
        f"{sent / 1e3:.1f}",
    )


def measure_rgpu(layers: int, rounds: int) -> tuple[str, ...]:
    """It makes itself torch's accelerator, so it needs a process of its own."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ["RGPU_OPSERVER"] = f"127.0.0.1:{port}"
    command = [sys.executable, "-m", "rgpu.server", "--device", "cpu", "--port", str(port)]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stderr if "serving" in line)
            local = next_token(narrow_model("llama", layers), torch.no_grad)
            import rgpu

            remote = next_token(
                narrow_model("llama", layers).to("rgpu"), torch.no_grad, device="rgpu"
            )
            clocks = [lambda: sum(server.cpu_times()[:2]), lambda: rgpu.stats()["bytes_out"]]
            return costs_of(local, remote, clocks, rounds)
        finally:
            server.kill()


def measure_checkpoints(address: str, layers: int) -> Iterator[tuple[Any, ...]]:
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
    with gw.offload(model, address, token=TOKEN) as session, TemporaryDirectory() as folder:
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(2, 4)).sum().backward()
        optimizer.step()
        for function in (gw.save_checkpoint, gw.load_checkpoint):
            call, before = (
                partial(function, f"{folder}/run.gw", model, optimizer),
                session.round_trips,
            )
            seconds = best_times({"": call}, rounds=2, clock=time.process_time)[""]
            trips = (session.round_trips - before) / 3
            yield f"`{function.__name__}`", layers, f"{trips:.0f}", f"{seconds / layers * 1e3:.2f}"


def main(layers: int = 32, rounds: int = 40, with_rgpu: bool = True) -> None:
    rows = []
    with running({"worker": work}) as servers:
        worker = servers["worker"]
        for kind in ("llama", "gpt2", "phi3"):
            local, remote = narrow_model(kind, layers), narrow_model(kind, layers)
            with gw.offload(layers_of(remote), worker.address, token=TOKEN) as session:
                clocks = [worker.cpu_time, partial(getattr, session, "sent_bytes")]
                pairs = zip(tasks_for(local), tasks_for(remote), strict=True)
                for (name, alone), (_, offloaded) in pairs:
                    rows.append((kind, name, *costs_of(alone, offloaded, clocks, rounds)))
        saving = [row for n in (10, 100) for row in measure_checkpoints(worker.address, n * layers)]
    if with_rgpu:
        rows.append(("llama", "a token with rgpu", *in_new_process(measure_rgpu, layers, rounds)))
    header = [
        "Model",
        "",
        "ms in one process",
        "client / one process",
        "worker / one process",
        "KB sent",
    ]
    print_table(f"Median CPU time, with {layers} layers of width 32 on a worker", header, rows)
    header = ["", "Layers", "Round trips", "The client's ms for a layer"]
    print_table("A checkpoint of offloaded linear layers, with Adam's state", header, saving)


if __name__ == "__main__":
    main()
