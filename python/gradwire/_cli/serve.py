"""Serve a stage file, or the module that a function makes, to gw.Remote clients.

With --next the output goes on to another server, whose answer is returned. With --trainable the
client's optimizer trains the module, and with --optimizer this server's does. SIGTERM, SIGHUP or
Ctrl-C stops the server, which then writes --save and --checkpoint. It resumes from them if they
exist. An address other than loopback needs a token, which is read from GRADWIRE_TOKEN. If
GRADWIRE_KEY is set, the files that are read must be signed with it, and those written are.
"""

import argparse
from pathlib import Path
from typing import Any

from gradwire._cli import hosting
from gradwire._cli.reading import FILE
from gradwire._format import codecs, files

_PATTERNS: dict[str, Any] = {"metavar": "PATTERN", "action": "append", "default": []}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        type=files.expand,
        help="a stage that gw.save wrote, package.module:factory or file.py:factory",
    )
    parser.add_argument(
        "address",
        nargs="?",
        default="127.0.0.1:7000",
        help="where to listen; port 0 takes a free one (default: %(default)s)",
    )
    parser.add_argument("--next", metavar="ADDRESS", help="the server of the following stage")
    parser.add_argument("--device", help="where to run (default: where the stage was saved)")
    parser.add_argument("--seed", type=int, help="for dropout and other draws")
    parser.add_argument(
        "--keep-eval",
        help="keep the layers that match in eval mode, whatever a client asks; may be repeated",
        **_PATTERNS,
    )

    training = parser.add_argument_group("training")
    trainer = training.add_mutually_exclusive_group()
    trainer.add_argument(
        "--trainable",
        action="store_true",
        help="let the client's optimizer read and train the weights",
    )
    trainer.add_argument(
        "--optimizer",
        choices=["sgd", "adam", "adamw"],
        help="train them here, and let no client read them",
    )
    training.add_argument("--lr", type=float, help="learning rate (default: torch's)")
    training.add_argument("--momentum", type=float, help="for sgd")
    training.add_argument("--weight-decay", type=float)
    training.add_argument(
        "--step",
        choices=["auto", "manual"],
        default="auto",
        help="with the client's optimizer, or at its Remote.step() (default: %(default)s)",
    )
    training.add_argument(
        "--clients-per-step",
        metavar="COUNT",
        type=int,
        help="wait for so many clients, and step once on the mean of their gradients",
    )
    training.add_argument(
        "--freeze",
        help="do not train the parameters that match, such as 'layer1.*'; may be repeated",
        **_PATTERNS,
    )
    training.add_argument(
        "--save",
        help="where the trained stage or state dict goes; resume from it if it exists",
        **FILE,
    )
    training.add_argument(
        "--checkpoint", help="the same, with the optimizer's and the random state", **FILE
    )
    training.add_argument(
        "--save-every", metavar="STEPS", type=int, help="write them this often, and on stopping"
    )

    link = parser.add_argument_group("links, to clients and to the next server")
    hosting.configure(link)
    link.add_argument("--codec", choices=codecs.NAMES[1:])
    link.add_argument("--next-authority", help="reach --next with TLS, trusting this PEM", **FILE)


def run(arguments: argparse.Namespace) -> int:
    if problem := _usage_problem(arguments):
        arguments.usage_error(problem)
    from gradwire._cli.tier import serve_tier

    serve_tier(arguments)
    return 0


def _usage_problem(arguments: argparse.Namespace) -> str | None:
    for option in ("lr", "momentum", "weight_decay", "save_every", "clients_per_step"):
        value, flag = getattr(arguments, option), f"--{option.replace('_', '-')}"
        if value is not None and not arguments.optimizer:
            if option != "save_every":
                return f"{flag} needs --optimizer"
            if not (arguments.trainable and (arguments.save or arguments.checkpoint)):
                return f"{flag} needs --optimizer or --trainable, and a file to write"
        if value is not None and not value >= (option in ("save_every", "clients_per_step")):
            return f"{flag} cannot be {value}"
    if arguments.momentum is not None and arguments.optimizer != "sgd":
        return "--momentum is for --optimizer sgd"
    if arguments.optimizer and not (arguments.save or arguments.checkpoint):
        return "--optimizer needs --save or --checkpoint, or the training would be lost"
    if arguments.trainable and arguments.step == "manual":
        return "--step manual is for --optimizer"
    if arguments.next_authority and not arguments.next:
        return "--next-authority needs --next"
    others = [Path(each).resolve() for each in (arguments.source, arguments.save) if each]
    if arguments.checkpoint and arguments.checkpoint.resolve() in others:
        return "--checkpoint needs a file of its own"
    return None
