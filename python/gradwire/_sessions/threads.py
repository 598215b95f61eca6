"""Starts the threads of sessions and servers."""

import threading
from collections.abc import Callable


def start_thread(name: str, target: Callable[..., object], *args: object) -> threading.Thread:
    """It is a daemon, so it never keeps the process from exiting."""
    thread = threading.Thread(target=target, args=args, name=f"gradwire-{name}", daemon=True)
    thread.start()
    return thread
