"""Writes checkpoints in a background thread, one at a time."""

import concurrent.futures
import logging
import os
import threading
from collections.abc import Callable

logger = logging.getLogger("gradwire")

_writers: list[threading.Thread] = []
os.register_at_fork(after_in_child=_writers.clear)


def wait() -> None:
    """Waits for the background saves.

    This keeps saves in order, lets a load find the latest, and holds only one copy of the state.
    """
    for writer in list(_writers):
        if writer is not threading.current_thread():
            writer.join()


def start(write: Callable[[], None]) -> concurrent.futures.Future[None]:
    """Calls `write` in a thread that is no daemon, so the interpreter's exit waits for it."""
    future: concurrent.futures.Future[None] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()
    jobs = [write]

    def run() -> None:
        try:
            jobs.pop()()  # This frees the copy of the state before the future is done.
        except Exception as error:
            # Few scripts look at the future.
            logger.error("writing a checkpoint in the background has failed: %s", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    writer = threading.Thread(target=run, name="gradwire-checkpoint", daemon=False)
    writer.start()
    _writers[:] = [*(each for each in _writers if each.is_alive()), writer]
    return future
