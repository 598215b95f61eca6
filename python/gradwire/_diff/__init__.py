"""`replay` and `diff`: runs a recorded step again, and finds where two steps part.

A record is a program, so both runs can be replayed in float64. Rounding is then too small to
matter, and whatever difference is left is real. The runs are replayed one after the other, and only
a fingerprint of each value is kept. Values are matched by their fingerprints, so the runs need not
have the same ops or the same module names.

- `execution`: runs a step on any device and in any dtype, through the C replay loop.
- `replaying`: `replay`, and the reading of records from files.
- `flow`: which values each value was computed from, and which are the step's results.
- `fingerprints`: a few numbers that identify a tensor, and the search for equal ones.
- `kernels`: checks an op's recorded result against float64.
- `runs`: the replays of one step that a comparison needs.
- `pairing`: finds the inputs and the constants that differ only by a change of dtype.
- `locating`: from the results that differ, back to the op at which they begin to.
- `branches`: tells whether rounding made the runs decide differently.
- `comparison`: puts these together into a verdict.
- `report`, `page` and `case`: the verdict as text, as a page and as a script.
- `result`: `Diff`, the public class, and `diff`.
"""

from gradwire._diff.replaying import replay
from gradwire._diff.result import Diff, diff

__all__ = ["Diff", "diff", "replay"]
