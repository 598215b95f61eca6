"""The name under which a `Parcel` is pickled."""

from gradwire._messages.parcel import _unpickle

__all__ = ["_unpickle"]
