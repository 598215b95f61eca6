"""`open`: reads rows of the tensors in a file of one or more messages, and not the whole file."""

import io
import os
import stat
import warnings
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

from gradwire import _C
from gradwire._contract import TensorRow
from gradwire._format import files, signing
from gradwire._format.appended import find_messages, naming_errors
from gradwire._format.inspection import listings
from gradwire._torch import CPU
from gradwire.errors import FormatError
from gradwire.limits import Limits, check_limit, checked

Index = int | slice | Sequence[int] | Tensor


class _Origin(NamedTuple):
    """What another process needs to open the same messages. It has no key."""

    path: str
    limits: Limits
    size: int
    fingerprint: int
    """A hash of the messages' checksums. Python hashes integers alike in every process."""


class _File(io.FileIO):
    """A store and its columns share it, and the last of them to be freed closes it."""

    origin: _Origin

    def __del__(self) -> None:
        self.close()


def _as_python(index: Any) -> Any:
    """A tensor, an array or a NumPy scalar as a list or a number."""
    return index.tolist() if hasattr(index, "tolist") else index


class Column:
    """One entry of a store's messages, joined along the first dimension.

    It takes an index, a slice or a list of indices, and gives a new contiguous tensor on the CPU.
    """

    def __init__(self, file: _File, name: Hashable, first: TensorRow) -> None:
        self._file, self._name, self._index = file, name, _C.Column()
        self.dtype: torch.dtype = getattr(torch, first.dtype)
        self._row_shape = first.sizes[1:]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), *self._row_shape))

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: Index) -> Tensor:
        rows = index if type(index) is int else _as_python(index)
        if type(rows) is int:
            rows, shape = (rows,), self._row_shape
        else:
            if isinstance(rows, slice):
                rows = range(len(self))[rows]
            elif not isinstance(rows, list | range) or {type(_as_python(x)) for x in rows} - {int}:
                raise TypeError(f"expected an index, a slice or a list of indices, not {index!r}")
            shape = (len(rows), *self._row_shape)
            needed = torch.Size(shape).numel() * self.dtype.itemsize
            check_limit(self._file.origin.limits, "tensor_bytes", needed)
        result: Any = torch.empty(shape, dtype=self.dtype, device=CPU)
        self._index.read(self._file.fileno(), rows, result)
        return result  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"<gradwire column {list(self.shape)} of {self.dtype}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen_column, (self._file.origin, self._name)

    def _append(self, message: _C.Message, row: int, sent: TensorRow) -> None:
        if (getattr(torch, sent.dtype), sent.sizes[1:]) != (self.dtype, self._row_shape):
            raise FormatError(
                f"{_title(self._name)} is {sent.dtype} {list(sent.sizes)}, which cannot be joined "
                f"to {self!r}. Save each batch in one dtype, padded to the same shape"
            )
        self._index.append(message, row)


def _title(name: Hashable) -> str:
    return "its tensor" if name is None else f"its entry {name!r}"


def _entries_of(message: _C.Message) -> dict[Hashable, int]:
    """The row of each of a message's tensors, by key. A tensor alone has the key None."""
    obj = listings.object_of(message)
    if isinstance(obj, listings.Term):
        obj = listings.contents_of(obj) if obj.kind == "object" else {None: obj}
    if not isinstance(obj, dict) or not obj:
        raise FormatError("gw.open reads a tensor or a dict of tensors; read this with gw.load")
    for name, term in obj.items():
        if isinstance(name, listings.Term):
            raise FormatError("gw.open needs keys such as strings or numbers; use gw.load")
        if not isinstance(term, listings.Term) or term.kind != "tensor":
            raise FormatError(f"{_title(name)} is no plain tensor, which gw.open needs")
    return {name: term.details for name, term in obj.items()}


def _obstacle(sent: TensorRow, is_absent: bool) -> str | None:
    """The reason why a tensor cannot be read by rows, or None."""
    if sent.layout != "strided":
        return "is sparse; save to_dense() of it, with codec='sparse'"
    if not sent.sizes:
        return "has no first dimension; save unsqueeze(0) of it"
    if sent.flags & (_C.TENSOR_CONJUGATE | _C.TENSOR_NEGATIVE):
        return "is a conjugate or negative view; save resolve_conj().resolve_neg() of it"
    return "has no values in the file, because of weights='ref'" if is_absent else None


def _absent_rows(message: _C.Message) -> set[int]:
    """The weights that were sent by reference, and the tensors in their memory."""
    rows = {name.row for name in message.names() if name.digest}
    return rows and rows | {each.row for each in message.flagged(False) if each.anchor in rows}


