"""The rules by which each request of a session takes effect exactly once.

The client numbers its requests from 1, and keeps each until it has the answer. The server takes
them in that order, and keeps each answer until the client acknowledges it, which rides on a later
request or a heartbeat. Answers may come in any order. So a request is always in one of these
states:

    state         client keeps   server keeps   after a lost connection
    sent          the request    -              the client sends it again
    received      the request    its number     its answer comes on the new connection
    answered      the request    the answer     the server sends the answer again
    read          its number     the answer     the server drops the answer
    acknowledged  -              -              -

A new connection begins with the client's list of unanswered requests and the server's number of the
last one received, from which each side knows the state of all. A frame counts only once all of it
has arrived.

Nothing here has a socket, a clock or a thread. Requests and answers are whatever the caller keeps.
"""

import collections
import itertools
from collections.abc import Iterable
from typing import Generic, TypeVar

from gradwire.errors import LinkError

T = TypeVar("T")

# The fields of one frame have room for these.
MOST_UNANSWERED = 2048


class ClientState(Generic[T]):
    """One thread at a time issues. Any thread may note an answer."""

    def __init__(self) -> None:
        self.unanswered: dict[int, T] = {}
        self._issued = 0
        self._read: collections.deque[int] = collections.deque()

    def issue(self, request: T) -> int:
        self._issued += 1
        self.unanswered[self._issued] = request
        return self._issued

    def note_answer(self, number: int) -> None:
        """An answer may come twice."""
        if self.unanswered.pop(number, None) is not None:
            self._read.append(number)

    def take_acknowledgements(self) -> list[int]:
        numbers = []
        while self._read:
            numbers.append(self._read.popleft())
        return numbers

    def to_send_again(self, received: int) -> list[tuple[int, T]]:
        if received > self._issued:
            raise LinkError("the server claims a request that was never sent")
        return [item for item in list(self.unanswered.items()) if item[0] > received]


class ServerState(Generic[T]):
    """The caller keeps threads apart."""

    def __init__(self) -> None:
        self.received = 0
        self.running = 0
        self.answers: dict[int, T] = {}

    def admit(self, number: int) -> bool:
        """Whether a request that has arrived whole is to be run. If not, it has come before."""
        if number <= self.received:
            return False
        if number != self.received + 1:
            raise LinkError(f"request {number} came before request {self.received + 1}")
        if self.running + len(self.answers) >= 2 * MOST_UNANSWERED:
            raise LinkError("the client asks without acknowledging the answers")
        self.received = number
        self.running += 1
        return True

    def note_answer(self, number: int, answer: T) -> None:
        self.running -= 1
        self.answers[number] = answer

    def acknowledge(self, numbers: Iterable[int]) -> list[T | None]:
        """Returns the answers that it has let go of."""
        return list(map(self.answers.pop, numbers, itertools.repeat(None)))

    def to_send_again(self, unanswered: Iterable[object]) -> list[T]:
        """What the client does not list, it has read."""
        wanted = {number for number in unanswered if isinstance(number, int)}
        self.acknowledge(self.answers.keys() - wanted)
        return list(self.answers.values())
