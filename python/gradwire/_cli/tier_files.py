"""The files of `gradwire serve`: what it resumes from, and what it writes."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import gradwire as gw
from gradwire._format.files import check_writable
from gradwire._format.inspection.text import printable
from gradwire._format.storages import have_same_bytes
from gradwire._serving.server.weights import STEP_COUNT
from gradwire._stages import Stage

Optimizer = torch.optim.Optimizer | None


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The optimizer's settings that have been given as flags."""
    given = {name: getattr(arguments, name) for name in ("lr", "momentum", "weight_decay")}
    return {name: value for name, value in given.items() if value is not None}


def flag_restorer(module: nn.Module) -> Callable[[], None]:
    """A function that puts back the module's present modes and `requires_grad` flags."""
    modes = [layer.training for layer in module.modules()]
    trainable = [parameter.requires_grad for parameter in module.parameters()]

    def restore() -> None:
        for layer, mode in zip(module.modules(), modes, strict=True):
            layer.training = mode
        for parameter, flag in zip(module.parameters(), trainable, strict=True):
            parameter.requires_grad_(flag)

    return restore


def _say(text: str) -> None:
    print(printable(f"gradwire serve: {text}"), file=sys.stderr, flush=True)


@contextlib.contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (gw.FormatError, gw.GraphError) as error:
        # A command prints its error on one line.
        why = str(error).replace(":\n  ", ": ").replace("\n  ", "; ")
        raise type(error)(f"{path} is in the way, and cannot be resumed from: {why}") from None


class TierFiles:
    """Reads and writes --save and --checkpoint.

    Make it before freezing anything: --save gets the modes and `requires_grad` flags of that
    moment.
    """

    def __init__(self, module: nn.Module, arguments: argparse.Namespace, key: Any) -> None:
        self._module, self._arguments, self._key = module, arguments, key
        self._save: Path | None = arguments.save
        self._checkpoint: Path | None = arguments.checkpoint
        self._restore_original_flags = flag_restorer(module)
        self._seed = arguments.seed
        for path in filter(None, (self._save, self._checkpoint)):
            if path.is_dir():
                raise IsADirectoryError(f"{path} is a folder")
            check_writable(path)  # Fail now, not after the training.

    def resume(self, optimizer: Optimizer) -> None:
        """Loads the files of an earlier run, which `write` would otherwise replace."""
        save, checkpoint, source = self._save, self._checkpoint, Path(self._arguments.source)
        saved = self._saved_weights(save) if save and save.exists() else None
        if checkpoint and checkpoint.exists():
            with _naming_errors(checkpoint):
                self._load_checkpoint(checkpoint, optimizer)
            is_later = save and saved and save.stat().st_mtime_ns > checkpoint.stat().st_mtime_ns
            if is_later and saved and not _same(saved, self._module.state_dict()):
                raise gw.Error(
                    f"{save} is newer than {checkpoint}, and has other weights. Move the one that "
                    "is not to be resumed from"
                )
            _say(f"resuming from {checkpoint}")
            if not (optimizer or self._arguments.trainable):
                self._checkpoint = None  # Writing it would drop its optimizer.
        elif save and saved is not None and not (source.exists() and save.samefile(source)):
            self._module.load_state_dict(saved)
            _say(f"resuming from the weights in {save}")

    def _saved_weights(self, path: Path) -> dict[str, Any]:
        with _naming_errors(path):
            found = gw.load(path, map_location="cpu", key=self._key)
        state = found.state_dict() if isinstance(found, Stage) else found
        if not isinstance(state, dict) or _shapes(state) != _shapes(self._module.state_dict()):
            raise gw.Error(
                f"{path} holds something other than this module's weights: move it, or choose "
                "another --save"
            )
        return state

    def _load_checkpoint(self, path: Path, optimizer: Optimizer) -> None:
        parts = "weights", "random"
        load = functools.partial(gw.load_checkpoint, path, self._module, key=self._key)
        try:
            extra = load(optimizer, only=(*parts, "optimizer") if optimizer else parts)
        except gw.GraphError:
            # Try without the optimizer. If the module is what does not fit, this raises again.
            extra = load(only=parts)
            _say(f"{path} has no optimizer like that of these flags, so this one starts afresh")
        extra = extra if isinstance(extra, dict) else {"seed": self._seed}
        for group in optimizer.param_groups if optimizer else ():
            group.update(given_settings(self._arguments))
            group.setdefault(STEP_COUNT, extra.get("steps", 0))
        # Only a new --seed reseeds. Otherwise the restored random state goes on.
        if self._seed is None:
            self._seed = extra.get("seed")
        elif self._seed != extra.get("seed"):
            torch.manual_seed(self._seed)

    def write(self, optimizer: Optimizer) -> None:
        module = self._module
        module.zero_grad()  # They are applied or abandoned, and a resumed run must not use them.
        if self._checkpoint:
            steps = optimizer.param_groups[0].get(STEP_COUNT, 0) if optimizer else 0
            extra = {"seed": self._seed, "steps": steps}
            gw.save_checkpoint(self._checkpoint, module, optimizer, extra=extra, key=self._key)
        if self._save:
            with contextlib.ExitStack() as undo:
                undo.callback(flag_restorer(module))
                self._restore_original_flags()
                saved = module if isinstance(module, Stage) else module.state_dict()
                gw.save(saved, self._save, key=self._key)


def _shapes(state: dict[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in state.items()}


def _same(saved: dict[str, Any], live: dict[str, Any]) -> bool:
    tensors = ((each, live[name]) for name, each in saved.items() if torch.is_tensor(each))
    return all(have_same_bytes(first, second.to(first.dtype)) for first, second in tensors)
