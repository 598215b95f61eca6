"""Send AlexNet's activation to a second process, and compare the gradients.

The second process has no code for the half that made the activation. The exit status is 1 if its
gradients differ from those of one process by a single bit.
"""

# The docstring is the command's help. `sender` runs the first half here, saves the activation, and
# starts `receiver` as a second process, which backpropagates and saves the gradients for comparing.

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--batch", type=_positive, default=4, help="images in the batch (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> int:
    from gradwire._cli.demo.sender import demonstrate

    return 0 if demonstrate(arguments.batch) else 1


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)
