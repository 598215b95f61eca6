"""The workers that `offload` starts: in a `ChildProcess`, or through ssh as a script."""

import logging
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from gradwire._offload.worker.main import KEEP_SECONDS, make_service, run
from gradwire._offload.worker.sources import Access

# The client of a child is on this machine, and is lost only when it ends.
_CHILD_KEEP_SECONDS = 1e6
_IDLE_SECONDS = 5.0


def _all_that_the_user_may_read() -> Access:
    return Access(Path.cwd(), hub=True, is_confined=False)


def main(
    path: str, ready: Callable[[str], object], device: str, threads: str, timeout: str
) -> None:
    torch.set_num_threads(int(threads))
    access = _all_that_the_user_may_read()
    service = make_service(device, access, {"timeout": float(timeout)}, _CHILD_KEEP_SECONDS)
    run(service, f"unix:{path}", ready)


def main_for_ssh(path: str, device: str) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("gradwire.worker").setLevel(logging.INFO)
    try:
        service = make_service(device, _all_that_the_user_may_read(), {}, KEEP_SECONDS)
    except ValueError as error:
        sys.exit(str(error))
    service.idle_seconds = _IDLE_SECONDS
    run(service, f"unix:{path}", None)


if __name__ == "__main__":
    main_for_ssh(*sys.argv[1:])
