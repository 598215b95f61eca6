"""Finds the function for an op's name, if a message may run it."""

import re
from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._contract import ResolvedOp
from gradwire._format import storages
from gradwire._replay import checks
from gradwire._replay.builtins import BUILTINS, DISPATCHED_BY
from gradwire._replay.copy_slices import copy_slices

_ARITHMETIC = {"add.Tensor", "div.Tensor", "mul.Tensor", "sub.Tensor"}
UNINITIALISED = {
    "aten::empty.memory_format",
    "aten::empty_like",
    "aten::empty_permuted",
    "aten::empty_strided",
    "aten::new_empty",
    "aten::new_empty_strided",
}
# These keep indices without reading them, and later kernels trust what they kept.
_SPARSE_CONSTRUCTORS = re.compile(r"aten::(_?sparse_(coo|[bc]s[cr]|compressed)_tensor|_coalesced)")


@cache
def _allowed() -> frozenset[str]:
    lines = files(__package__).joinpath("allowed_ops.txt").read_text().splitlines()
    return frozenset(f"aten::{line}" for line in lines if not line.startswith("#"))


def is_allowed(name: str) -> bool:
    return name in _BUILTINS or name in _allowed()


def find_overload(name: str) -> Any:
    """The registered op called `namespace::name.overload`, or None. Nothing is imported."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    try:
        found = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    except (AttributeError, RuntimeError, TypeError):
        return None
    return found if _torch.schema_of(found) is not None else None


@cache
def defaults_of(overload: Any) -> dict[str, Any]:
    """All of an op's arguments in order, each with its default or None."""
    return {item.name: item.default_value for item in _torch.schema_of(overload).arguments}


def by_name(overload: Any, args: Iterable[Any], kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """All arguments of one call of an op, with the defaults filled in."""
    defaults = defaults_of(overload)
    return defaults | dict(zip(defaults, args, strict=False)) | (kwargs or {})


def takes_keyword(overload: Any, name: str) -> bool:
    return any(
        item.name == name and item.kwarg_only for item in _torch.schema_of(overload).arguments
    )


@lru_cache(maxsize=1024)
def in_place_op(name: str) -> Any:
    """The overload, if a message may run it and it is one kernel that changes a tensor's values.

    For any other name it returns None.
    """
    overload = find_overload(name) if name in _allowed() and name not in checks.GIVEN else None
    if overload is None or not _torch.is_dispatched(name) or _torch.composite_kernel(overload):
        return None
    schema = _torch.schema_of(overload)
    aliases = [item.alias_info for item in (*schema.arguments[:1], *schema.returns)]
    in_place = len(aliases) == 2 and all(alias and alias.is_write for alias in aliases)
    return overload if in_place and torch.Tag.inplace_view not in overload.tags else None


_BUILTINS = BUILTINS | {"gw::copy_slices": partial(copy_slices, in_place_op)}


def quickest_call(overload: Any) -> Callable[..., Any]:
    """torch's own bindings take a microsecond less than an overload's, where they mean the same."""
    function: Callable[..., Any] = _torch.bare_call(overload)
    name = overload.name().removeprefix("aten::")
    is_unary = len(defaults_of(overload)) == 1 and torch.Tag.pointwise in overload.tags
    if name in _ARITHMETIC:
        function = getattr(torch, name.removesuffix(".Tensor"))
    elif is_unary or name in ("detach", "t"):
        function = vars(_torch.TensorBase).get(name, function)
    return function


def _zero_filled(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    result = function(*args, **kwargs)
    if result.layout == torch.strided:
        storages.clear_storage(result)
    return result


def _validated(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    result = function(*args, **kwargs)
    if not result.is_meta:
        storages.validate_sparse(result)
    return result


def _run_check(check: checks.Check, overload: Any, args: Any, kwargs: Any, results: Any) -> None:
    check(**by_name(overload, args, kwargs), results=results)


@cache
def resolve_allowed(name: str) -> ResolvedOp | None:
    """None if this torch lacks the op."""
    overload = DISPATCHED_BY.get(name) if name in _BUILTINS else find_overload(name)
    if overload is None:
        return ResolvedOp(_BUILTINS[name], None) if name in _BUILTINS else None
    function = _BUILTINS.get(name) or quickest_call(overload)
    if name in UNINITIALISED:
        function = partial(_zero_filled, function)
    elif _SPARSE_CONSTRUCTORS.match(name):
        function = partial(_validated, function)
    found = checks.COMPUTED.get(name), checks.GIVEN.get(name)
    computed, given = (check and partial(_run_check, check, overload) for check in found)
    return ResolvedOp(function, overload, computed, given)
