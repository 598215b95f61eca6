"""The rules of a session, over an in-memory pair that loses, delays and repeats frames."""

import collections
import random

import pytest

import gradwire as gw
from gradwire._sessions.exactly_once import MOST_UNANSWERED, ClientState, ServerState


class Pair:
    """A request is a value, and its answer is its number with that value."""

    def __init__(self, draw):
        self.draw, self.client, self.server = draw, ClientState(), ServerState()
        self.up, self.down = collections.deque(), collections.deque()
        self.asked, self.running, self.effects, self.results = [], [], [], {}
        # Frames of connections that have been given up, which may still arrive.
        self.late = []

    def send(self, number, value):
        self.up.append((number, value, self.client.take_acknowledgements()))

    def ask(self):
        self.asked.append(value := self.draw.random())
        self.send(self.client.issue(value), value)

    def beat(self):
        self.send(None, None)

    def receive_request(self):
        if self.up:
            number, value, acknowledged = self.up.popleft()
            self.server.acknowledge(acknowledged)
            if number is not None and self.server.admit(number):
                self.effects.append(value)
                self.running.append((number, value))

    def finish_any(self):
        if self.running:
            answer = self.running.pop(self.draw.randrange(len(self.running)))
            self.server.note_answer(answer[0], answer)
            self.down.append(answer)

    def read(self, answer):
        if answer[0] in self.client.unanswered:
            assert answer[0] not in self.results
            self.results[answer[0]] = answer[1]
        self.client.note_answer(answer[0])

    def receive_answer(self):
        if self.down:
            self.read(self.down.popleft())

    def receive_late_answer(self):
        if self.late:
            self.read(self.late.pop())

    def reconnect(self):
        self.late += self.down
        self.up.clear()
        self.down = collections.deque(self.server.to_send_again(self.client.unanswered))
        for number, value in self.client.to_send_again(self.server.received):
            self.send(number, value)


@pytest.mark.parametrize("seed", range(20))
def test_each_request_takes_effect_once_and_in_order(seed):
    pair = Pair(draw := random.Random(seed))
    progress = [pair.receive_request, pair.finish_any, pair.receive_answer]
    events = [
        *progress * 3,
        pair.ask,
        pair.ask,
        pair.beat,
        pair.reconnect,
        pair.receive_late_answer,
    ]
    for event in draw.choices(events, k=2000):
        event()
    for event in progress * len(pair.asked) + [pair.beat, pair.receive_request]:
        event()
    assert pair.effects == pair.asked
    assert pair.results == dict(enumerate(pair.asked, start=1))
    assert not pair.client.unanswered
    assert not pair.server.answers


def test_a_repeated_request_is_not_run_and_a_gap_is_an_error():
    server = ServerState()
    assert [server.admit(1), server.admit(1)] == [True, False]
    with pytest.raises(gw.LinkError, match="request 3 came before request 2"):
        server.admit(3)


def test_a_client_that_never_acknowledges_is_stopped():
    server = ServerState()
    for number in range(1, 2 * MOST_UNANSWERED + 1):
        server.admit(number)
        server.note_answer(number, None)
    with pytest.raises(gw.LinkError, match="without acknowledging"):
        server.admit(2 * MOST_UNANSWERED + 1)


def test_a_server_cannot_claim_what_was_never_sent():
    with pytest.raises(gw.LinkError, match="never sent"):
        ClientState().to_send_again(1)
