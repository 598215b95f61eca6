"""The families of users' classes that travel with no set-up.

A reader that lacks the class gets the contents, as a plain value, unless the family has a remedy.
"""

import dataclasses
import enum
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from torch.nn.utils.rnn import PackedSequence

from gradwire._objects.classes import registrations
from gradwire._objects.kinds import Family, class_name
from gradwire._objects.standard_types import FACTORIES, factory_name
from gradwire._torch import pytree
from gradwire.errors import GraphError

CONTAINERS = (dict, list, tuple, set, frozenset)


def _check_fields(cls: type, known: list[str], sent: list[str]) -> None:
    if known != sent:
        raise GraphError(f"{class_name(cls)} has the fields {known} here, but was sent with {sent}")


def _named_tuple(cls: Any, fields: list[str], items: tuple[Any, ...]) -> Any:
    _check_fields(cls, list(cls._fields), fields)
    value = cls._make(items)
    if isinstance(value, PackedSequence) and not getattr(value.batch_sizes, "is_meta", True):
        # Its users read the sizes on the CPU, wherever `map_location` has put the rest.
        return value._replace(batch_sizes=value.batch_sizes.cpu())
    return value


def fields_of(value: Any) -> dict[str, Any]:
    """The fields of a dataclass instance that have been set, by name."""
    names = (field.name for field in dataclasses.fields(value))
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _dataclass(cls: Any, _: None, items: dict[str, Any]) -> Any:
    fields = [field.name for field in dataclasses.fields(cls) if field.init or field.name in items]
    _check_fields(cls, sorted(fields), sorted(items))
    # The fields already hold what __post_init__ made of them.
    instance = object.__new__(cls)
    for name, item in items.items():
        object.__setattr__(instance, name, item)
    return instance


def _take_pytree_apart(value: Any) -> tuple[Any, Any]:
    children, context = pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)
    contents: Any = tuple(children)
    if isinstance(value, Mapping) and list(map(id, value.values())) == list(map(id, children)):
        contents = dict(value)
    return (class_name(type(value)), context), contents


def _pytree(cls: type, context: Any, contents: Any) -> Any:
    if cls not in pytree.SUPPORTED_NODES:
        return contents
    children = contents.values() if isinstance(contents, dict) else contents
    return pytree.SUPPORTED_NODES[cls].unflatten_fn(list(children), context)


def _take_subclass_apart(value: Any) -> tuple[Any, Any]:
    name, base = class_name(type(value)), _base_of(type(value))
    if isinstance(value, defaultdict):
        return (name, factory_name(value)), dict(value)
    return name, base(value)


def _mirrored_keys(value: Any) -> Collection[str]:
    """The keys of a dict that are also its attributes, as in a dict with attribute access.

    Those attributes need not travel, because the constructor sets them again.
    """
    items = value.items() if isinstance(value, dict) else ()
    return {key for key, item in items if vars(value).get(key, value) is item}


def _base_of(cls: type) -> Any:
    return next((base for base in CONTAINERS if issubclass(cls, base)), None)


def _subclass(cls: Any, factory: str | None, contents: Any) -> Any:
    if (base := _base_of(cls)) is None:
        return contents
    if base in (tuple, frozenset):
        return base.__new__(cls, contents)
    # The constructor sets up what did not travel, but it may take anything for its argument.
    try:
        instance = cls(contents)
    except (AttributeError, TypeError, ValueError):
        instance = base.__new__(cls)
    if isinstance(instance, defaultdict) and factory is not None:
        instance.default_factory = FACTORIES[factory]
    if base is dict:
        plain: Any = OrderedDict if isinstance(instance, OrderedDict) else dict
        plain.clear(instance)
        for key, item in dict(contents).items():
            plain.__setitem__(instance, key, item)
    else:
        base.__init__(instance, contents)
    return instance


REGISTERED = Family(
    "registered",
    lambda cls: cls in registrations,
    lambda value: (class_name(type(value)), registrations[type(value)].to_state(value)),
    lambda cls, _, state: registrations[cls].from_state(state),
    is_container=False,
    remedy="call gradwire.register for it here too",
)

_ENUM = Family(
    "enum_member",
    lambda cls: issubclass(cls, enum.Enum),
    lambda value: (class_name(type(value)), value.value),
    lambda cls, _, value: cls(value) if issubclass(cls, enum.Enum) else value,
    is_container=False,
    remedy="import the module that defines this enum, or send its .value",
)

FAMILIES = (
    _ENUM,
    # Format 1.0 has this one, which gives a reader without the class the member's value.
    _ENUM._replace(name="enum", remedy=None),
    Family(
        "named_tuple",
        lambda cls: issubclass(cls, tuple) and hasattr(cls, "_make"),
        lambda value: ((class_name(type(value)), list(value._fields)), tuple(value)),
        _named_tuple,
        own_attributes=lambda _: (),
    ),
    Family(
        "dataclass",
        lambda cls: dataclasses.is_dataclass(cls) and not issubclass(cls, Mapping),
        lambda value: (class_name(type(value)), fields_of(value)),
        _dataclass,
        own_attributes=fields_of,
    ),
    Family("pytree", lambda cls: cls in pytree.SUPPORTED_NODES, _take_pytree_apart, _pytree),
    Family(
        "subclass",
        lambda cls: issubclass(cls, CONTAINERS),
        _take_subclass_apart,
        _subclass,
        own_attributes=_mirrored_keys,
    ),
)
