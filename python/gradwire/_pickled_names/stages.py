"""The names under which release 1.0 pickled a `Stage`."""

import sys

from gradwire._stages.module import Part, Stage
from gradwire._stages.module import StagePlan as _Plan

__all__ = ["Part", "Stage", "_Plan"]

sys.modules[f"{__name__}.module"] = sys.modules[__name__]
