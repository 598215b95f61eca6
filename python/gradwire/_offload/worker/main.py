"""Runs a worker."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Unpack

import torch

from gradwire._offload.worker.service import WorkerService
from gradwire._offload.worker.store import WeightStore
from gradwire._sessions.main_loop import run_server
from gradwire._transport import handshake
from gradwire._transport.address import AddressLike, parse_address
from gradwire._transport.settings import ConnectionOptions, check_seconds, settings_for_ops
from gradwire.errors import LinkError
from gradwire.limits import Limits


def worker(
    address: AddressLike,
    device: torch.device | str | None = None,
    cache: str | os.PathLike[str] | None = None,
    ready: Callable[[str], object] | None = None,
    stop: threading.Event | None = None,
    *,
    keep: float = 3600.0,
    memory: int | None = None,
    **options: Unpack[ConnectionOptions],
) -> None:
    """Holds tensors and runs ops for `offload`, until `stop` is set, SIGTERM or Ctrl-C.

    It runs its clients' programs, so it is for clients that you trust, and needs a `token` on TCP.

    `device` is the CPU unless given. For later clients it keeps weights in the folder `cache`, and
    up to `memory` bytes of them on the device, by default half of what that has. A client may hold
    the `tensor_bytes` of `limits`, by default nine tenths. A lost client's session is kept for
    `keep` seconds. `ready` is called with the address once it listens.
    """
    target, place = parse_address(address), _usable(device)
    if memory is not None and not (isinstance(memory, int) and memory >= 0):
        raise ValueError(f"memory must be a number of bytes, not {memory!r}")
    if options.get("limits") is None:
        options["limits"] = Limits(message_bytes=4 << 30, tensor_bytes=_memory_of(place) * 9 // 10)
    settings = settings_for_ops(options)
    if target.port is not None and settings.token is None:
        raise LinkError(
            "a worker runs its clients' programs, so on TCP it needs a token, even on loopback. "
            'Pass the same token= on both sides, or listen on "unix:path"'
        )
    keep = 0.0 if keep == 0 else check_seconds(keep, "keep")
    folder = None if cache is None else Path(cache).expanduser()
    store = WeightStore(place, _memory_of(place) // 2 if memory is None else memory, folder)
    run_server(WorkerService(settings, place, store, keep), handshake.WORKER, target, ready, stop)


def _usable(device: torch.device | str | None) -> torch.device:
    try:
        place = torch.empty(0, device=device or "cpu").device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"the device {device} is not available here: {error}") from error
    if place.type == "meta":
        raise ValueError("the meta device holds no values")
    return place


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
