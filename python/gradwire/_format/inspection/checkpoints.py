"""The roles of a checkpoint's tensors, from their places in its object.

A checkpoint is written as a cut, so its blocks call nearly everything a value.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from gradwire._format.inspection import listings

_FORMAT = "gradwire.checkpoint"
_STORED = ("gradwire.reference", "stored")

# Memory that tensors of several roles share counts for the first of these.
ROLES = {
    "weight": "parameters",
    "buffer": "the rest of modules' state, such as running statistics",
    "gradient": "the gradients at the time of saving, which disclose the last batches",
    "optimizer": "the optimizers' state, such as moments",
    "attribute": "tensors that are kept on parameters, such as sums and per-sample gradients",
    "random": "the generators' state",
    "state": "the other objects in state=",
    "extra": "what was given as extra=",
}


def _dict(value: Any) -> dict[Any, Any]:
    """The value if it is a dict, and otherwise an empty one, since the file may be malformed."""
    return value if isinstance(value, dict) else {}


def member_names(obj: Any) -> list[str] | None:
    """The names of a checkpoint's members, or None if the object is no checkpoint."""
    if _dict(obj).get("format") != _FORMAT:
        return None
    return [name for name in _dict(obj.get("members")) if isinstance(name, str)]


def leading_roles(pairs: Iterable[tuple[Any, str]]) -> dict[Any, str]:
    """For each key of the pairs, the one of its roles that comes first in `ROLES`."""
    return dict(sorted(pairs, key=lambda pair: list(ROLES).index(pair[1]), reverse=True))


def roles_by_row(checkpoint: dict[Any, Any]) -> Iterator[tuple[int, str]]:
    for role, part in _parts(checkpoint):
        yield from (
            (term.details, role) for _, term in listings.walk(part) if term.kind == "tensor"
        )


def roles_by_path(description: dict[Any, Any]) -> Iterator[tuple[str, str]]:
    """Yields the path and role of each tensor that a folder keeps in its data files."""
    for role, part in _parts(description):
        yield from ((path, role) for path in _stored_in(part))


def _stored_in(value: Any) -> Iterator[str]:
    if isinstance(value, tuple) and value[:2] == _STORED:
        yield value[2]
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _stored_in(item)


def _parts(checkpoint: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    yield "random", checkpoint.get("random")
    yield "extra", checkpoint.get("extra")
    for member in _dict(checkpoint.get("members")).values():
        yield from _parts_of(_dict(member))


def _parts_of(member: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    kind = member.get("kind")
    if kind == "module":
        yield from _module_parts(member)
    elif kind == "optimizer":
        for pair in _dict(member.get("loose")).values():
            if isinstance(pair, tuple):
                yield from zip(("weight", "gradient"), pair, strict=False)
        yield "optimizer", member
    else:
        yield "random" if kind == "generator" else "state", member


def _module_parts(member: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    state, gradients = _dict(member.get("state_dict")), _dict(member.get("gradients"))
    # Every parameter has an entry among the gradients, if only None. Where a module's state dict
    # gives its parameters other names, buffers cannot be told from them.
    digests = member.get("digests")
    digests = digests if isinstance(digests, dict | list | tuple | set | frozenset) else ()
    left_out = {each for each in digests if isinstance(each, str)}
    is_renamed = any(name not in state and name not in left_out for name in gradients)
    for name, value in state.items():
        yield "weight" if is_renamed or name in gradients else "buffer", value
    yield "gradient", gradients
    yield "buffer", member.get("transient")
    yield "attribute", member.get("attributes")
