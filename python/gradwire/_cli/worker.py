"""Hold layers and run their ops for gw.offload. It needs no model's code.

A worker runs its clients' programs, so it is for clients that you trust. On TCP it needs a token,
even on loopback, which is read from GRADWIRE_TOKEN. SIGTERM, SIGHUP or Ctrl-C stops it, and its
clients' tensors end with it. It logs each session's start, end and failures on standard error.
"""

import argparse
import logging
import math
from typing import Any

import gradwire as gw
from gradwire._cli import hosting


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", help='"unix:path" or "host:port", where port 0 takes a free one')
    parser.add_argument("--device", help="where to run (default: cpu)")
    parser.add_argument("--cache", metavar="FOLDER", help="keep weights here across restarts")
    parser.add_argument("--weights", metavar="FOLDER", help="let clients load the weights in here")
    parser.add_argument(
        "--hub",
        action="store_true",
        help="let clients load weights from the Hugging Face hub, with this user's login",
    )
    size: dict[str, Any] = {"metavar": "GIB", "type": _bytes}
    parser.add_argument("--memory", help="for kept weights (default: half of the device's)", **size)
    parser.add_argument("--client-memory", help="for a client (default: nine tenths)", **size)
    parser.add_argument(
        "--keep",
        metavar="SECONDS",
        type=float,
        default=3600.0,
        help="how long a lost client's trained weights are kept (default: %(default)g)",
    )
    hosting.configure(parser)


def _bytes(gibibytes: str) -> int:
    if not 0 <= float(gibibytes) < math.inf:
        raise argparse.ArgumentTypeError(f"{gibibytes} is not a size")
    return int(float(gibibytes) * 2**30)


def run(arguments: argparse.Namespace) -> int:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("gradwire.worker").setLevel(logging.INFO)
    cap = arguments.client_memory
    with hosting.listening(arguments) as options:
        gw.worker(
            arguments.address,
            arguments.device,
            arguments.cache,
            lambda address: print(f"working on {address}, for trusted clients", flush=True),
            keep=arguments.keep,
            memory=arguments.memory,
            weights=arguments.weights,
            hub=arguments.hub,
            limits=None if cap is None else gw.Limits(message_bytes=4 << 30, tensor_bytes=cap),
            **options,
        )
    return 0
