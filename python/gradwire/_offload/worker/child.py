"""The workers that `offload` starts: in a `ChildProcess`, or through ssh as a script."""

import logging
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from gradwire._offload.worker.main import KEEP_SECONDS
from gradwire._offload.worker.service import WorkerService
from gradwire._offload.worker.sources import Access

# The client of a child is on this machine, and is lost only when it ends.
_CHILD_KEEP_SECONDS = 1e6
_IDLE_SECONDS = 5.0
# These workers serve only their own user, who may read anything anyway.
_ACCESS = Access(Path.cwd(), hub=True, is_confined=False)


def main(
    path: str, ready: Callable[[str], object], device: str, threads: str, timeout: str
) -> None:
    torch.set_num_threads(int(threads))
    service = WorkerService(device, _ACCESS, {"timeout": float(timeout)}, _CHILD_KEEP_SECONDS)
    service.serve(f"unix:{path}", ready)


def main_for_ssh(path: str, device: str) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("gradwire.worker").setLevel(logging.INFO)
    try:
        service = WorkerService(device, _ACCESS, {}, KEEP_SECONDS)
    except ValueError as error:
        sys.exit(str(error))
    service.idle_seconds = _IDLE_SECONDS
    service.serve(f"unix:{path}")


if __name__ == "__main__":
    main_for_ssh(*sys.argv[1:])
