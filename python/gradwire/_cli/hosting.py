"""What the commands that listen or connect have in common."""

import argparse
import contextlib
import os
import signal
import ssl
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradwire._cli.reading import FILE, reporting_bad_values
from gradwire.errors import Error


def configure(parser: Any) -> None:
    """Declares the options that `listening` reads, on a parser or on a group of its arguments."""
    parser.add_argument("--timeout", metavar="SECONDS", type=float, default=60.0)
    parser.add_argument("--certificate", help="use TLS: a certificate and its key, as PEM", **FILE)


@contextlib.contextmanager
def listening(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yields the options that `gw.serve` and `gw.worker` share. SIGTERM and SIGHUP set `stop`.

    Keep it open through the final write, since a closing terminal may signal more than once.
    """
    from gradwire._sessions.main_loop import stopping_on

    tls = tls_context(arguments.certificate, is_server=True)
    token = os.environ.get("GRADWIRE_TOKEN") or None
    stop = threading.Event()
    with reporting_bad_values(), stopping_on(stop, signal.SIGTERM, signal.SIGHUP):
        yield {"stop": stop, "timeout": arguments.timeout, "token": token, "tls": tls}


def tls_context(pem: Path | None, is_server: bool) -> ssl.SSLContext | None:
    """The file has a server's certificate and key, or the authority that a client trusts."""
    if pem is None:
        return None
    try:
        if not is_server:
            return ssl.create_default_context(cafile=pem)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(pem)
    except OSError as error:  # The errors of `ssl` do not say which file they are about.
        raise Error(f"{pem} cannot be used for TLS: {error}") from error
    return context
