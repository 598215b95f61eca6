"""Runs a worker."""

import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Unpack

import torch

from gradwire._format.inspection.text import size_text
from gradwire._offload.worker import device_memory
from gradwire._offload.worker.service import WorkerService
from gradwire._offload.worker.sources import Access
from gradwire._offload.worker.store import WeightStore
from gradwire._sessions.main_loop import run_server
from gradwire._transport import handshake
from gradwire._transport.address import AddressLike, parse_address
from gradwire._transport.settings import ConnectionOptions, check_seconds, settings_for_ops
from gradwire.errors import LinkError
from gradwire.limits import Limits

logger = logging.getLogger("gradwire.worker")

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
        keep: For how many seconds a lost client's session is kept.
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
    service = make_service(device, Access(folder, hub), options, keep, memory, cache, stop)
    run(service, address, ready)


def make_service(
    device: torch.device | str | None,
    access: Access,
    options: ConnectionOptions,
    keep: float,
    memory: int | None = None,
    cache: str | os.PathLike[str] | None = None,
    stop: threading.Event | None = None,
) -> WorkerService:
    total = device_memory.total_bytes(place := _usable(device))
    if memory is not None and not (isinstance(memory, int) and memory >= 0):
        raise ValueError(f"memory must be a number of bytes, not {memory!r}")
    limits = Limits(message_bytes=4 << 30, tensor_bytes=device_memory.usable_part(total))
    settings = settings_for_ops(options | {"limits": options.get("limits") or limits})
    keep = 0.0 if keep == 0 else check_seconds(keep, "keep")
    folder = None if cache is None else Path(cache).expanduser()
    store = WeightStore(place, total // 2 if memory is None else memory, folder)
    return WorkerService(settings, place, store, keep, access, stop or threading.Event())


def run(
    service: WorkerService, address: AddressLike, ready: Callable[[str], object] | None
) -> None:
    target = parse_address(address)
    if target.port is not None and service.settings.token is None:
        raise LinkError(
            "a worker runs its clients' programs, so on TCP it needs a token, even on loopback. "
            'Pass the same token= on both sides, or listen on "unix:path". `gradwire worker` '
            "reads its token from GRADWIRE_TOKEN"
        )

    def announce(listening: str) -> None:
        if ready is not None:
            ready(listening)
        facts = service.description()
        logger.info(
            "the device is %(device)s (%(model)s, %(memory)s), with gradwire %(gradwire)s, "
            "torch %(torch)s and Python %(python)s",
            facts | {"memory": size_text(facts["memory"])},
        )

    run_server(service, handshake.WORKER, target, announce, service.stop)
    if service.is_device_lost:
        raise LinkError(service.stop_reason)


def _usable(device: torch.device | str | None) -> torch.device:
    try:
        place = torch.empty(0, device=device or "cpu").device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"the device {device} is not available here: {error}") from error
    if place.type == "meta":
        raise ValueError("the meta device holds no values")
    return place
