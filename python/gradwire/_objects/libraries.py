"""The families for classes of transformers, tokenizers and tensordict. None is imported here."""

import sys
from collections import UserDict
from typing import Any

import torch

from gradwire._objects.kinds import Family, class_name
from gradwire.errors import GraphError


def _is_cache_part(cls: type) -> bool:
    """Whether it is transformers' key-value cache, a layer of one, or a configuration."""
    if issubclass(cls, torch.nn.Module | UserDict):
        return False
    return any(
        base.__module__ == "transformers.cache_utils" or base.__name__.endswith(("Cache", "Config"))
        for base in cls.__mro__
        if base.__module__.startswith("transformers.")
    )


def _instance(cls: Any, _: None, attributes: dict[str, Any]) -> Any:
    instance = object.__new__(cls)
    vars(instance).update(attributes)
    return instance


def _take_class_apart(cls: type) -> tuple[str, None]:
    """Sends a class by name. A key-value cache holds the class of the layers that it will add."""
    if not _is_cache_part(cls):
        raise GraphError(f"the class {class_name(cls)} cannot travel; send its name")
    return class_name(cls), None


def _encoding(cls: Any, _: None, state: bytes) -> Any:
    encoding = cls()
    encoding.__setstate__(state)
    return encoding


def _derives_from(cls: type, name: str) -> bool:
    base = getattr(sys.modules.get("tensordict"), name, None)
    return base is not None and issubclass(cls, base)


def _is_tensor_dict(cls: type) -> bool:
    return _derives_from(cls, "TensorDictBase") and not _is_stack(cls)


def _is_stack(cls: type) -> bool:
    return _derives_from(cls, "LazyStackedTensorDict")


def _is_tensor_class(cls: type) -> bool:
    tensordict = sys.modules.get("tensordict")
    return tensordict is not None and bool(tensordict.is_tensorclass(cls))


def _take_tensor_dict_apart(value: Any) -> tuple[Any, Any]:
    """Any TensorDict, also a view of one or one on disk, arrives as an ordinary TensorDict."""
    names = value.names if any(value.names) else None
    details = list(value.batch_size), names, value.device is not None, value.is_locked
    return (class_name(sys.modules["tensordict"].TensorDict), details), dict(value.items())


def _tensor_dict(cls: Any, details: Any, items: dict[str, Any]) -> Any:
    batch_size, names, has_device, is_locked = details
    # Its device is wherever `map_location` has put its tensors.
    devices = (getattr(item, "device", None) for item in items.values())
    device = next(filter(None, devices), "cpu") if has_device else None
    return cls(items, batch_size=batch_size, device=device, names=names, lock=is_locked)


def _take_tensor_class_apart(value: Any) -> tuple[Any, Any]:
    if _derives_from(type(value), "NonTensorDataBase"):
        return (class_name(type(value)), list(value.batch_size)), {"data": value.data}
    fields = dict.fromkeys(value.__dataclass_fields__) | dict(value.items())
    return (class_name(type(value)), list(value.batch_size)), fields


FAMILIES = (
    Family(
        "instance", _is_cache_part, lambda value: (class_name(type(value)), vars(value)), _instance
    ),
    Family(
        "class",
        lambda cls: issubclass(cls, type) or _is_cache_part(cls),
        _take_class_apart,
        lambda cls, *_: cls,
        is_container=False,
    ),
    Family(
        "user_dict",
        lambda cls: issubclass(cls, UserDict),
        lambda value: (class_name(type(value)), dict(value.data)),
        lambda cls, _, items: _instance(cls, None, {"data": dict(items)}),
        own_attributes=lambda _: ("data",),
    ),
    Family(
        "encoding",
        lambda cls: class_name(cls) == "tokenizers.Encoding",
        lambda value: (class_name(type(value)), value.__getstate__()),
        _encoding,
        is_container=False,
    ),
    Family("tensor_dict", _is_tensor_dict, _take_tensor_dict_apart, _tensor_dict),
    Family(
        "tensor_dict_stack",
        _is_stack,
        lambda value: ((class_name(type(value)), value.stack_dim), list(value.tensordicts)),
        lambda cls, dimension, items: cls(*items, stack_dim=dimension),
    ),
    Family(
        "tensor_class",
        _is_tensor_class,
        _take_tensor_class_apart,
        lambda cls, batch_size, fields: cls(**fields, batch_size=batch_size),
    ),
)


def entries_of(value: Any) -> Any:
    """The mapping that holds a value's parts, if it is one of these that changes in place."""
    cls = type(value)
    if issubclass(cls, UserDict) or _is_tensor_dict(cls):
        return value
    return vars(value) if _is_cache_part(cls) else None
