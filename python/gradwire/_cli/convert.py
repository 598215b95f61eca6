"""Convert between gradwire, torch.save and safetensors files.

The source is a file, an index of shards or a model's folder, and is known by its content. The
target is known by its suffix: .gw, .safetensors, or .pt, .pth, .bin, .ckpt and .pth.tar for
torch.save. No code from the source is run. A stage or a checkpoint becomes its model's state dict.
Appended messages are joined along their first dimension. What the target cannot hold is listed on
standard error. An existing target is replaced. If GRADWIRE_KEY is set, a gradwire source must be
signed with it, and a gradwire target is.
"""

import argparse
import sys

from gradwire._cli.reading import key_from_environment, user_path
from gradwire._format.foreign import SUFFIXES, format_by_suffix
from gradwire._format.inspection.text import printable
from gradwire.errors import Error


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=user_path)
    parser.add_argument("target", type=user_path)
    parser.add_argument(
        "--to", choices=sorted(set(SUFFIXES.values())), help="the format, whatever the suffix"
    )
    parser.add_argument(
        "--select",
        metavar="KEY",
        help="take only this entry, such as state_dict; dots lead further in, as in model.encoder",
    )
    parser.add_argument(
        "--strict", action="store_true", help="write nothing, and fail, if anything would be lost"
    )


def run(arguments: argparse.Namespace) -> int:
    target = arguments.target
    target_format = arguments.to or format_by_suffix(target) or ""
    if not target_format:
        arguments.usage_error(f"{target} ends in none of {', '.join(SUFFIXES)}: give --to")
    from gradwire._checkpoints import convert

    source = convert.find(arguments.source)
    if target.exists() and any(map(target.samefile, [source.path, *source.files])):
        arguments.usage_error("the target is the source")
    if source.path != arguments.source:
        print(printable(f"reading {source.path}"))
    key = key_from_environment()
    losses = convert.Losses()
    source_format, content = convert.read(source, losses, key, arguments.select)
    if source_format == target_format and arguments.select is None and not source.is_sharded:
        raise Error(f"{source.path} is a {source_format} file already")
    content = convert.fit(content, target_format, losses)
    for line in losses.lines():
        print(f"{target} cannot hold {line}", file=sys.stderr)
    if arguments.strict and losses.lines():
        raise Error("nothing was written, because of --strict")
    convert.write(content, target, target_format, key)
    return 0
