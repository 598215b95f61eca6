"""The worker that `offload` starts in a `ChildProcess`."""

from collections.abc import Callable

import torch

from gradwire._offload.worker.main import worker

# Its client is on this machine, and is lost only when it ends.
_KEEP_SECONDS = 1e6


def main(path: str, ready: Callable[[str], object], threads: str, timeout: str) -> None:
    torch.set_num_threads(int(threads))
    worker(f"unix:{path}", ready=ready, keep=_KEEP_SECONDS, timeout=float(timeout))
