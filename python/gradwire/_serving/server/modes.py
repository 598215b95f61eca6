"""Puts a served module's layers in the modes that a client has asked for."""

import fnmatch
import warnings
from collections.abc import Collection

from torch import nn

from gradwire._serving.client.mirror import Mirror
from gradwire._serving.client.remote import Remote, local_layers
from gradwire._serving.description import unpack_modes
from gradwire._serving.server.served import ServedModule

_MOST_NAMES = 8


def pinned_layers(named: dict[str, nn.Module], patterns: Collection[str]) -> list[nn.Module]:
    """Those that `keep_eval` names."""
    if isinstance(patterns, str) or not all(isinstance(each, str) for each in patterns):
        raise TypeError(f"keep_eval is a list of patterns for layers' names, not {patterns!r}")
    for pattern in patterns:
        if not fnmatch.filter(named, pattern):
            raise ValueError(f"keep_eval's pattern {pattern!r} matches no layer of the module")
    return [named[name] for pattern in patterns for name in fnmatch.filter(named, pattern)]


class ServedModes:
    def __init__(self, served: ServedModule, keep_eval: Collection[str]) -> None:
        self._served = served
        self._pinned = pinned_layers(served.named_layers, keep_eval)
        self._first = [(layer, layer.training) for layer in served.own_layers]
        self._first_below = [(remote, dict(remote._modes.changes)) for remote in served.remotes]
        self._root_mode = self._applied_root = served.root.training
        self._applied: bytes | None = None if self._pinned else b""
        self._has_called_train = False
        # What the latest changes ask of the root, if anything.
        self.asked: bool | None = None
        pinned = {id(each) for layer in self._pinned for each in local_layers(layer).values()}
        self.served_in_eval = [x for x, mode in self._first if not mode or id(x) in pinned]
        self._warn_of_mix(pinned)

    def _warn_of_mix(self, pinned: set[int]) -> None:
        named = self._served.named_layers.items()
        free = {name: x for name, x in named if id(x) not in pinned and not isinstance(x, Mirror)}
        if len({layer.training for layer in free.values()}) > 1:
            odd = [name for name, layer in free.items() if layer.training != self._root_mode]
            tops = [name for name in odd if name.rpartition(".")[0] not in odd]
            more = f" and {len(tops) - _MOST_NAMES} more" if len(tops) > _MOST_NAMES else ""
            warnings.warn(
                f"the served module has a mix of modes: {', '.join(tops[:_MOST_NAMES])}{more} "
                f"{'in eval' if self._root_mode else 'in train'} mode, unlike the rest. A client's "
                "train() or eval() will reach every layer but those that keep_eval=[patterns] "
                "names",
                stacklevel=5,
            )

    def apply(self, packed: bytes) -> None:
        root = self._served.root
        # The server's own code may have changed the mode too, as to evaluate after a step.
        if packed == self._applied and root.training == self._applied_root:
            return
        layers = self._served.layers
        changes = unpack_modes(packed, len(layers))
        self._applied = self.asked = None
        self.restore(will_call_train=bool(changes) and changes[0][:2] == (0, True))
        for change in changes:
            if change.calls_train:
                self._has_called_train = True
                layers[change.layer].train(change.mode)
                self.asked = self.asked if change.layer else change.mode
            else:
                layers[change.layer].training = change.mode
        for layer in self._pinned:
            layer.train(False)
        self._applied, self._applied_root = packed, root.training

    def restore(self, will_call_train: bool = False) -> None:
        """Back to how it was served."""
        root = self._served.root
        # A `train` may do more than set flags, such as merge weights, which only it can undo.
        if self._has_called_train and not will_call_train and not isinstance(root, Remote):
            root.train(self._root_mode)
            self._has_called_train = False
        for layer, mode in self._first:
            layer.training = mode
        for remote, changes in self._first_below:
            remote._modes.changes = dict(changes)

    def flags(self, packed: bytes) -> bytes:
        """Each layer's `training` after these changes."""
        self.apply(packed)
        return bytes(bool(layer.training) for layer in self._served.layers)
