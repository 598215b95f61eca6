"""The part of `gradwire serve` that needs torch."""

import argparse
import fnmatch
import itertools
import os
import ssl
import tempfile
from typing import Any

import torch

import gradwire as gw
from gradwire.cli.reading import key_from_environment
from gradwire.stages import Stage

_OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


class Tier(torch.nn.Module):
    """A stage and the server after it. Unlike nn.Sequential it takes any arguments."""

    def __init__(self, stage: Stage, following: torch.nn.Module) -> None:
        super().__init__()
        self.stage = stage
        self.following = following
        self.training = following.training = stage.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.following(self.stage(*args, **kwargs))


def serve_tier(arguments: argparse.Namespace) -> None:
    key = key_from_environment()
    try:
        device = arguments.device and torch.device(arguments.device)
    except RuntimeError:
        raise gw.Error(f"torch has no device {arguments.device!r}") from None
    stage = gw.load(arguments.file, map_location=device or None, key=key)
    if not isinstance(stage, Stage):
        raise gw.FormatError(
            f"{arguments.file} holds a {type(stage).__name__}, not a stage. "
            "Write one with gw.save(gw.stage(module, example_args), file)"
        )
    trainable = [parameter for parameter in stage.parameters() if parameter.requires_grad]
    optimizer = _optimizer(stage, arguments)
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
    if arguments.checkpoint and arguments.checkpoint.exists():
        gw.load_checkpoint(arguments.checkpoint, stage, optimizer, key=key)
    for path in filter(None, (arguments.save, arguments.checkpoint)):
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder")
        tempfile.TemporaryFile(dir=path.parent).close()  # Fail now, not after the training.

    def write() -> None:
        stage.zero_grad()  # They are applied or abandoned, and a resumed run must not use them.
        if arguments.checkpoint:
            gw.save_checkpoint(arguments.checkpoint, stage, optimizer, key=key)
        if arguments.save:
            frozen = [each for each in trainable if not each.requires_grad]
            _set_requires_grad(frozen, True)  # The file keeps the flags that it came with.
            try:
                gw.save(stage, arguments.save, key=key)
            finally:
                _set_requires_grad(frozen, False)

    if optimizer is not None and arguments.save_every:
        steps = itertools.count(1)

        def after_step(*_: Any) -> None:
            if next(steps) % arguments.save_every == 0:
                write()

        optimizer.register_step_post_hook(after_step)

    listening = False

    def ready(address: str) -> None:
        nonlocal listening
        listening = True
        print(f"serving {arguments.file} at {address}", flush=True)

    options = {
        "timeout": arguments.timeout,
        "codec": arguments.codec,
        "token": os.environ.get("GRADWIRE_TOKEN") or None,
    }
    try:
        gw.serve(
            Tier(stage, _following(arguments, options)),
            arguments.address,
            optimizer=optimizer,
            step=arguments.step,
            tls=_server_tls(arguments.certificate),
            ready=ready,
            **options,
        )
    except ValueError as error:  # An address or an option that the link refuses.
        raise gw.Error(str(error)) from error
    finally:
        # A server that never started must not replace what an earlier one trained.
        if listening:
            write()


def _set_requires_grad(parameters: list[torch.nn.Parameter], value: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad_(value)


def _optimizer(stage: Stage, arguments: argparse.Namespace) -> torch.optim.Optimizer | None:
    """Freezes what will not be trained, which saves computing its gradient."""
    named = dict(stage.named_parameters(remove_duplicate=False))
    for pattern in arguments.freeze:
        if not (matches := fnmatch.filter(named, pattern)):
            raise gw.Error(f"--freeze {pattern} matches no parameter of {arguments.file}")
        for name in matches:
            named[name].requires_grad_(False)
    if arguments.optimizer is None:
        stage.requires_grad_(False)
        return None
    if tied := [name for name in stage.tied_names if name in named and named[name].requires_grad]:
        raise gw.GraphError(
            f"{', '.join(tied)} is tied to a weight of another stage, and this server would see "
            f"only part of its gradient. Pass --freeze {tied[0]}, and freeze it there too"
        )
    parameters = [parameter for parameter in stage.parameters() if parameter.requires_grad]
    if not parameters:
        raise gw.Error(f"{arguments.file} has no parameter that requires grad, so none to train")
    given = {name: getattr(arguments, name) for name in ("lr", "momentum", "weight_decay")}
    options = {name: value for name, value in given.items() if value is not None}
    optimizer: torch.optim.Optimizer = _OPTIMIZERS[arguments.optimizer](parameters, **options)
    return optimizer


def _following(arguments: argparse.Namespace, options: dict[str, Any]) -> torch.nn.Module:
    if arguments.next is None:
        return torch.nn.Identity()
    authority = arguments.next_authority
    tls = ssl.create_default_context(cafile=authority) if authority else None
    return gw.Remote(arguments.next, tls=tls, **options)


def _server_tls(certificate: str | None) -> ssl.SSLContext | None:
    if certificate is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate)
    return context
