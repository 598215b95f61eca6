"""Does what a worker's clients ask."""

import hmac
import secrets
from typing import Any

import torch

from gradwire import _C
from gradwire._format import storages
from gradwire._offload.worker.session_state import WorkerSession
from gradwire._offload.worker.store import WeightStore, digest_of
from gradwire._remote_tensors import executor
from gradwire._remote_tensors.tensor import Geometry
from gradwire._sessions import requests
from gradwire._sessions.requests import Request
from gradwire._sessions.service import Reply, Service
from gradwire._sessions.turns import ClientScheduler
from gradwire._transport.frames import Source
from gradwire._transport.settings import Settings
from gradwire.errors import FormatError

_DIGEST_BYTES = 32


class WorkerService(Service):
    requests_always_end = True

    def __init__(
        self, settings: Settings, device: torch.device, store: WeightStore, keep: float
    ) -> None:
        self.settings, self.device, self.keep_seconds = settings, device, keep
        # No client's step changes another's weights, so nobody takes turns.
        self.turns = ClientScheduler(0.0, settings.timeout)
        self._store = store

    def new_state(self) -> WorkerSession:
        return WorkerSession(self.settings, self.device, self._store)

    def flags_of(self, session: WorkerSession) -> int:
        return requests.HOLDS_STATE

    def has_trained(self, session: WorkerSession) -> bool:
        return session.has_written_weights

    def suspend(self, session: WorkerSession) -> None:
        session.suspend()
        _C.trim_heap()

    def forget(self, session: WorkerSession) -> None:
        session.clear()
        _C.trim_heap()

    def decode(self, source: Source, session: WorkerSession, request: Request) -> Any:
        return session.decode(source, request)

    def run(self, session: WorkerSession, number: int, request: Request, body: Any) -> Reply:
        session.resume()
        if isinstance(request, executor.REQUESTS):
            return session.run(request, body)
        return session.reply(None if session.failure else self._answer(session, request, body))

    def _answer(self, session: WorkerSession, request: Request, body: Any) -> Any:
        match request:
            case requests.Describe():
                return session.table.memory_limit
            case requests.OfferWeights():
                session.nonce = secrets.token_bytes(16)
                return session.nonce, [self._store.has(_checked(digest)) for digest in body]
            case requests.ClaimWeights():
                nonce, session.nonce = session.nonce, None
                return [nonce is not None and self._claim(session, nonce, *each) for each in body]
            case requests.KeepWeights():
                for number in body:
                    if (tensor := session.table.tensors.pop(number, None)) is None:
                        raise FormatError("the client names a weight that it has not uploaded")
                    memory = storages.storage_bytes(tensor)
                    session.keep_shared(number, digest_of(memory), memory, Geometry.of(tensor))
        return None

    def _claim(
        self,
        session: WorkerSession,
        nonce: bytes,
        number: int,
        digest: bytes,
        proof: bytes,
        geometry: Any,
    ) -> bool:
        memory = self._store.find(_checked(digest))
        if memory is None or not hmac.compare_digest(digest_of(memory, nonce), proof):
            return False
        session.keep_shared(number, digest, memory, Geometry(*geometry))
        return True


def _checked(digest: object) -> bytes:
    if not isinstance(digest, bytes) or len(digest) != _DIGEST_BYTES:
        raise FormatError("a weight's digest is not one of SHA-256")
    return digest
