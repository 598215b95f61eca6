"""A pretrained chat model with all but its first and last two layers on a worker."""

import contextlib
from collections.abc import Callable
from functools import partial

import psutil
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM

import gradwire as gw
from benchmarks.harness import best_times, milliseconds, print_table
from benchmarks.relays import Delay, Throttle
from benchmarks.servers import Ready, running

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKEN = "benchmark"
LOCAL, LOOPBACK, DISTANT = "in one process", "on loopback", "at a 40 ms round trip and 20 Mbit/s"


def work(ready: Ready) -> None:
    gw.worker(0, ready=ready, token=TOKEN)


def load(name: str, dtype: torch.dtype = torch.float32) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def middle(model: nn.Module) -> nn.ModuleList:
    return model.model.layers[2:-2]


def offload(model: nn.Module, address: str) -> gw.Offload:
    return gw.offload(middle(model), address, token=TOKEN)


def generate(model: nn.Module, tokens: int, prompt: int = 1) -> None:
    ids = torch.arange(10, 10 + prompt).unsqueeze(0)
    model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)


def measure_memory(name: str, address: str, worker: psutil.Process) -> None:
    """The model has run before, so that all its pages are resident, and torch's own too."""
    rows = []
    with contextlib.ExitStack() as stack:
        for client in ("first", "second"):
            generate(model := load(name), 2)
            moved = sum(each.nbytes for each in middle(model).parameters())
            before = [each.memory_info().rss for each in (psutil.Process(), worker)]
            stack.callback((session := offload(model, address)).close, discard=True)
            uploaded, freed = session.sent_bytes, before[0] - psutil.Process().memory_info().rss
            generate(model, 8)
            added = worker.memory_info().rss - before[1]
            rows.append((client, *(f"{size / moved:.2%}" for size in (uploaded, freed, added))))
    header = ["Client", "Uploads", "Its memory falls by", "The worker's memory rises by"]
    print_table(f"As a percentage of the {moved / 1e6:.0f} MB of weights that move", header, rows)


def measure_traffic(model: nn.Module, session: gw.Offload, prompts: tuple[int, ...]) -> None:
    def cost(tokens: int, prompt: int) -> torch.Tensor:
        def counts() -> torch.Tensor:
            return torch.tensor([session.round_trips, session.sent_bytes + session.received_bytes])

        before = counts()
        generate(model, tokens, prompt)
        return counts() - before

    rows = []
    for prompt in prompts:
        trips, size = ((cost(12, prompt) - cost(2, prompt)) / 10).tolist()
        rows.append((prompt, f"{trips:g}", f"{size / 1000:.1f}"))
    print_table("A generated token", ["Tokens before it", "Round trips", "KB, both ways"], rows)


def measure_step_traffic(step: Callable[[], None], session: gw.Offload) -> None:
    trips, size = session.round_trips, session.sent_bytes + session.received_bytes
    step()
    trips, size = session.round_trips - trips, session.sent_bytes + session.received_bytes - size
    print_table("An AdamW step", ["Round trips", "KB, both ways"], [(trips, f"{size / 1000:.0f}")])


def make_step(model: nn.Module, tokens: int) -> Callable[[], None]:
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer, ids = torch.optim.AdamW(trained, lr=1e-5), torch.randint(100, (1, tokens))

    def step() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # `step` does not wait for the worker, whose work would fall in the next contender's turn.
        trained[len(trained) // 2].flatten()[0].item()

    return step


def main(
    name: str = MODEL, tokens: int = 32, batch: int = 128, rounds: int = 5, text: int = 2000
) -> None:
    with running({"worker": work}) as servers:
        address = servers["worker"].address
        measure_memory(name, address, psutil.Process(servers["worker"].process_id))
        models = {place: load(name) for place in (LOCAL, LOOPBACK, DISTANT)}
        session = offload(models[LOOPBACK], address)
        # The worker has these weights by now, so they do not cross the slow link.
        offload(models[DISTANT], Delay(Throttle(address, 20e6).address, 0.04).address)
        measure_traffic(models[LOOPBACK], session, (1, text))
        calls = {place: partial(generate, model, tokens) for place, model in models.items()}
        times = {"A token": {k: v / tokens for k, v in best_times(calls, rounds=rounds).items()}}
        steps = {place: make_step(model, batch) for place, model in models.items()}
        times[f"An AdamW step on {batch} tokens"] = best_times(steps, rounds=rounds)
        measure_step_traffic(steps[LOOPBACK], session)
        steps = {
            place: make_step(get_peft_model(model, LoraConfig(target_modules="all-linear")), batch)
            for place, model in models.items()
        }
        times["The same with LoRA"] = best_times(steps, rounds=rounds)
    rows = [
        (task, place, milliseconds(seconds), f"{seconds / found[LOCAL]:.2f}")
        for task, found in times.items()
        for place, seconds in found.items()
    ]
    print_table(f"{name}, in float32", ["", "", "ms", "time / one process"], rows)


if __name__ == "__main__":
    main()
