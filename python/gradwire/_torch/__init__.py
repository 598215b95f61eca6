"""Every use of torch's private names, a file for each feature. No other package has any.

Nothing is checked up front. `lookup.private` puts a stand-in where a name is missing, so a torch
that has dropped one fails in the feature that uses it, with an error that names both.

The small files are gathered here, to be used as `_torch.name`. These are imported by their users:
`redispatching` runs an op from a dispatch mode, `node_layout` reads a node's hooks from its memory,
`copy_slices` the node of an in-place op on a view, `saved_hooks` replaces a saved tensor's hook,
`diverting` gives a thread its own generators and buffers, `activation_checkpoints` looks into
torch.utils.checkpoint, `export` into torch.export, and `arithmetic` names the ops on sizes.
`shared_patch` lets several threads share one temporary change to torch.
"""

# ruff: noqa: F403
from torch import Tensor as Tensor

from gradwire._torch.callers import *
from gradwire._torch.compiler import *
from gradwire._torch.dispatch import *
from gradwire._torch.distributed import *
from gradwire._torch.engine import *
from gradwire._torch.lookup import NO_CONTEXT as NO_CONTEXT
from gradwire._torch.lookup import private
from gradwire._torch.modules import *
from gradwire._torch.nodes import *
from gradwire._torch.operators import *
from gradwire._torch.optimizers import *
from gradwire._torch.swapping import *
from gradwire._torch.tensors import *
from gradwire._torch.wrappers import *

pytree = private("torch.utils._pytree:", "containers")
