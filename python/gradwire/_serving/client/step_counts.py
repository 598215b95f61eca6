"""What a client's state dict holds in place of weights that servers' own optimizers train.

A load cannot take such a server back to the moment of the save, so it checks that the server is
there already: at the same count of steps, and with the same buffers, which a forward changes.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradwire._serving.client.proxy import ServerProxy
from gradwire._sessions.requests import CountFor

# Each has a number for each optimizer of the chain. The second is left out if none has buffers.
STEPS_KEY, BUFFERS_KEY = KEYS = "server_steps", "server_buffers"


def entries(server: ServerProxy) -> dict[str, Tensor]:
    found = torch.tensor(server.count_steps(CountFor.SAVING), dtype=torch.int64, device="cpu")
    steps, checksums = (column.clone() for column in found.view(-1, 2).unbind(1))
    return {STEPS_KEY: steps, BUFFERS_KEY: checksums} if checksums.any() else {STEPS_KEY: steps}


def misfit(server: ServerProxy, state: Mapping[str, Any], prefix: str) -> str | None:
    """Why a saved state is not of the moment that the servers are at."""
    steps, checksums = (state.get(prefix + key, []) for key in KEYS)
    if prefix + STEPS_KEY not in state or not server.describe().counts_steps:
        return None
    steps, checksums = (torch.as_tensor(each).flatten().tolist() for each in (steps, checksums))
    now = server.count_steps(CountFor.COMPARING)
    if steps != (counts := [count for count, _ in now]):
        problem = f"had made {steps} steps, and that has made {counts}"
    elif any(saved not in (0, found) for saved, (_, found) in zip(checksums, now, strict=False)):
        problem = "had other buffers, such as BatchNorm's statistics, which training calls change"
    else:
        return None
    return (
        f"it was saved when the server at {server.peer} {problem}. Resume the server from the same "
        "moment"
    )
