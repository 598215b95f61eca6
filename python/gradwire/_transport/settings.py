"""The options that links, servers and remotes share, checked once."""

import dataclasses
import math
import ssl
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NoReturn, TypedDict, Unpack

import torch

from gradwire._format import codecs
from gradwire._messages import encoding
from gradwire._replay.context import LoadContext, MapLocation
from gradwire.errors import GraphError
from gradwire.limits import Limits, checked

# What a peer may make this process allocate for one message, unless `limits=` says otherwise.
_DEFAULT_LIMITS = Limits(message_bytes=4 << 30, tensor_bytes=8 << 30)


class _WithoutPrograms(LoadContext):
    def resolve(self, names: list[str]) -> NoReturn:
        raise GraphError("the message holds a program, such as a stage: it needs accept_graph=True")


class ConnectionOptions(TypedDict, total=False):
    timeout: float
    token: str | bytes | None
    tls: ssl.SSLContext | bool | None
    codec: str | None
    limits: Limits | None
    shared_memory: bool


class Options(ConnectionOptions, total=False):
    accept_graph: bool
    allow: Collection[Any]
    map_location: MapLocation


def _own_device(own: torch.device, sent: torch.device) -> torch.device:
    return own if sent.type == own.type else sent


def check_names(taker: str, options: Mapping[str, object], known: Collection[str]) -> None:
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"{taker} does not take {', '.join(unknown)}")


def check_seconds(seconds: object, name: str = "timeout") -> float:
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ValueError(f"{name} must be a positive, finite number of seconds, not {seconds!r}")
    # Locks and sockets refuse a wait of centuries.
    return min(float(seconds), 1e6)


@dataclasses.dataclass(frozen=True)
class Settings:
    timeout: float
    token: bytes | None = dataclasses.field(repr=False)
    tls: ssl.SSLContext | None
    codec: str | None
    limits: Limits
    accept_graph: bool
    allow: tuple[Any, ...]
    map_location: MapLocation
    shared_memory: bool
    # Tensors on this device go by NCCL.
    nccl_device: torch.device | None = None
    _contexts: dict[Any, LoadContext] = dataclasses.field(default_factory=dict, repr=False)

    def seconds(self, timeout: float | None) -> float:
        """How long one call waits: its own `timeout=`, or else the connection's."""
        return self.timeout if timeout is None else check_seconds(timeout)

    def make_context(self, map_location: MapLocation, allow: Collection[Any]) -> LoadContext:
        return (LoadContext if self.accept_graph else _WithoutPrograms)(map_location, allow)

    def context_on(self, device: torch.device | None) -> LoadContext:
        """Puts tensors on `device`, unless the user has said where."""
        return self.context_for_gradients(device if self.map_location is None else None)

    def context_for_gradients(self, device: torch.device | None) -> LoadContext:
        if (context := self._contexts.get(device)) is None:
            context = self.make_context(device or self.map_location, self.allow)
            self._contexts[device] = context
        return context

    def with_nccl(self, device: torch.device) -> "Settings":
        """The peer's GPU is another than this process's, which is where its tensors should go."""
        places = partial(_own_device, device) if self.map_location is None else self.map_location
        return dataclasses.replace(self, nccl_device=device, map_location=places, _contexts={})

    def options(self) -> dict[str, Any]:
        """What `make_settings` makes these of."""
        return {name: getattr(self, name) for name in Options.__annotations__}


def settings_for_ops(options: ConnectionOptions) -> Settings:
    """For `offload` and `worker`, between which only tensors and ops travel."""
    if unknown := sorted(options.keys() - ConnectionOptions.__annotations__.keys()):
        raise TypeError(f"neither offload nor worker has an option {unknown[0]}=")
    if options.get("codec") in codecs.LOSSY:
        raise ValueError('a lossy codec would change the weights: use "zstd", "sparse" or none')
    return make_settings(**options)


def make_settings(**options: Unpack[Options]) -> Settings:
    check_names("a connection", options, Options.__annotations__)
    token, tls, codec = options.get("token"), options.get("tls"), options.get("codec")
    if token is not None and not (isinstance(token, str | bytes) and token):
        raise ValueError("token must be a non-empty str or bytes")
    if not isinstance(tls, ssl.SSLContext | bool | None):
        raise TypeError(f"tls must be an ssl.SSLContext or True, not {type(tls).__name__}")
    # A codec that is unknown or not installed fails here, and not in the middle of a step.
    encoding.encode(None, codec=codec)
    return Settings(
        timeout=check_seconds(options.get("timeout", 60)),
        token=token.encode() if isinstance(token, str) else token,
        tls=ssl.create_default_context() if tls is True else tls or None,
        codec=codec,
        limits=checked(options.get("limits"), _DEFAULT_LIMITS),
        accept_graph=options.get("accept_graph", False),
        allow=tuple(options.get("allow", ())),
        map_location=options.get("map_location"),
        shared_memory=bool(options.get("shared_memory", True)),
    )
