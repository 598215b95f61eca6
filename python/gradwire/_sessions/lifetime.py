"""What happens to a client's proxies when they idle, are dropped, are forked or meet the exit."""

import functools
import logging
import multiprocessing.util
import os
import threading
import weakref
from typing import Protocol

from gradwire._sessions.client import ClientSession
from gradwire._sessions.threads import start_thread
from gradwire.errors import Error

logger = logging.getLogger("gradwire.link")


class Proxy(Protocol):
    def tidy(self) -> None:
        """While the client idles, lets the server free what the client has dropped."""

    def close(self) -> None: ...

    def renew_after_fork(self) -> None: ...


_proxies: weakref.WeakSet[Proxy] = weakref.WeakSet()
_dropped: set[Proxy] = set()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_exit_hook_process = 0
# A heartbeat thread may be dialling, which it does for up to five seconds.
_JOIN_SECONDS = 6.0

add = _proxies.add


def close_soon(proxy: Proxy, session: ClientSession | None) -> None:
    """For a finalizer, which must not wait. The session's thread does the closing."""
    if session is not None and session.ending is None:
        _dropped.add(proxy)
        session.run_soon(functools.partial(_close_dropped, proxy))


def _close_dropped(proxy: Proxy) -> None:
    try:
        proxy.close()
    except Error as error:
        logger.error("a Remote was dropped, and its last step failed: %s", error)
    finally:
        _dropped.discard(proxy)


def _close_all() -> None:
    failures = []
    for proxy in {*_proxies, *_dropped}:
        try:
            proxy.close()
        except Error as error:
            failures.append(error)
    # A daemon thread that frees tensors while the interpreter finalizes would abort the process.
    for thread in list(_threads):
        thread.join(_JOIN_SECONDS)
    if failures:
        raise failures[0]


def keep_alive(proxy: Proxy, session: ClientSession) -> None:
    """Starts the heartbeat of a session that the proxy has stored, and closes all proxies at exit.

    The heartbeat does not keep the proxy alive. Unlike atexit, multiprocessing's finalizers also
    run in its children, and before it ends daemons.
    """

    def tidy() -> None:
        if (alive := reference()) is not None:
            alive.tidy()

    global _exit_hook_process
    if _exit_hook_process != os.getpid():
        _exit_hook_process = os.getpid()
        multiprocessing.util.Finalize(None, _close_all, exitpriority=20)
    reference = weakref.ref(proxy)
    _threads.add(start_thread("heartbeat", session.keep_alive, tidy))


def _renew_after_fork() -> None:
    for proxy in {*_proxies, *_dropped}:
        proxy.renew_after_fork()
    _dropped.clear()


os.register_at_fork(after_in_child=_renew_after_fork)
