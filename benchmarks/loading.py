"""Getting a large model onto a worker: read there by `offload_pretrained`, or uploaded."""

import hashlib
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import gradwire as gw
from benchmarks.harness import Prepared, best_times, milliseconds, print_table, with_peak_memory
from benchmarks.servers import Ready, Server, running

TOKEN = "benchmark"


def work(folder: str, ready: Ready) -> None:
    gw.worker(0, ready=ready, token=TOKEN, weights=folder, memory=0)


def save_random_model(folder: Path, width: int, layers: int) -> int:
    """Writes a shard for each tensor, so that the model is never in memory. Returns its bytes."""
    config = LlamaConfig(hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers)
    with torch.device("meta"):
        shapes = LlamaForCausalLM(config).state_dict()
    config.save_pretrained(folder)
    files = {name: f"{index}.safetensors" for index, name in enumerate(shapes)}
    for name, tensor in shapes.items():
        safetensors.torch.save_file({name: torch.rand(tensor.shape)}, folder / files[name])
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sum(each.nbytes for each in shapes.values())


def read_once(model: nn.Module) -> float:
    """`from_pretrained` only maps the files, so the weights have yet to be read."""
    with torch.no_grad():
        return float(sum(each.sum() for each in model.parameters()))


def measure_loading(folder: Path, size: int, worker: Server, rounds: int) -> None:
    traffic = []

    def on_worker() -> None:
        model, far = gw.offload_pretrained(
            AutoModelForCausalLM, "model", worker.address, token=TOKEN
        )
        read_once(model)
        traffic.append(far.sent_bytes + far.received_bytes)
        far.close(discard=True)

    def here() -> None:
        read_once(AutoModelForCausalLM.from_pretrained(folder))

    _, memory = with_peak_memory(on_worker)
    times = best_times({"here": here, "worker": on_worker}, rounds=rounds)
    row = (
        f"{max(traffic) / 1e3:.0f}",
        f"{memory / 1e6:.0f}",
        milliseconds(times["worker"]),
        f"{times['worker'] / times['here']:.2f}",
    )
    header = [
        "KB on the link",
        "MB of the client's memory",
        "ms",
        "time / the same with `from_pretrained`",
    ]
    print_table(
        f"`offload_pretrained` of {size / 2**30:.1f} GiB, and one read of it", header, [row]
    )


def measure_upload(worker: Server, width: int, rounds: int) -> None:
    def build() -> nn.Module:
        return nn.Sequential(*(nn.Linear(width, width) for _ in range(32)))

    def digest(model: nn.Module) -> None:
        for each in model.parameters():
            hashlib.sha256(each.detach().numpy()).digest()

    def upload(model: nn.Module) -> gw.Offload:
        before = time.process_time(), worker.cpu_time()
        far = gw.offload(model, worker.address, token=TOKEN)
        cpu_times.append((time.process_time() - before[0], worker.cpu_time() - before[1]))
        return far

    cpu_times: list[tuple[float, float]] = []
    size = 32 * 4 * width * (width + 1)
    contenders = {"SHA-256": Prepared(build, digest), "`offload`": Prepared(build, upload)}
    times = best_times(contenders, rounds=rounds)
    hashing = best_times({"": contenders["SHA-256"]}, rounds=rounds, clock=time.process_time)[""]
    client, server = map(min, zip(*cpu_times, strict=True))
    rows = [
        (name, f"{size / seconds / 1e6:.0f}", f"{baseline / seconds:.2f}")
        for name, seconds, baseline in [
            ("By the clock", times["`offload`"], times["SHA-256"]),
            ("By the client's CPU time", client, hashing),
            ("By the worker's CPU time", server, hashing),
        ]
    ]
    print_table(f"Uploading {size / 1e6:.0f} MB on one host", ["", "MB/s", "speed / SHA-256"], rows)


def main(width: int = 2048, layers: int = 15, rounds: int = 3) -> None:
    with tempfile.TemporaryDirectory() as root, running({"worker": partial(work, root)}) as servers:
        if layers:
            size = save_random_model(folder := Path(root, "model"), width, layers)
            measure_loading(folder, size, servers["worker"], rounds)
        measure_upload(servers["worker"], width, rounds)


if __name__ == "__main__":
    main()
