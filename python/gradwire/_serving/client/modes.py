"""What `train()`, `eval()` and assignments to `training` have asked of a Remote's layers.

Each call carries these changes, and the server makes them in order to the module as it was served.
So a layer's own `train` runs, and no client's modes outlast its call.
"""

from gradwire._serving.client.proxy import ServerProxy
from gradwire._serving.description import Description, ModeChange, pack_modes
from gradwire._sessions import requests
from gradwire.errors import FormatError


class RemoteModes:
    def __init__(self, server: ServerProxy) -> None:
        self._server = server
        # By layer and kind, so that a loop which repeats its changes adds none.
        self.changes: dict[tuple[int, bool], ModeChange] = {}
        # The changes and the description for which the server last gave its layers' modes.
        self._answer: tuple[bytes, Description | None, bytes] = b"", None, b""

    @property
    def packed(self) -> bytes:
        return pack_modes(list(self.changes.values()))

    def add(self, change: ModeChange) -> None:
        if change.layer == 0 and change.calls_train:
            self.changes = {}
        self.changes.pop(change[:2], None)
        self.changes[change[:2]] = change

    def is_training(self, layer: int) -> bool:
        """Only the server can tell a submodule's mode, since a layer may have its own `train`."""
        description = self._server.description
        if layer == 0 or description is None:
            own = [change.mode for change in self.changes.values() if change.layer == 0]
            return own[-1] if own else description is None or description.layers[0].training
        if not (packed := self.packed):
            return description.layers[layer].training
        if self._answer[0] != packed or self._answer[1] is not description:
            flags = self._server.ask(requests.ReadModes(), packed)
            if not isinstance(flags, bytes) or len(flags) != len(description.layers):
                raise FormatError(f"{self._server.peer} did not send its layers' modes")
            self._answer = packed, description, flags
        return bool(self._answer[2][layer])
