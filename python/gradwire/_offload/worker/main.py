"""Runs a worker."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Unpack

import torch

from gradwire._offload.worker.service import WorkerService
from gradwire._offload.worker.sources import Access
from gradwire._transport.address import AddressLike
from gradwire._transport.settings import ConnectionOptions

KEEP_SECONDS = 3600.0


def worker(
    address: AddressLike,
    device: torch.device | str | None = None,
    cache: str | os.PathLike[str] | None = None,
    ready: Callable[[str], object] | None = None,
    stop: threading.Event | None = None,
    *,
    keep: float = KEEP_SECONDS,
    memory: int | None = None,
    weights: str | os.PathLike[str] | None = None,
    hub: bool = False,
    **options: Unpack[ConnectionOptions],
) -> None:
    """Holds tensors and runs ops for `offload`, until `stop` is set, SIGTERM or Ctrl-C.

    It runs its clients' programs, so it is for clients that you trust, and needs a `token` on TCP.
    It logs to the logger `gradwire.worker`. If its device fails for good, it tells its clients and
    raises a `LinkError`.

    Args:
        address: Where to listen.
        device: Where tensors live and ops run. The default is the CPU.
        cache: A folder that keeps uploaded weights across restarts.
        ready: It is called with the address once the worker listens.
        stop: An event that stops the worker.
        keep: For how many seconds a lost client's session is kept. The default is one hour.
        memory: How many bytes of weights the device keeps for later clients. The default is half
            of its memory.
        weights: The only folder from which clients may have the worker read weights.
        hub: Whether clients may have it download weights from the Hugging Face hub, with this
            user's login.
        **options: Those of any connection. One client may hold the `tensor_bytes` of `limits`, by
            default nine tenths of the device's memory.
    """
    folder = None if weights is None else Path(weights).expanduser().resolve()
    if folder is not None and not folder.is_dir():
        raise ValueError(f"weights must be a folder, and {folder} is not one")
    service = WorkerService(device, Access(folder, hub), options, keep, memory, cache)
    service.serve(address, ready, stop)
