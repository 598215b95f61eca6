"""Short names for the rows and flags of a message's tables. See docs/format.md."""

from typing import Final

from gradwire import _C
from gradwire._contract import FlaggedRow as FlaggedRow
from gradwire._contract import NameRow as NameRow
from gradwire._contract import TensorRow as TensorRow

# A tensor's flags.
REQUIRES_GRAD: Final = _C.TENSOR_REQUIRES_GRAD
HISTORY: Final = _C.TENSOR_HISTORY
PARAMETER: Final = _C.TENSOR_PARAMETER
HAS_GRAD: Final = _C.TENSOR_HAS_GRAD
RETAINS_GRAD: Final = _C.TENSOR_RETAINS_GRAD
FROZEN: Final = _C.TENSOR_FROZEN
CONJUGATE: Final = _C.TENSOR_CONJUGATE
NEGATIVE: Final = _C.TENSOR_NEGATIVE
COALESCED: Final = _C.TENSOR_COALESCED
GRAD_DTYPE: Final = _C.TENSOR_GRAD_DTYPE

# A name's flags.
FROM_MODEL: Final = _C.NAME_FROM_MODEL
ALIAS: Final = _C.NAME_ALIAS

# An op's flags.
OP_GIVEN: Final = _C.OP_GIVEN
OP_KEYWORDS: Final = _C.OP_KEYWORDS

# The sections that `_C.Message.listing` gives.
OBJECT_SECTION: Final = _C.SECTION_OBJECT
GRAPH_SECTION: Final = _C.SECTION_GRAPH
NOTES_SECTION: Final = _C.SECTION_NOTES

NO_ROW: Final = _C.NO_ROW
NO_ID: Final = bytes(_C.ID_SIZE)
