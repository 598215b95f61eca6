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
        self._changes: dict[tuple[int, bool], ModeChange] = {}
        self._packed: bytes | None = b""
        self._flags: tuple[bytes, Description | None, list[bool]] = b"", None, []

    @property
    def changes(self) -> list[ModeChange]:
        return list(self._changes.values())

    @changes.setter
    def changes(self, changes: list[ModeChange]) -> None:
        self._changes, self._packed = {each[:2]: each for each in changes}, None

    @property
    def packed(self) -> bytes:
        if (packed := self._packed) is None:
            packed = self._packed = pack_modes(self.changes)
        return packed

    def add(self, change: ModeChange) -> None:
        if change.layer == 0 and change.calls_train:
            self._changes = {}
        self._changes.pop(change[:2], None)
        self._changes[change[:2]], self._packed = change, None

    def is_training(self, layer: int) -> bool:
        description = self._server.description
        if layer == 0 or description is None:
            own = [change.mode for change in self.changes if change.layer == 0]
            return own[-1] if own else description is None or description.layers[0].training
        packed, described, flags = self._flags
        if packed != self.packed or described is not description:
            packed = self.packed
            if description.plain_modes or not packed:
                flags = self._work_out(description)
            else:
                flags = self._ask(description, packed)
            self._flags = packed, description, flags
        return flags[layer]

    def _work_out(self, description: Description) -> list[bool]:
        flags = [layer.training for layer in description.layers]
        for change in self.changes:
            reached, pending = {change.layer}, [change.layer]
            while pending:
                flags[layer := pending.pop()] = change.mode
                if change.calls_train:
                    children = set(description.layers[layer].children.values()) - reached
                    reached |= children
                    pending += children
        return flags

    def _ask(self, description: Description, packed: bytes) -> list[bool]:
        server = self._server
        flags = server.ask(requests.ReadModes(), packed)
        if not isinstance(flags, bytes) or len(flags) != len(description.layers):
            raise FormatError(f"{server.peer} did not send its layers' modes")
        return list(map(bool, flags))
