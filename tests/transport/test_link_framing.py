"""The C framing, over streams that misbehave in chosen ways."""

import random
import time

import pytest

import gradwire as gw
from gradwire import _C
from support.links import encode_frame


class Scripted:
    """Gives and takes at most `piece` bytes a call, and nothing at all on every other call."""

    def __init__(self, incoming=b"", piece=1 << 30, *, ends=True):
        self.incoming, self.piece, self.ends = memoryview(incoming), piece, ends
        self.written = bytearray()
        self.calls = self.closes = 0

    def _allowance(self):
        self.calls += 1
        return self.piece * (self.calls % 3 > 0)

    def read(self, target):
        if not self.incoming and self.ends:
            raise ConnectionError("the script is over")
        size = min(len(target), len(self.incoming), self._allowance())
        target[:size], self.incoming = self.incoming[:size], self.incoming[size:]
        return size

    def write(self, source):
        size = min(len(source), self._allowance())
        self.written += source[:size]
        return size

    def wait(self, readable, writable, seconds):
        pass

    def close(self):
        self.closes += 1


def channel_on(stream, timeout=30, limit=1 << 30):
    made = _C.Channel(stream, -1, timeout)
    made.set_max_body_size(limit)
    return made


def receive_whole(channel):
    *head, body = channel.receive(30)
    if isinstance(body, int):
        body = bytearray(body)
        assert channel.readinto(body) == len(body)
    return (*head, body)


def sample_frames(sizes):
    noise = random.Random(0).randbytes
    return [(5, 255, 2**64 - 1 - size, noise(size % 50), noise(size)) for size in sizes]


@pytest.mark.parametrize(
    ("piece", "sizes"),
    [
        (1, [0, 1, 100]),
        (4099, [32767, 32768, 0, 65536, 65537, 131072, 400_000]),
        (1 << 30, [65537, 3, 400_000, 0, 0]),
    ],
)
def test_frames_survive_any_fragmentation(piece, sizes):
    frames = [*sample_frames(sizes), (1, 0, 0, bytes(65535), b"")]
    sink = Scripted(piece=piece, ends=False)
    sender = channel_on(sink)
    for frame in frames:
        sender.send(*frame)
    assert sink.written == b"".join(encode_frame(*frame) for frame in frames)
    receiver = channel_on(Scripted(sink.written, piece))
    assert [receive_whole(receiver) for _ in frames] == frames
    with pytest.raises(gw.LinkError, match="the script is over"):
        receiver.receive(30)


def test_a_body_is_written_and_read_in_pieces():
    pieces = [bytes([index]) * size for index, size in enumerate([1, 0, *[30_000] * 6, 90_000, 7])]
    body = b"".join(pieces)
    sink = Scripted(ends=False)
    sender = channel_on(sink)
    sender.send(5, 0, 1, b"", len(body))
    for piece in pieces:
        sender.write(piece)
    assert sink.written == encode_frame(5, 0, 1, b"", body)
    with pytest.raises(gw.LinkError, match="longer than its frame"):
        sender.write(b"!")
    receiver = channel_on(Scripted(sink.written * 2))
    assert receiver.receive(30)[4] == len(body)
    for piece in pieces:
        assert receiver.readinto(target := bytearray(len(piece))) == len(piece)
        assert target == piece
    assert receiver.readinto(bytearray(10)) == 0


def test_an_unread_body_is_skipped():
    frames = sample_frames([200_000, 5])
    receiver = channel_on(Scripted(b"".join(encode_frame(*frame) for frame in frames)))
    receiver.receive(30)
    receiver.readinto(bytearray(1000))
    assert receiver.receive(30) == frames[1]


def test_every_flipped_bit_of_a_head_is_noticed():
    good = encode_frame(8, 3, 77, b"fields")
    for position in range(8 * len(good)):
        damaged = bytearray(good)
        damaged[position // 8] ^= 1 << position % 8
        with pytest.raises(gw.LinkError, match=r"checksum|not a gradwire frame"):
            channel_on(Scripted(damaged)).receive(30)


def test_every_truncation_is_noticed():
    good = encode_frame(8, 3, 77, b"fields", b"body")
    for size in range(len(good)):
        with pytest.raises(gw.LinkError, match="over"):
            channel_on(Scripted(good[:size])).receive(30)


def test_a_body_over_the_limit_is_refused_before_it_is_read():
    assert channel_on(Scripted(encode_frame(5, body=bytes(9))), limit=9).receive(30)
    with pytest.raises(gw.LimitError, match="holds 10 bytes; the limit is 9"):
        channel_on(Scripted(encode_frame(5, body_size=10)), limit=9).receive(30)


def test_a_wait_that_ends_inside_a_head_loses_nothing():
    frame = encode_frame(5, 0, 1, b"fields")
    stream = Scripted(frame[:35], ends=False)
    receiver = channel_on(stream)
    assert receiver.receive(0.01) is None
    stream.incoming = frame[35:]
    assert receiver.receive(30) == (5, 0, 1, b"fields", b"")


@pytest.mark.parametrize("direction", ["sending", "receiving"])
def test_a_trickle_is_a_stall(direction):
    stream = Scripted(encode_frame(5, body=bytes(60_000)), piece=40, ends=False)
    stream.wait = lambda *_: time.sleep(0.01)
    channel = channel_on(stream, timeout=0.05, limit=60_000)
    if direction == "receiving":
        stream.incoming = b""
        stream.read = lambda target: 0
    with pytest.raises(gw.LinkTimeout, match=f"stopped {direction}"):
        channel.receive(30) if direction == "sending" else channel.send(5, 0, 0, b"", bytes(60_000))


def test_a_slow_steady_transfer_may_outlast_the_timeout():
    stream = Scripted(encode_frame(5, body=bytes(6_000_000)), piece=100_000)
    stream.wait = lambda *_: time.sleep(0.02)
    assert len(receive_whole(channel_on(stream, timeout=0.4))[4]) == 6_000_000


def test_a_blocked_sender_reads_ahead_only_so_far():
    stream = Scripted(encode_frame(5, body=bytes(1000)) * 5000)
    stream.write = lambda source: 0
    with pytest.raises(gw.LinkTimeout):
        channel_on(stream, timeout=0.2, limit=100_000).send(5, 0, 0, b"", b"")
    assert 4_000_000 < len(stream.incoming) < 5_160_000


def test_the_stream_cannot_keep_the_memory_it_was_lent():
    kept = []
    stream = Scripted()
    stream.write = lambda source: kept.append(source) or len(source)
    channel_on(stream).send(5, 0, 0, b"", b"body")
    with pytest.raises(ValueError, match="released"):
        bytes(kept[0])


def test_a_close_from_inside_a_wait_is_put_off_until_it_ends():
    stream = Scripted(ends=False)
    channel = channel_on(stream)
    stream.wait = lambda *_: channel.close() or stream.closes == 0 or pytest.fail("closed early")
    with pytest.raises(gw.LinkError, match="was closed"):
        channel.receive(30)
    channel.close()
    assert stream.closes == 1
    with pytest.raises(gw.LinkError, match="was closed"):
        channel.write(b"")
