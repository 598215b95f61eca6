"""The options that `plan` and `split` share."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gradwire as gw
from gradwire._format import codecs, files
from gradwire.errors import Error

_INPUT = re.compile(r"(?:([A-Za-z_]\w*)=)?(\d+(?:[x,]\d+)*)(?::(\w+))?")
_SWITCHES = {"True": True, "False": False, "None": None}


class Input(NamedTuple):
    """An example argument: a tensor of some shape, or a switch such as use_cache=False."""

    keyword: str | None
    shape_or_value: list[int] | bool | None
    dtype: str | None = None


def _input(text: str) -> Input:
    keyword, _, value = text.partition("=")
    if keyword.isidentifier() and value in _SWITCHES:
        return Input(keyword, _SWITCHES[value])
    if (match := _INPUT.fullmatch(text)) is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not like 1x3x224x224 or input_ids=1x128:int64"
        )
    return Input(match[1], list(map(int, re.split("[x,]", match[2]))), match[3])


def configure(parser: argparse.ArgumentParser, needs_hardware: bool) -> None:
    parser.add_argument(
        "factory",
        type=files.expand,
        help="package.module:factory or file.py:factory, which returns a model, or "
        "(model, example_args[, kwargs])",
    )
    parser.add_argument(
        "--input",
        metavar="[NAME=]SHAPE[:DTYPE]",
        type=_input,
        action="append",
        default=[],
        help="an example argument, such as 1x3x224x224, input_ids=1x128:int64 or "
        "use_cache=False; may be repeated",
    )
    parser.add_argument("--training", action="store_true", help="plan for training, in train mode")
    numbers: dict[str, Any] = {"type": float, "nargs": "+", "metavar": "N"}
    hardware = parser.add_argument_group("tiers and links, the device's first")
    hardware.add_argument(
        "--flops", required=needs_hardware, help="each tier's FLOP/s, such as 5e9 2e11", **numbers
    )
    hardware.add_argument(
        "--mbit", required=needs_hardware, help="each link's Mbit/s, or one for all", **numbers
    )
    hardware.add_argument("--latency-ms", help="their round trips (default: 0)", **numbers)
    hardware.add_argument("--codec", choices=codecs.NAMES[1:], help="what the links will use")


def _hardware(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for name in ("flops", "mbit", "training")}
    return given | {"latency_ms": arguments.latency_ms or 0}


def check_hardware(arguments: argparse.Namespace) -> None:
    """Checks --flops, --mbit and --latency-ms, before a large model is built."""
    from gradwire._plan.hardware import Hardware

    try:
        Hardware(**_hardware(arguments))
    except ValueError as error:
        arguments.usage_error(f"--{str(error).replace('latency_ms', 'latency-ms')}")


@contextmanager
def running_the_example(arguments: argparse.Namespace) -> Iterator[None]:
    """Turns the model's failure on an unsuitable --input into an error of one line."""
    try:
        yield
    except Error:
        raise
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        if not arguments.input:
            raise
        raise Error(f"the model fails on that --input: {type(error).__name__}: {error}") from error


def make_plan(arguments: argparse.Namespace, model: Any, example: Any) -> "gw.Plan":
    with running_the_example(arguments):
        return gw.plan(model, *example, codec=arguments.codec, **_hardware(arguments))
