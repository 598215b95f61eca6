"""Where each frame of a Link belongs: with the messages, or with the answers to one of them."""

from gradwire._transport import frames
from gradwire._transport.connection import Connection
from gradwire._transport.demultiplexer import Box
from gradwire._transport.frames import Frame, Kind

_MESSAGE, _GRADIENT = int(Kind.MESSAGE), int(Kind.GRADIENT)
_ANSWERS = (Kind.GRADIENT, Kind.RELEASE, Kind.FAILURE)


def is_last_answer(frame: Frame) -> bool:
    return frame.kind != _GRADIENT or not frame.flags & frames.KEEP_GRAPH


class Mailboxes:
    def __init__(self) -> None:
        self.messages = Box()
        self.answers: dict[int, Box] = {}
        # The messages whose last answer is yet to come, and that nobody waits for.
        self.abandoned: set[int] = set()

    def abandon_box(self, number: int) -> None:
        """Called by a finalizer, so it takes no lock."""
        box = self.answers.pop(number, None)
        if box is not None and not (box and is_last_answer(box[-1])):
            self.abandoned.add(number)

    def sort(self, connection: Connection, frame: Frame) -> Box | None:
        if frame.kind == _MESSAGE:
            return self.messages
        if frame.kind in _ANSWERS and frame.number:
            if self.abandoned and is_last_answer(frame):
                self.abandoned.discard(frame.number)
            return self.answers.get(frame.number)
        connection.handle_control_frame(frame)
        return None
