"""Hold layers and run their ops for gw.offload. It needs no model's code.

A worker runs its clients' programs, so it is for clients that you trust. On TCP it needs a token,
even on loopback, which is read from GRADWIRE_TOKEN. SIGTERM, SIGHUP or Ctrl-C stops it, and its
clients' tensors end with it. It logs each session's start, end and failures on standard error.
"""

import argparse
import logging
import math
import os

from gradwire._cli.reading import user_path
from gradwire.errors import Error


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "address",
        help='where to listen: "host:port", where port 0 takes a free one, or "unix:path"',
    )
    parser.add_argument("--device", help="where to run (default: cpu)")
    parser.add_argument("--cache", metavar="FOLDER", help="keep weights here across restarts")
    parser.add_argument("--weights", metavar="FOLDER", help="let clients load the weights in here")
    parser.add_argument(
        "--hub",
        action="store_true",
        help="let clients load weights from the Hugging Face hub, with this user's login",
    )
    parser.add_argument(
        "--memory",
        metavar="GIB",
        type=_bytes,
        help="for weights that wait for a later client (default: half of the device's)",
    )
    parser.add_argument(
        "--client-memory",
        metavar="GIB",
        type=_bytes,
        help="what one client may hold (default: nine tenths of the device's)",
    )
    parser.add_argument(
        "--keep",
        metavar="SECONDS",
        type=float,
        default=3600.0,
        help="how long a lost client's trained weights are kept (default: %(default)g)",
    )
    parser.add_argument("--timeout", metavar="SECONDS", type=float, default=60.0)
    parser.add_argument(
        "--certificate",
        metavar="FILE",
        type=user_path,
        help="use TLS: a certificate and its key, as PEM",
    )


def _bytes(gibibytes: str) -> int:
    if not 0 <= float(gibibytes) < math.inf:
        raise argparse.ArgumentTypeError(f"{gibibytes} is not a size")
    return int(float(gibibytes) * 2**30)


def run(arguments: argparse.Namespace) -> int:
    import gradwire as gw
    from gradwire._cli.hosting import server_tls, stopping_on_signals
    from gradwire._transport.address import parse_address

    token, cap = os.environ.get("GRADWIRE_TOKEN") or None, arguments.client_memory
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("gradwire.worker").setLevel(logging.INFO)
    try:
        if token is None and parse_address(arguments.address).port is not None:
            raise Error(
                "a worker runs its clients' programs, so on TCP it needs a token: set "
                "GRADWIRE_TOKEN, and give clients the same as token="
            )
        with stopping_on_signals() as stop:
            gw.worker(
                arguments.address,
                arguments.device,
                arguments.cache,
                lambda address: print(f"working on {address}, for trusted clients", flush=True),
                stop,
                keep=arguments.keep,
                memory=arguments.memory,
                weights=arguments.weights,
                hub=arguments.hub,
                timeout=arguments.timeout,
                token=token,
                tls=server_tls(arguments.certificate),
                limits=None if cap is None else gw.Limits(message_bytes=4 << 30, tensor_bytes=cap),
            )
    except ValueError as error:  # An address, a device or an option that the worker refuses.
        raise Error(str(error)) from error
    return 0
