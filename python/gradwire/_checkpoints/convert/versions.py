"""A state dict's `_metadata`, from which modules learn the version that wrote their entries."""

import collections
from typing import Any

from gradwire import _torch


def with_versions(items: dict[Any, Any], versions: Any) -> dict[Any, Any]:
    """A state dict whose `_metadata` is `versions`, if there are any."""
    if not versions:
        return items
    state = collections.OrderedDict(items)
    _torch.set_state_dict_versions(state, versions)
    return state


def versions_of(value: Any) -> dict[str, Any]:
    versions = getattr(value, _torch.VERSIONS_ATTRIBUTE, None)
    return versions if isinstance(versions, dict) else {}
