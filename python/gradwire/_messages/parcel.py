"""`Parcel`: a message for whatever carries pickles."""

import pickle
from typing import Any, SupportsIndex

from gradwire._messages.public import dumps, loads
from gradwire._objects.sending import classes_in
from gradwire._objects.walking import instances_in, map_instances


def _has_name(cls: type) -> bool:
    try:
        pickle.dumps(cls)
    except (AttributeError, pickle.PicklingError):
        return False
    return True


def _unpickle(message: Any, classes: list[type]) -> Any:
    return loads(message, allow=classes)


# Pickles call it by this name, which every release has.
_unpickle.__module__ = "gradwire.parcel"


class Parcel:
    """Unpickles as `obj`, graph included: for queues, pools, a DataLoader, Ray and Dask.

    `obj` is serialized here and now, so that errors reach the caller and not a queue's thread.
    The options are those of `dumps`, except `key=` and `weights="ref"`.
    """

    __slots__ = ("_classes", "_message")

    def __init__(self, obj: Any, **options: Any) -> None:
        if options.get("key") is not None:
            raise ValueError("a Parcel takes no key=: unpickling has none to check it with")
        if options.get("weights") == "ref":
            raise ValueError('a Parcel takes no weights="ref": unpickling has no model to bind')
        self._message = dumps(obj, **options)
        # A pickle imports by name anyway, so the object keeps the classes that pickle can name.
        self._classes = [cls for cls in classes_in(obj) if _has_name(cls)]

    def open(self: Any) -> Any:
        """What unpickling would give, for a parcel that never left its process.

        `Parcel.open(item)` takes any item, and opens the parcels in it, if there are any. So it
        gives the same for a DataLoader's batch with workers, which unpickle, and without.
        """
        if isinstance(self, Parcel):
            return loads(self._message, allow=self._classes)
        has_any = any(instances_in(self, Parcel))
        return map_instances(Parcel.open, self, Parcel) if has_any else self

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        out_of_band = protocol.__index__() >= 5
        message = pickle.PickleBuffer(self._message) if out_of_band else self._message
        return _unpickle, (message, self._classes)

    def __repr__(self) -> str:
        return f"<gradwire.Parcel of {len(self._message)} bytes>"
