"""The attributes that an instance has beside its contents, such as what `__post_init__` sets.

They travel with its details, or a warning names them. Those of plain tensors are in `attributes`.
"""

import contextvars
import warnings
from collections.abc import Collection
from types import MemberDescriptorType
from typing import Any

from torch import Tensor

from gradwire import _torch
from gradwire._objects.kinds import REGISTER, Family, Reduce, class_name
from gradwire._objects.trial_encoding import try_encoding

_is_in_trial = contextvars.ContextVar("is_in_trial", default=False)


def _can_travel(value: Any, reduce: Reduce, with_tensors: bool) -> bool:
    """Tries to encode an attribute's value.

    Attributes of objects inside it get no trial of their own, so a cycle fails and does not loop.
    """
    if _is_in_trial.get():
        return True
    try:
        _is_in_trial.set(True)
        encoder = try_encoding(value, reduce)
    except RecursionError:
        return False
    finally:
        _is_in_trial.set(False)
    return encoder is not None and (with_tensors or not encoder.tensors(0))


def _slots(cls: type) -> list[str]:
    owners = (vars(base) for base in cls.__mro__ if vars(base).get("__slots__"))
    return [name for each in owners for name in each if type(each[name]) is MemberDescriptorType]


def attributes_of(value: Any) -> dict[str, Any]:
    found = {name: getattr(value, name) for name in _slots(type(value)) if hasattr(value, name)}
    attributes = getattr(value, "__dict__", value)
    return found if attributes is value else found | attributes


def _warn(value: Any, left_out: Collection[str]) -> None:
    if left_out:
        warnings.warn(
            f"these attributes of a {class_name(type(value))} cannot travel, and are left out: "
            f"{', '.join(sorted(left_out))}. To choose its state, call {REGISTER}",
            stacklevel=3,
        )


def warn_of_all(value: Any) -> None:
    """Warns that a value's attributes are left out, for a kind that cannot store any."""
    _warn(value, getattr(value, "__dict__", {}).keys() - {_torch.VERSIONS_ATTRIBUTE})


def add_to_details(value: Any, family: Family, details: Any, reduce: Reduce) -> Any:
    if family.own_attributes is None or not (attributes := attributes_of(value)):
        return details
    own, with_tensors = family.own_attributes(value), not isinstance(value, Tensor)
    others = {name: each for name, each in attributes.items() if name not in own}
    kept = {name: each for name, each in others.items() if _can_travel(each, reduce, with_tensors)}
    _warn(value, others.keys() - kept.keys())
    if not kept:
        return details
    return (details, None, kept) if isinstance(details, str) else (*details, kept)


def restore(instance: Any, attributes: dict[str, Any]) -> None:
    if not attributes:
        return
    if isinstance(instance, Tensor) and any(hasattr(type(instance), name) for name in attributes):
        raise ValueError("an attribute would hide a member of its class")
    slots = _slots(type(instance))
    for name, value in attributes.items():
        if name in slots:
            object.__setattr__(instance, name, value)
        else:
            vars(instance)[name] = value
