"""The worker that `offload` starts. Its arguments are an address, a thread count and a timeout."""

import contextlib
import os
import signal
import sys
import threading

import torch

from gradwire._link.worker.serving import worker

# Its client is on this machine, and is lost only when it ends.
_KEEP_SECONDS = 1e6


def _end_with_parent(path: str) -> None:
    sys.stdin.buffer.read()
    with contextlib.suppress(OSError):
        os.unlink(path)
        os.rmdir(os.path.dirname(path))
    os.kill(os.getpid(), signal.SIGKILL)  # No op that is running is worth waiting for.


def main(address: str, threads: str, timeout: str) -> None:
    torch.set_num_threads(int(threads))
    path = address.removeprefix("unix:")
    threading.Thread(target=_end_with_parent, args=(path,), daemon=True).start()
    worker(
        address, ready=lambda at: print(at, flush=True), keep=_KEEP_SECONDS, timeout=float(timeout)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
