"""Does what a worker's clients ask."""

import hmac
import itertools
import logging
import os
import platform
import secrets
import threading
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch

from gradwire import _C
from gradwire._format import storages
from gradwire._format.inspection.text import printable, size_text
from gradwire._offload.worker import device_memory, sources
from gradwire._offload.worker.session_state import WorkerSession
from gradwire._offload.worker.store import WeightStore, digest_of
from gradwire._remote_tensors import DeviceLost, executor
from gradwire._remote_tensors.tensor import Geometry
from gradwire._sessions import requests
from gradwire._sessions.main_loop import run_server
from gradwire._sessions.requests import Request
from gradwire._sessions.service import Reply, Service
from gradwire._sessions.turns import ClientScheduler
from gradwire._transport import handshake
from gradwire._transport.address import AddressLike, parse_address
from gradwire._transport.frames import Source
from gradwire._transport.settings import ConnectionOptions, check_seconds, settings_for_ops
from gradwire.errors import FormatError, LinkError
from gradwire.limits import Limits

logger = logging.getLogger("gradwire.worker")

_DIGEST_BYTES = 32


class WorkerService(Service):
    requests_always_end = True
    idle_seconds = float("inf")
    """It stops once it has had no session for so long."""

    def __init__(
        self,
        device: torch.device | str | None,
        access: sources.Access,
        options: ConnectionOptions,
        keep: float,
        memory: int | None = None,
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        """`gw.worker` describes the arguments."""
        if memory is not None and not (isinstance(memory, int) and memory >= 0):
            raise ValueError(f"memory must be a number of bytes, not {memory!r}")
        self.device, self._access = _usable(device), access
        self._memory = total = device_memory.total_bytes(self.device)
        limits = Limits(message_bytes=4 << 30, tensor_bytes=device_memory.usable_part(total))
        self.settings = settings_for_ops(options | {"limits": options.get("limits") or limits})
        self.keep_seconds = 0.0 if keep == 0 else check_seconds(keep, "keep")
        # No client's step changes another's weights, so nobody takes turns.
        self.turns = ClientScheduler(0.0, self.settings.timeout)
        self._store = WeightStore(self.device, total // 2 if memory is None else memory, cache)
        self._sessions: list[WorkerSession] = []
        self._numbers = itertools.count(1)
        self._used_at: float | None = None
        self._is_device_lost = False

    def serve(
        self,
        address: AddressLike,
        ready: Callable[[str], object] | None = None,
        stop: threading.Event | None = None,
    ) -> None:
        target, self._stop = parse_address(address), stop or threading.Event()
        if target.port is not None and self.settings.token is None:
            raise LinkError(
                "a worker runs its clients' programs, so on TCP it needs a token, even on "
                "loopback. Pass the same token= on both sides (for `gradwire worker`, set "
                'GRADWIRE_TOKEN), or listen on "unix:path"'
            )

        def announce(listening: str) -> None:
            if ready is not None:
                ready(listening)
            logger.info(
                "the device is %(device)s (%(model)s, %(memory)s), with gradwire %(gradwire)s, "
                "torch %(torch)s and Python %(python)s",
                self._description() | {"memory": size_text(self._memory)},
            )

        run_server(self, handshake.WORKER, target, announce, self._stop)
        if self._is_device_lost:
            raise LinkError(self.stop_reason)

    def _description(self) -> dict[str, Any]:
        is_cuda = self.device.type == "cuda"
        return {
            "device": str(self.device),
            "model": torch.cuda.get_device_name(self.device) if is_cuda else platform.machine(),
            "memory": self._memory,
            "process": os.getpid(),
            "gradwire": next((x.version for x in metadata.distributions(name="gradwire")), "?"),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        }

    # Sessions.

    def new_state(self) -> WorkerSession:
        self._sessions.append(session := WorkerSession(self.settings, self.device, self._store))
        return session

    def flags_of(self, session: WorkerSession) -> int:
        return requests.HOLDS_STATE

    def has_trained(self, session: WorkerSession) -> bool:
        return session.has_written_weights

    def suspend(self, session: WorkerSession) -> None:
        _log(session, "has lost its client, and is kept for up to %g s", self.keep_seconds)
        session.suspend()
        self._evict()
        _C.trim_heap()

    def forget(self, session: WorkerSession) -> None:
        _log(session, "has ended")
        self._sessions.remove(session)
        session.clear()
        self._evict()
        _C.trim_heap()

    def tick(self, is_closing: bool) -> None:
        if self._sessions or self._used_at is None:
            self._used_at = time.monotonic()
        elif time.monotonic() - self._used_at >= self.idle_seconds:
            self._stop.set()

    def _evict(self) -> tuple[int, int]:
        """Idle weights may have only the memory that no client has reserved."""
        reserved = sum(each.reserved_bytes for each in self._sessions[:] if not each.is_suspended)
        return self._store.evict(device_memory.usable_part(self._memory) - reserved)

    # Requests.

    def decode(self, source: Source, session: WorkerSession, request: Request) -> Any:
        return session.decode(source, request)

    def run(self, session: WorkerSession, number: int, request: Request, body: Any) -> Reply:
        if self._is_device_lost:
            raise DeviceLost(self.stop_reason)
        if session.is_suspended:
            session.resume()
            self._evict()
        had_failed = session.failure is not None
        try:
            if isinstance(request, executor.REQUESTS):
                reply = session.run(request, body)
            else:
                reply = session.reply(self._answer(session, request, body))
        except DeviceLost as error:
            self._is_device_lost, self.stop_reason = True, str(error)
            self._stop.set()
            raise
        if (failure := session.failure) is not None and not had_failed:
            _log(session, "failed in %s: %.300s", failure.op_name, printable(failure.message))
        return reply

    def _answer(self, session: WorkerSession, request: Request, body: Any) -> Any:
        match request:
            case requests.Reserve(size):
                session.reserved_bytes = min(size, session.table.memory_limit)
                self._evict()
            case _ if session.failure is not None:
                pass
            case requests.Describe():
                session.number = next(self._numbers)
                _log(session, "has started, for %s", session.peer)
                return session.table.memory_limit, self.device.type
            case requests.OfferWeights():
                session.nonce = secrets.token_bytes(16)
                return session.nonce, [self._store.has(_checked(digest)) for digest in body]
            case requests.ClaimWeights():
                nonce, session.nonce = session.nonce, None
                return [nonce is not None and self._claim(session, nonce, each) for each in body]
            case requests.KeepWeights():
                for number, digest in body.items():
                    self._keep(session, number, digest)
                self._evict()
            case requests.OpenSource() if body is None:
                session.source = None
            case requests.OpenSource():
                location = sources.Location(*body)
                session.source = session.source or sources.Source(self._access, location)
                return session.source.answer()
            case requests.ReadWeight(handle):
                session.read_weight(handle, body)
            case requests.NameSession(first_handle):
                return self._name(session, first_handle, *body)
            case requests.NameWeights():
                tensors = session.table.tensors
                session.named_weights = {key: tensors[x] for key, x in body.items() if x in tensors}
            case requests.Status():
                return self._status()
        return None

    def _claim(self, session: WorkerSession, nonce: bytes, claim: Any) -> bool:
        """Gives the session a stored weight, if the client proves that it has the same bytes."""
        number, digest, proof, geometry = claim
        memory = self._store.find(_checked(digest))
        if memory is None or not hmac.compare_digest(digest_of(memory, nonce), proof):
            return False
        session.keep_shared(number, digest, memory, Geometry(*geometry))
        return True

    def _keep(self, session: WorkerSession, number: int, digest: bytes | None) -> None:
        """A client's digest is not checked. A wrong one can cost another client an upload, and no
        more, since memory is shared only after a comparison or a proof."""
        if (tensor := session.table.tensors.pop(number, None)) is None:
            raise FormatError("the client names a weight that it has not uploaded")
        memory = storages.storage_bytes(tensor)
        digest = digest_of(memory) if digest is None else _checked(digest)
        if (known := self._store.in_memory(digest)) is not None and torch.equal(known, memory):
            memory = known
        session.keep_shared(number, digest, memory, Geometry.of(tensor))

    def _name(self, session: WorkerSession, first_handle: int, name: str, wanted: Any) -> Any:
        """Returns the weights that it has taken over, if any, or False if the name is in use."""
        found = {}
        if holder := next((each for each in self._sessions[:] if each.name == name), None):
            if holder.is_connected:
                return False
            if holder.named_weights:
                found = session.take_over(holder, first_handle, wanted)
                _log(session, "has taken over the weights of session %d", holder.number)
            holder.name, holder.displaced = None, True
        session.name = name
        return found

    def _status(self) -> dict[str, Any]:
        kept, idle = self._evict()
        sessions = [
            {
                "number": each.number,
                "name": each.name,
                "client": each.peer,
                "is_connected": each.is_connected,
                "has_trained": each.has_written_weights,
                "bytes": sum(storage.nbytes() for storage in each.storages()),
            }
            for each in self._sessions[:]
            if each.number and not each.displaced
        ]
        limit = self.settings.limits.tensor_bytes
        memory = {"client_memory": limit, "kept_bytes": kept, "idle_bytes": idle}
        return self._description() | memory | {"sessions": sessions}


def _usable(device: torch.device | str | None) -> torch.device:
    try:
        place = torch.empty(0, device=device or "cpu").device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"the device {device} is not available here: {error}") from error
    if place.type == "meta":
        raise ValueError("the meta device holds no values")
    return place


def _log(session: WorkerSession, event: str, *values: object) -> None:
    if session.number:
        name = "" if session.name is None else f" ({session.name!r})"
        logger.info("session %d%s %s", session.number, name, event % values)


def _checked(digest: object) -> bytes:
    if not isinstance(digest, bytes) or len(digest) != _DIGEST_BYTES:
        raise FormatError("a weight's digest is not one of SHA-256")
    return digest
