"""The names under which release 1.0 pickled a `Stage`."""

import sys

from gradwire._stages.module import Part, Stage, _Plan

__all__ = ["Part", "Stage", "_Plan"]

sys.modules[f"{__name__}.module"] = sys.modules[__name__]
