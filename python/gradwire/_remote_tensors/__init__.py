"""Remote tensors: tensors whose values are on a server or a worker. Both use this one engine.

On the client, a `RemoteTensor` (`tensor`) has a shape and a handle. To torch it is a CPU tensor,
and autograd treats it as any other. Below autograd, each op on it reaches a callback in C
(csrc/binding/remote), which appends the op to a queue and returns new remote tensors at once. It
follows a plan (`planner`), which a meta kernel gives (`meta_shapes`). An op with no plan, or with
local arguments, goes through `dispatch` to `placement`, which chooses where it runs. The `Proxy`
(`proxy`) sends the queue as op records, and waits only for a value.

On the server, an `OpExecutor` (`executor`) runs those records on one session's table of handles.
A served module differs from a worker in three ways: its weights have handles from the start, it
runs a shorter list of ops (`operators`), and it checks writes to its weights.

`failures` has the errors of ops that fail on the server, `optimizers` keeps an optimizer's state
beside its parameters, `aliases` notices when a local and a remote tensor that should share memory
would differ, and `sealed` has the rules for gradients that a client may not read.

The names below are all that checkpoints and the other features use.
"""

from gradwire._remote_tensors.failures import DeviceLost
from gradwire._remote_tensors.optimizers import move_state
from gradwire._remote_tensors.sealed import WithheldGradient, is_sealed
from gradwire._remote_tensors.tensor import OWN_ATTRIBUTES, RemoteTensor, fetch, is_blank
from gradwire._remote_tensors.uploads import upload_if_remote

__all__ = [
    "OWN_ATTRIBUTES",
    "DeviceLost",
    "RemoteTensor",
    "WithheldGradient",
    "fetch",
    "is_blank",
    "is_sealed",
    "move_state",
    "upload_if_remote",
]
