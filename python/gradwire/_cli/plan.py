"""Choose where to cut a model for a row of machines.

It calls the model once, counts each layer's work and what would cross each cut, and prints the
quickest ways to spread it. `gradwire split` takes the same options, and writes the stages.
"""

import argparse
import json

from gradwire._cli import planning
from gradwire._cli.reading import FILE

_PICTURES = (".svg", ".png", ".pdf")


def configure(parser: argparse.ArgumentParser) -> None:
    planning.configure(parser, needs_hardware=True)
    parser.add_argument("--plot", help="draw time against cut: .svg, .png or .pdf", **FILE)
    parser.add_argument("--full", action="store_true", help="list every alternative")
    parser.add_argument("--json", action="store_true", help="print them all as JSON")


def run(arguments: argparse.Namespace) -> int:
    if arguments.plot and arguments.plot.suffix.lower() not in _PICTURES:
        arguments.usage_error(f"{arguments.plot} ends in none of {', '.join(_PICTURES)}")
    planning.check_hardware(arguments)
    from gradwire._cli.factories import model_and_example

    model, example = model_and_example(arguments.factory, arguments.input, arguments.training)
    plan = planning.make_plan(arguments, model, example)
    print(json.dumps(plan.to_dict()) if arguments.json else plan.to_table(full=arguments.full))
    if arguments.plot:
        plan.plot(arguments.plot)
    return 0
