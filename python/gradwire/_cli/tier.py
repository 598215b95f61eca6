"""The part of `gradwire serve` that needs torch."""

import argparse
import fnmatch
import itertools
from pathlib import Path
from typing import Any

import torch
from torch import nn, optim

import gradwire as gw
from gradwire._cli.factories import call_factory, is_factory
from gradwire._cli.hosting import listening, tls_context
from gradwire._cli.reading import key_from_environment
from gradwire._cli.tier_files import TierFiles, flag_restorer, given_settings
from gradwire._format.inspection.text import printable
from gradwire._serving.server.modes import pinned_layers
from gradwire._stages import Stage

_OPTIMIZERS: dict[str, Any] = {"sgd": optim.SGD, "adam": optim.Adam, "adamw": optim.AdamW}


class Tier(nn.Module):
    """A stage and the server after it. Unlike nn.Sequential it takes any arguments."""

    def __init__(self, stage: nn.Module, following: nn.Module) -> None:
        super().__init__()
        self.stage = stage
        self.following = following
        self.training = stage.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.following(self.stage(*args, **kwargs))


def serve_tier(arguments: argparse.Namespace) -> None:
    key = key_from_environment()
    module = _module(arguments, key)
    files = TierFiles(module, arguments, key)
    optimizer = _optimizer(module, arguments)
    files.resume(optimizer)
    steps = itertools.count(1)
    has_started = False

    def ready(address: str) -> None:
        nonlocal has_started
        has_started = True
        print(printable(f"serving {arguments.source} at {address}"), flush=True)

    def stepped() -> None:
        if arguments.save_every and next(steps) % arguments.save_every == 0:
            files.write(optimizer)

    with listening(arguments) as options:
        _check_pins(module, arguments.keep_eval)
        options["codec"] = arguments.codec
        served, keep_eval = module, arguments.keep_eval
        if arguments.next is not None:
            tls = tls_context(arguments.next_authority, is_server=False)
            link = {name: options[name] for name in ("timeout", "token", "codec")}
            served = Tier(module, gw.Remote(arguments.next, tls=tls, **link))
            keep_eval = [f"stage.{each}" for each in keep_eval]
        try:
            gw.serve(
                served,
                arguments.address,
                trainable=arguments.trainable,
                optimizer=optimizer,
                step=arguments.step,
                clients_per_step=arguments.clients_per_step or 1,
                keep_eval=keep_eval,
                ready=ready,
                stepped=stepped,
                **options,
            )
        finally:
            # A server that never started must not replace what an earlier one trained.
            if has_started:
                files.write(optimizer)


def _module(arguments: argparse.Namespace, key: Any) -> nn.Module:
    try:
        device = arguments.device and torch.device(arguments.device)
    except RuntimeError:
        raise gw.Error(f"torch has no device {arguments.device!r}") from None
    source = arguments.source
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
    if is_factory(source) and not Path(source).exists():
        made, _ = call_factory(source)
        return made.to(device) if device else made
    stage = gw.load(source, map_location=device or None, key=key)
    if not isinstance(stage, Stage):
        raise gw.FormatError(
            f"{source} holds a {type(stage).__name__}, not a stage. "
            "Write one with gw.save(gw.stage(module, example_args), file)"
        )
    return stage


def _check_pins(module: nn.Module, patterns: list[str]) -> None:
    """Fails at the start if a stage has no program for the mix of modes that --keep-eval makes."""
    pinned = pinned_layers(dict(module.named_modules()), patterns)
    if pinned and isinstance(module, Stage):
        restore = flag_restorer(module)
        module.train()
        for layer in pinned:
            layer.eval()
        module._variants(module._parts())
        restore()


def _optimizer(module: nn.Module, arguments: argparse.Namespace) -> Any:
    """Returns the server's optimizer or None. It freezes what will not be trained, which saves
    computing its gradient."""
    named = dict(module.named_parameters(remove_duplicate=False))
    for pattern in arguments.freeze:
        if not (matches := fnmatch.filter(named, pattern)):
            raise gw.Error(f"--freeze {pattern} matches no parameter of {arguments.source}")
        for name in matches:
            named[name].requires_grad_(False)
    if not (arguments.optimizer or arguments.trainable):
        module.requires_grad_(False)
    tied_names = module.tied_names if isinstance(module, Stage) else {}
    if tied := [name for name in tied_names if name in named and named[name].requires_grad]:
        raise gw.GraphError(
            f"{', '.join(tied)} is tied to a weight of another stage, and this server would see "
            f"only part of its gradient. Pass --freeze {tied[0]}, and freeze it there too"
        )
    if arguments.optimizer is None:
        return None
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not parameters:
        raise gw.Error(f"{arguments.source} has no parameter that requires grad, so none to train")
    return _OPTIMIZERS[arguments.optimizer](parameters, **given_settings(arguments))
