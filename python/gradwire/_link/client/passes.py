"""A client's side of the servers' bookkeeping: which backward pass a call belongs to, and its end.

A server steps once for a pass, however many calls were in it and by whatever path they came. So a
pass has a random number, which goes down a chain with each call's gradient.
"""

import os
import secrets
import threading
import weakref
from collections.abc import Collection

from gradwire import _torch
from gradwire._link.client.session import Session
from gradwire._link.protocol import frames as protocol


def random_number() -> int:
    """Never from torch's or Python's generator, which the user's seed must govern alone."""
    return secrets.randbits(64) or 1


class Group:
    """The servers that hold gradients under one number: a pass's or a client's."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.sessions: dict[Session, None] = {}

    def add(self, session: Session) -> None:
        if session not in self.sessions:
            # One lost connection is enough to make the step fail; a flaky network has many.
            lost = [other for other in self.sessions if other.connection.closed]
            for other in lost[1:]:
                del self.sessions[other]
            self.sessions[session] = None

    def restart(self) -> "Group":
        """Takes a new number, and returns the group as it was.

        A server that has not yet noticed a lost connection still has gradients under the old one.
        """
        old = Group(self.number)
        old.sessions, self.sessions, self.number = self.sessions, {}, random_number()
        return old

    def discard(self) -> None:
        sessions, self.sessions = self.sessions, {}
        for session in sessions:
            session.connection.post(protocol.DISCARD, self.number, protocol.NO_REPLY)

    def clear(self) -> None:
        """`discard`, for a user who waits until it is done."""
        try:
            for session in list(self.sessions):
                if not session.connection.closed:
                    session.request(protocol.DISCARD, self.number, 0, b"", b"", bool)
                del self.sessions[session]
        finally:
            self.discard()

    def settle(self, kind: int, flags: int = 0, fields: bytes = b"") -> int:
        """Sends END_PASS or STEP, and returns the replies' flags together.

        Several servers are all asked first, so that none steps if another cannot.
        """
        outcome = 0
        try:
            if flags & protocol.CHECK_ONLY or len(self.sessions) > 1:
                outcome = self._ask(self.sessions, kind, protocol.CHECK_ONLY, fields)
                if flags & protocol.CHECK_ONLY:
                    return outcome
            if outcome & protocol.OVERFLOW:
                self.discard()
                return outcome
            outcome = self._ask(self.sessions, kind, 0, fields)
        except BaseException:
            self.discard()
            raise
        self.sessions = {}
        return outcome

    def _ask(self, sessions: Collection[Session], kind: int, flags: int, fields: bytes) -> int:
        outcome = 0
        for session in sessions:
            outcome |= session.request(
                kind, self.number, flags, fields, b"", lambda reply: reply[1]
            )
        return outcome


class Relay:
    """Lets the Remotes inside a served module act for the client whose request is being served."""

    def __init__(self) -> None:
        self.caller = 0
        # The pass and the client of the backward that is running.
        self.groups: tuple[Group, Group] | None = None


class _Thread(threading.local):
    relay: Relay | None = None
    caller = 0


this_thread = _Thread()
os.register_at_fork(after_in_child=lambda: setattr(this_thread, "caller", 0))


def current_caller() -> int:
    """Names the thread at the head of the chain, which must never be made to wait for itself."""
    if this_thread.relay is not None:
        return this_thread.relay.caller
    if not this_thread.caller:
        this_thread.caller = random_number()
    return this_thread.caller


class _OwnPass(Group):
    """Only the engine's list of callbacks holds it, so it is freed unsettled if the pass fails."""

    def end(self) -> None:
        self.settle(protocol.END_PASS)

    def __del__(self) -> None:
        self.discard()


_running: weakref.WeakValueDictionary[int, _OwnPass] = weakref.WeakValueDictionary()
_running_lock = threading.Lock()


def current_pass() -> Group:
    """The pass that this process's autograd engine is running."""
    task = _torch.current_task()
    with _running_lock:
        found = _running.get(task)
        if found is None:
            found = _running[task] = _OwnPass(random_number())
            _torch.call_after_task(found.end)
    return found
