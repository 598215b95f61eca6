"""The name under which release 1.0 pickled the settings of a `Remote` with accept_graph=True."""

import sys

from gradwire._replay.context import LoadContext as Context

__all__ = ["Context"]

sys.modules[f"{__name__}.context"] = sys.modules[__name__]
