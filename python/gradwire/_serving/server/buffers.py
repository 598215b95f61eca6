"""Keeps one client's calls from changing an inference server's buffers for the others.

A call never runs on the served buffers themselves. It is lent the client's own copies, where the
client has any, and otherwise spare ones that all clients share. A spare that the call changes
becomes that client's own. So a client pays only for the buffers that it updates.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradwire import _torch
from gradwire.errors import LimitError

# By a layer's place in the list, and a buffer's name.
OwnBuffers = dict[tuple[int, str], Tensor | None]


def _is_changed(lent: Tensor | None, version: int, served: Tensor) -> bool:
    """Batch normalization and `.data` write without moving a version, so it compares values too."""
    if lent is None or _torch.version_of(lent) != version:
        return lent is not None
    is_plain = type(lent) is Tensor and lent.layout == torch.strided and not lent.is_meta
    return is_plain and not torch.equal(lent, served)


class PrivateBuffers:
    def __init__(self, layers: list[nn.Module], most_clients: int) -> None:
        self.layers, self._most_clients = [*filter(_torch.buffer_table, layers)], most_clients
        # By the id of a served buffer: that buffer, its version, and the spare.
        self._spares: dict[int, tuple[Tensor, int, Tensor]] = {}

    def _spare_for(self, served: Tensor) -> Tensor:
        known = self._spares.get(id(served))
        if known is None or known[1] != _torch.version_of(served):
            known = self._spares[id(served)] = served, _torch.version_of(served), served.clone()
        return known[2]

    @contextlib.contextmanager
    def lent(self, clients: dict[int, OwnBuffers], client: int) -> Iterator[None]:
        """Runs the block on a client's buffers, and keeps for that client those that it changes."""
        own = clients.get(client, {})
        loans: list[tuple[tuple[int, str], dict[str, Any], Any, Any, int]] = []
        fresh: dict[int, Tensor] = {}
        try:
            for index, layer in enumerate(self.layers):
                # torch's own layers write to no buffer in eval mode.
                is_torchs = type(layer).__module__.startswith("torch.nn.modules.")
                table = _torch.buffer_table(layer)
                for name, served in list(table.items()):
                    if (index, name) in own:
                        lent = own[index, name]
                    elif served is None:
                        lent = None
                    elif served.requires_grad or (is_torchs and not layer.training):
                        continue
                    elif layer.training:
                        # It is about to change, and others' graphs may have saved the spare.
                        lent = fresh[id(served)] if id(served) in fresh else served.clone()
                        fresh[id(served)] = lent
                    else:
                        lent = self._spare_for(served)
                    version = 0 if lent is None else _torch.version_of(lent)
                    loans.append(((index, name), table, served, lent, version))
                    table[name] = lent
            yield
        finally:
            for key, table, served, lent, version in loans:
                used, table[key[1]] = table.get(key[1]), served
                is_written = key not in own and _is_changed(lent, version, served)
                if is_written:
                    self._spares.pop(id(served), None)
                if is_written or used is not lent:
                    own[key] = used
            # The server's own code may have replaced a buffer.
            for stale in self._spares.keys() - {id(loan[2]) for loan in loans} if not own else ():
                del self._spares[stale]
            if own and client not in clients:
                if len(clients) >= self._most_clients:
                    raise LimitError("this session acts for more clients than the limits= allow")
                clients[client] = own