class Store(Dataset[Any], AbstractContextManager["Store"]):
    """The tensors of a file's messages, joined along the first dimension. `gw.open` makes one.

    `store[name]` is a column, and `store[i]` is one sample: a tensor if the messages are tensors,
    and otherwise a dict. A slice or a list of indices gives a batch in the same form. A column has
    `shape`, `dtype` and a length, and indexing it reads those rows into a new tensor.

    Attributes:
        columns: Each column by its key, which need not be a string. A tensor alone has None.
        truncation: None, or the report of a last message that is cut short and left out.
        file_size: The bytes of the whole messages. Truncate the file to this before you append.
        has_graph: Whether a message also holds a backward graph, which a store never reads.
    """

    def __init__(
        self, path: str, key: signing.Key | None, limits: Limits, size: int | None = None
    ) -> None:
        self.columns: dict[Hashable, Column] = {}
        self.has_graph = False
        self._file = _File(path)
        self._uneven: str | None = None
        try:
            status = os.fstat(self._file.fileno())
            size = status.st_size if size is None else min(size, status.st_size)
            starts, self.file_size, self.truncation = find_messages(self._file.fileno(), size)
            checksums = []
            for number, start in enumerate(starts, 1):
                with naming_errors(number, start):
                    checksums.append(self._add_message(start, key, limits))
                check_limit(limits, "tensors", number * len(self.columns))
        except BaseException:
            self.close()
            raise
        self._file.origin = _Origin(os.path.abspath(path), limits, size, hash(tuple(checksums)))

    def _add_message(self, start: int, key: signing.Key | None, limits: Limits) -> tuple[int, int]:
        if key is not None:
            signing.check_in_file(self._file.fileno(), start, key)
        self._file.seek(start)
        message = _C.Message(self._file, limits)
        checksums = message.locate(self._file.fileno(), start)
        self.has_graph |= message.capture_method is not None
        entries, absent = _entries_of(message), _absent_rows(message)
        if start and entries.keys() != self.columns.keys():
            raise FormatError(f"it has the keys {list(entries)}, and not {list(self.columns)}")
        counts = {}
        for name, row in entries.items():
            sent = message.tensor(row)
            if obstacle := _obstacle(sent, row in absent):
                raise FormatError(f"{_title(name)} {obstacle}")
            row_size = torch.Size(sent.sizes[1:]).numel() * getattr(torch, sent.dtype).itemsize
            check_limit(limits, "tensor_bytes", row_size)
            if not start:
                self.columns[name] = Column(self._file, name, sent)
            self.columns[name]._append(message, row, sent)
            counts[name] = sent.sizes[0]
        if len(set(counts.values())) > 1:
            self._uneven = f"a message's entries have different numbers of rows, {counts}"
        return checksums

    def __len__(self) -> int:
        self._check_samples()
        return len(next(iter(self.columns.values())))

    def __getitem__(self, index: str | Index) -> Any:
        if isinstance(index, str):
            if index not in self.columns:
                raise KeyError(f"the file lacks {index!r}; its keys are {list(self.columns)}")
            return self.columns[index]
        self._check_samples()
        sample = {name: column[index] for name, column in self.columns.items()}
        return sample[None] if len(sample) == 1 and None in sample else sample

    def _check_samples(self) -> None:
        if self._uneven is not None:
            raise FormatError(f"the store has no samples, since {self._uneven}; use store[name]")

    def __contains__(self, name: Hashable) -> bool:
        return name in self.columns

    def keys(self) -> list[Hashable]:
        """The keys of the columns. `dict(store)` maps each of them to its column."""
        return list(self.columns)

    def close(self) -> None:
        """Closes the file. Rows that have been read stay valid."""
        self._file.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<gradwire.Store of {self._file.name!r}: {self.columns}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._file.origin,)


def _reopen(origin: _Origin) -> Store:
    """Opens a pickled store, as in a DataLoader's spawned worker. Its messages must be the same."""
    store = Store(origin.path, None, origin.limits, origin.size)
    if store._file.origin != origin:
        raise FormatError(f"{origin.path} has changed since the store was opened; open it again")
    return store


def _reopen_column(origin: _Origin, name: Hashable) -> Column:
    return _reopen(origin).columns[name]


def open(
    path: files.Path, *, key: signing.Key | None = None, limits: Limits | None = None
) -> Store:
    """Opens a file of one or more messages, each a tensor or a dict of tensors, to read rows.

    It reads only the metadata, and runs no op. Bytes are verified when they are first read. If the
    last message is cut short, the store has the messages before it, and a warning says so.

    Args:
        key: Demands this signature of each message. Checking it reads the whole file once.
        limits: Caps on what each message and each read may ask for.

    Raises:
        FormatError: The file is damaged or wrongly signed, or its messages cannot be joined.
        LimitError: A message is beyond `limits`.
    """
    path = files.expand(path)
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError(f"gw.open needs a regular file, and {path} is a folder, pipe or device")
    store = Store(path, key, checked(limits))
    if store.truncation is not None:
        warnings.warn(f"{path}: {store.truncation}", stacklevel=2)
    return store
