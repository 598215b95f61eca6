"""The rows of a message's tables, as `_C.Message` gives them. See docs/format.md."""

from typing import Final, NamedTuple

# A tensor's flags.
REQUIRES_GRAD: Final = 1 << 0
HISTORY: Final = 1 << 1
PARAMETER: Final = 1 << 2
RETAINS_GRAD: Final = 1 << 6
FROZEN: Final = 1 << 7
CONJUGATE: Final = 1 << 8
NEGATIVE: Final = 1 << 9
COALESCED: Final = 1 << 10

# A name's flags.
FROM_MODEL: Final = 1
ALIAS: Final = 2

# An op's flags.
OP_GIVEN: Final = 4
OP_KEYWORDS: Final = 16

# The sections that `_C.Message.listing` gives.
OBJECT_SECTION: Final = 6
GRAPH_SECTION: Final = 10
NOTES_SECTION: Final = 11

NO_ROW: Final = -1
NO_ID: Final = bytes(16)


class FlaggedRow(NamedTuple):
    """A tensor that is more than strided values. Its links are rows, or NO_ROW."""

    row: int
    flags: int
    grad: int
    base: int
    anchor: int
    is_sparse: bool


class TensorRow(NamedTuple):
    flags: int
    dtype: str
    layout: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    storage: int
    offset: int
    parts: tuple[int, ...]
    in_object: bool


class NameRow(NamedTuple):
    row: int
    name: str
    flags: int
    digest: bytes
