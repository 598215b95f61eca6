"""`dumps`, `loads`, `save` and `load`."""

import warnings
from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from gradwire._format import codecs, files
from gradwire._format.signing import Key
from gradwire._messages import entries
from gradwire._messages.decoding import decode
from gradwire._messages.encoding import encode
from gradwire._replay.context import DEFAULT_CONTEXT, LoadContext, MapLocation
from gradwire.limits import Limits

if TYPE_CHECKING:
    from gradwire._capture.recorder.record import Record


def _warn_if_unused(codec: object, graph: bool) -> None:
    if graph and codec in codecs.LOSSY:
        message = f"codec={codec!r} is lossy, and changes nothing unless graph=False makes a cut"
        warnings.warn(message, stacklevel=3)


def dumps(
    obj: Any,
    *,
    record: "Record | None" = None,
    graph: bool = True,
    model: nn.Module | None = None,
    names: Mapping[str, Tensor] | None = None,
    weights: str = "embed",
    grads: bool | None = None,
    hooks: str = "error",
    codec: str | None = None,
    key: Key | None = None,
) -> bytes:
    """Serializes tensors, in any nesting of plain values, with their backward graph.

    A graph usually holds the raw input and the weights, named or not, so the receiver can read
    them. The sender's graph, `.grad`, buffers and random state stay as they were.

    Args:
        record: Sends the forward ops of this record and their inputs, not the saved tensors.
            It is ignored with `graph=False`.
        graph: If false, only the values are sent, and the graph stays here. Such a message is
            called a cut. Its gradients come back through `dumps_grads` and `backward`.
        model, names: A module, and a dict from name to tensor. They name the graph's leaves, so
            that the receiver can find them with `leaves`, or bind them to its own in `loads`.
        weights: "embed" sends the named weights; "ref" sends a digest of each.
        grads: Whether each `.grad` travels. By default it does, except a stage's. If true, with
            `model`, the entries of a state dict get their parameters' gradients too.
        hooks: "error" refuses a graph that has a hook; "drop" sends it without.
        codec: "sparse" or "zstd", which are lossless; or, for a cut, "fp16", "bf16", "int8",
            "rot8" or "rot4".
        key: Signs the message. It is bytes or a string.

    Raises:
        GraphError: Something cannot travel. The error says what, and what would work.
    """
    _warn_if_unused(codec, graph)
    return encode(
        obj,
        record=record,
        graph=graph,
        model=model,
        names=names,
        weights=weights,
        grads=grads,
        hooks=hooks,
        codec=codec,
        key=key,
    ).to_bytes()


def _context(map_location: MapLocation, allow: Iterable[Any]) -> LoadContext:
    is_default = map_location is None and not allow
    return DEFAULT_CONTEXT if is_default else LoadContext(map_location, allow)


def loads(
    data: Any,
    *,
    copy: bool = True,
    graph: bool = True,
    model: nn.Module | None = None,
    names: Mapping[str, Tensor] | None = None,
    map_location: MapLocation = None,
    allow: Iterable[Any] = (),
    key: Key | None = None,
    limits: Limits | None = None,
) -> Any:
    """Rebuilds the object in a message, which may be any buffer, with its backward graph.

    A graph is a program, so load one only from a sender that you trust. Loading leaves the
    receiver's random state and buffers as they were.

    Args:
        copy: If false, the tensors stay in `data`, which must be writable and is kept alive. A
            change to either is then a change to both. If true, `data` is never written to.
        graph: If false, reads only the values, as a cut, and runs no op from the message.
        model, names: A module, and a dict from name to tensor. These tensors take the place of
            the leaves that the sender gave the same names, and must hold the same bytes.
        map_location: A device, or a dict or function from device to device. If it is an
            accelerator and the sender used one too, the sender's CPU tensors stay on the CPU.
        allow: Classes to rebuild, and ops to run beyond the built-in list.
        key: Demands this signature before anything is decoded.
        limits: Caps on what the message may ask for.

    Raises:
        FormatError: The bytes are damaged, truncated, wrongly signed or not a message.
        LimitError: The message is beyond `limits`.
        GraphError: The graph cannot be rebuilt here with the same gradients.
    """
    message = files.from_buffer(data if copy else files.writable_view(data), key, limits)
    context = _context(map_location, allow)
    return decode(message, context, graph=graph, model=model, names=names, mapped=not copy)


def save(obj: Any, file: files.File, **options: Any) -> None:
    """Writes `dumps(obj, **options)` to a binary file object, or replaces a path atomically."""
    if unknown := options.keys() - (dumps.__kwdefaults__ or {}).keys():
        raise TypeError(f"save does not take {', '.join(sorted(unknown))}")
    _warn_if_unused(options.get("codec"), options.get("graph", True))
    encode(obj, **options).save(file)


def load(
    file: files.File,
    *,
    mmap: bool = False,
    only: Iterable[Hashable] | None = None,
    graph: bool = True,
    model: nn.Module | None = None,
    names: Mapping[str, Tensor] | None = None,
    map_location: MapLocation = None,
    allow: Iterable[Any] = (),
    key: Key | None = None,
    limits: Limits | None = None,
) -> Any:
    """`loads` for a path, or for the next message in a binary file object.

    With `mmap`, the file is verified and its tensors are mapped copy-on-write. It may then be
    replaced, as `save` does, but not changed in place.

    With `only`, it reads and verifies just the entries of a dict that have these keys. A key that
    the file lacks is a KeyError.
    """
    wanted = None if only is None else entries.wanted_keys(only)
    context = _context(map_location, allow)
    with files.reading(file, mapped=mmap, key=key, limits=limits) as message:
        if wanted is not None:
            graph = message.select(partial(entries.choose, wanted), graph, files.can_seek(file))
        loaded = decode(message, context, graph=graph, model=model, names=names, mapped=mmap)
    return loaded if wanted is None else entries.drop_others(loaded, wanted)
