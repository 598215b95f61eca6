"""Convert between gradwire, torch.save and safetensors files.

The source is known by its content and the target by its suffix: .gw, .safetensors, or .pt, .pth
and .bin for torch.save. A torch.save file is read with weights_only=True. A stage or a checkpoint
becomes its model's state dict. What the target cannot hold is listed on standard error. If
GRADWIRE_KEY is set, a gradwire source must be signed with it, and a gradwire target is.
"""

import argparse
import sys
from pathlib import Path

from gradwire._cli.reading import key_from_environment
from gradwire.errors import Error

_SUFFIXES = {
    ".gw": "gradwire",
    ".safetensors": "safetensors",
    ".pt": "torch",
    ".pth": "torch",
    ".bin": "torch",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument(
        "--to", choices=sorted(set(_SUFFIXES.values())), help="the format, whatever the suffix"
    )
    parser.add_argument(
        "--strict", action="store_true", help="write nothing, and fail, if anything would be lost"
    )
    parser.set_defaults(usage_error=parser.error)


def run(arguments: argparse.Namespace) -> int:
    source, target = arguments.source, arguments.target
    target_format = arguments.to or _SUFFIXES.get(target.suffix, "")
    if not target_format:
        arguments.usage_error(f"{target} ends in none of {', '.join(_SUFFIXES)}: give --to")
    if target.exists() and target.samefile(source):
        arguments.usage_error("the target is the source")
    from gradwire._checkpoints import convert

    key = key_from_environment()
    losses = convert.Losses()
    source_format, content = convert.read(source, losses, key)
    if source_format == target_format:
        raise Error(f"{source} is a {source_format} file already")
    content = convert.fit(content, target_format, losses)
    for line in losses.lines():
        print(f"{target} cannot hold {line}", file=sys.stderr)
    if arguments.strict and losses.lines():
        raise Error("nothing was written, because of --strict")
    convert.write(content, target, target_format, key)
    return 0
