"""The step of the link benchmark over `Link.from_group`, and over bare gloo."""

import multiprocessing
import os
import tempfile
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

import gradwire as gw
from benchmarks.harness import print_times
from benchmarks.link import SIZES, over_gloo, over_link, time_steps


def run_rank(rank: int, folder: str, pipe: Connection) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    with gw.Link.from_group(1 - rank, timeout=600) as link:
        for label, (size, count, rounds) in SIZES.items():
            x = torch.randn(1, size // 4)
            steps = {"gloo": over_gloo(rank, x), "Link.from_group": over_link(rank, x, link)}
            if rank == 0:
                times = time_steps(steps, count, rounds, pipe)
                print_times(f"One step, {label} each way", times, baseline="gloo")
            while rank == 1 and (name := pipe.recv()):
                for _ in range(1 + pipe.recv()):
                    steps[name]()
    dist.destroy_process_group()


def main() -> None:
    processes = multiprocessing.get_context("spawn")
    pipe, far = processes.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        back = processes.Process(target=run_rank, args=(1, folder, far), daemon=True)
        back.start()
        run_rank(0, folder, pipe)
        back.join()


if __name__ == "__main__":
    main()
