"""What the commands that listen have in common."""

import contextlib
import signal
import ssl
import threading
from collections.abc import Iterator
from pathlib import Path

from gradwire._sessions.main_loop import stopping_on
from gradwire.errors import Error


def stopping_on_signals() -> contextlib.AbstractContextManager[threading.Event]:
    """Yields an event that SIGTERM and SIGHUP set.

    Keep it open through the final write, since a closing terminal may signal more than once.
    """
    return stopping_on(threading.Event(), signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def reading_pem(path: Path) -> Iterator[None]:
    """The errors of `ssl` do not say which file they are about."""
    try:
        yield
    except OSError as error:
        raise Error(f"{path} cannot be used for TLS: {error}") from error


def server_tls(certificate: Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with reading_pem(certificate):
        context.load_cert_chain(certificate)
    return context
