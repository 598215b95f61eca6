"""`Parcel`: a message for whatever carries pickles."""

import pickle
from typing import Any, SupportsIndex

from gradwire.messages import dumps, loads


class Parcel:
    """Unpickles as `obj`, graph included: for queues, pools, a DataLoader, Ray and Dask.

    `obj` is serialized here and now, so that errors reach the caller and not a queue's thread.
    The options are those of `dumps`.
    """

    __slots__ = ("_message",)

    def __init__(self, obj: Any, **options: Any) -> None:
        if options.get("key") is not None:
            raise ValueError("a Parcel takes no key=: unpickling has none to check it with")
        if options.get("weights") == "ref":
            raise ValueError('a Parcel takes no weights="ref": unpickling has no model to bind')
        self._message = dumps(obj, **options)

    def open(self) -> Any:
        """What unpickling would give, for a parcel that never left its process."""
        return loads(self._message)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        out_of_band = protocol.__index__() >= 5
        return loads, (pickle.PickleBuffer(self._message) if out_of_band else self._message,)

    def __repr__(self) -> str:
        return f"<gradwire.Parcel of {len(self._message)} bytes>"
