"""Cut a model into stage files, one for each machine.

The cuts are those of --after, or the quickest for --flops and --mbit, as `gradwire plan` finds
them. It writes tier0.gw for the device, tier1.gw for the next machine and so on, and prints the
commands that serve them. A tier that is to run nothing gets no file. If GRADWIRE_KEY is set, the
files are signed with it.
"""

import argparse
import shlex
from contextlib import ExitStack
from pathlib import Path

import gradwire as gw
from gradwire._cli import planning
from gradwire._cli.reading import key_from_environment, reporting_bad_values, user_path
from gradwire._format.files import check_writable
from gradwire._format.inspection.text import count_text, printable, size_text

_FIRST_PORT = 7000


def configure(parser: argparse.ArgumentParser) -> None:
    planning.configure(parser, needs_hardware=False)
    parser.add_argument(
        "-o", "--output", metavar="FOLDER", type=user_path, default=".", help="(default: this one)"
    )
    parser.add_argument(
        "--after",
        metavar="MODULE",
        nargs="+",
        action="extend",
        help="cut after these, with no plan",
    )
    parser.add_argument(
        "--free",
        metavar="DIMENSION",
        type=int,
        nargs="*",
        help="the inputs' dimensions whose sizes may change, or none (default: the batch)",
    )


def _prepare(folder: Path) -> None:
    """Fails now, and not after the tracing."""
    folder.mkdir(parents=True, exist_ok=True)
    check_writable(folder / "tier0.gw")
    if old := sorted(folder.glob("tier[0-9]*.gw")):
        raise gw.Error(
            f"{old[0]} is there already, and may have been trained: move it, or pass another -o"
        )


def _commands(paths: dict[int, Path], codec: str | None) -> list[str]:
    """The `gradwire serve` commands, from the last tier to the first, as they must be started."""
    lines, following = [], ""
    options = f" --codec {codec}" if codec else ""
    for tier, path in sorted(paths.items(), reverse=True):
        if tier > 0:
            address = f"127.0.0.1:{_FIRST_PORT + tier}"
            # A path that starts with a dash would be taken for an option.
            file = shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
            lines.append(f"  gradwire serve {file} {address}{following}{options}")
            following = f" --next {address}"
    return lines


def run(arguments: argparse.Namespace) -> int:
    if arguments.after and (arguments.flops or arguments.mbit or arguments.latency_ms):
        arguments.usage_error(
            "--after names the cuts, so --flops, --mbit and --latency-ms would be ignored"
        )
    if not arguments.after:
        if not (arguments.flops and arguments.mbit):
            arguments.usage_error("give --after, or --flops and --mbit")
        planning.check_hardware(arguments)
    key, folder = key_from_environment(), arguments.output
    _prepare(folder)
    from gradwire._cli.factories import model_and_example

    model, example = model_and_example(arguments.factory, arguments.input, arguments.training)
    if after := arguments.after:
        tiers = list(range(len(after) + 1))
    else:
        plan = planning.make_plan(arguments, model, example)
        print(plan, end="\n\n", flush=True)
        after, tiers = plan.after, plan.tiers
    with planning.running_the_example(arguments), reporting_bad_values():
        stages = gw.split(model, *example, after=after, free=arguments.free)
    paths = {tier: folder / f"tier{tier}.gw" for tier in tiers}
    with ExitStack() as undo:  # Some of the files are of no use, and would stop the next try.
        for stage, path in zip(stages, paths.values(), strict=True):
            gw.save(stage, path, key=key)
            undo.callback(path.unlink, missing_ok=True)
        undo.pop_all()
    for stage, path in zip(stages, paths.values(), strict=True):
        count = count_text(sum(each.numel() for each in stage.parameters()), "parameter")
        print(printable(f"{path}: {count}, {size_text(path.stat().st_size)}"))
    if commands := _commands(paths, arguments.codec):
        print("\nTo try it on this machine:", *map(printable, commands), sep="\n")
    return 0
