"""Version 3 of the wire protocol, held to exchanges that were recorded when it was frozen.

Each side of the product is played the other side's bytes, and must answer with frames that mean
what the recorded ones do. A recorded peer of an earlier version is refused. Run as a script, with
tests/ on the path and the name of a new file, this records the exchanges of a later version.
"""

import base64
import contextlib
import hmac
import itertools
import json
import re
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.links import encode_frame, hello, in_thread, raw_socket, read_frame, serving, tapped

HELLO, PROOF, FAILURE, ATTACH, ATTACHED, REPLY, CALL, RUN_OPS = 1, 2, 3, 8, 9, 10, 18, 32
HEARTBEAT = 128
TOKEN, NONCE = "recorded", "00" * 16
ANOTHER_VERSION = (
    "one side speaks link protocol [3], and the other [{}]: "
    "install the same release of gradwire on both"
)
# Every value is a small integer, so no processor rounds differently.
X = [[1.0, 2.0], [3.0, -4.0]]


def make_back():
    back = nn.Linear(2, 2)
    back.load_state_dict({"weight": torch.tensor(X), "bias": torch.zeros(2)})
    return back


@contextlib.contextmanager
def manual_listener():
    back = make_back()
    optimizer = torch.optim.SGD(back.parameters(), lr=1.0)
    with serving(back, optimizer=optimizer, step="manual", token=TOKEN) as address:
        yield address
    assert back.bias.tolist() == [-2, -2]


def manual_connector(address):
    x = torch.tensor(X, requires_grad=True)
    with gw.Remote(address, token=TOKEN) as remote:
        remote(x)
        y = remote(x)
        assert torch.autograd.grad(y.sum(), x, retain_graph=True)[0].tolist() == [[4, -2], [4, -2]]
        (2 * y).sum().backward()
        assert remote.step(grad_scale=2.0)
        remote(x).sum().backward()
        remote.zero_grad()
        with pytest.raises(gw.LinkError, match="TypeError"):
            remote("text")
        with torch.no_grad():
            assert remote.eval()(x).tolist() == [[3, -7], [-27, 3]]


@contextlib.contextmanager
def trainable_listener():
    with serving(back := make_back(), trainable=True, token=TOKEN) as address:
        yield address
    assert (back.weight.tolist(), back.bias.tolist()) == ([[-3, 4], [-1, -2]], [5, 6])


def trainable_connector(address):
    x = torch.tensor(X, requires_grad=True)
    with gw.Remote(address, token=TOKEN) as remote:
        optimizer = torch.optim.SGD(remote.parameters(), lr=1.0)
        remote(x).sum().backward()
        assert remote.weight.grad.tolist() == [[4, -2], [4, -2]]
        optimizer.step()
        optimizer.zero_grad()
        assert remote.bias.tolist() == [-2, -2]
        remote.load_state_dict({"bias": torch.tensor([5.0, 6.0])}, strict=False)
    assert x.grad.tolist() == [[4, -2], [4, -2]]


@contextlib.contextmanager
def optimizer_listener():
    back = make_back()
    optimizer = torch.optim.SGD(back.parameters(), lr=1.0)
    with serving(back, optimizer=optimizer, token=TOKEN) as address:
        yield address
    assert back.bias.tolist() == [-4, -4]


def optimizer_connector(address):
    with gw.Remote(address, token=TOKEN) as remote:
        optimizer = torch.optim.SGD(remote.parameters())
        remote(torch.tensor(X)).sum().backward()
        remote.bias.grad.mul_(2)
        optimizer.step()
        assert remote.state_dict()["server_steps"].tolist() == [1]


@contextlib.contextmanager
def link_listener():
    def answer():
        link = listener.accept()
        message = link.recv()
        message["h"].sum().backward(retain_graph=True)
        (message["h"] * message["n"]).sum().backward()
        link.recv()
        assert list(link) == ["last"]

    with gw.listen(token=TOKEN) as listener:
        answering = in_thread(answer)
        yield listener.address
        answering.result(30)


def link_connector(address):
    x = torch.tensor(X, requires_grad=True)
    with gw.connect(address, token=TOKEN) as link:
        assert link.send({"n": torch.tensor([2, 3]), "h": x * 2, "unused": x + 1}).backward()
        assert not link.send(x * 2).backward()
        link.send("last")
    assert x.grad.tolist() == [[6, 8], [6, 8]]


SIDES = {
    "manual": (manual_connector, manual_listener),
    "trainable": (trainable_connector, trainable_listener),
    "optimizer": (optimizer_connector, optimizer_listener),
    "link": (link_connector, link_listener),
}


@contextlib.contextmanager
def deterministic():
    """A client's heartbeat would carry off acknowledgements and releases, as the clock decides."""
    with (
        mock.patch("secrets.token_hex", return_value=NONCE),
        mock.patch("gradwire._serving.client.relay.random_number", return_value=1001),
        mock.patch("gradwire._sessions.client.ClientSession.keep_alive"),
    ):
        yield


def record(name):
    connector, listener = SIDES[name]
    with deterministic(), listener() as address, tapped(address) as (tap, sent, received):
        in_thread(connector, tap).result()
    return {"connector": sent, "listener": received}


def next_frame(connected):
    while (frame := read_frame(connected)) and frame[0] == HEARTBEAT:
        pass
    return frame


def frames_in(text):
    near, far = socket.socketpair()
    with near, far:
        near.sendall(base64.b64decode(text))
        near.close()
        return list(iter(lambda: next_frame(far), None))


def recording(version, name):
    file = Path(__file__).parent / f"version{version}" / "exchanges.json"
    return {side: frames_in(text) for side, text in json.loads(file.read_text())[name].items()}


def proof(side, first, second):
    transcript = b"gradwire link " + side.encode() + len(first).to_bytes(2, "little")
    return hmac.digest(TOKEN.encode(), transcript + first + second, "sha256")


def assert_means_the_same(found, recorded):
    kind, flags, number, fields, body = recorded
    assert found[:3] == (kind, flags, number)
    if kind == FAILURE:
        assert json.loads(found[3])["error"] == json.loads(fields)["error"]
    elif kind in (ATTACH, ATTACHED):
        assert json.loads(found[3]).items() >= json.loads(fields).items()
    else:
        assert found[3].startswith(fields)
    if kind == RUN_OPS:  # Only a server reads a body with an op record in it.
        assert found[4][64:] == body[64:]  # The header has the format's minor version.
    else:
        assert_bit_equal(found[4] and gw.loads(found[4]), body and gw.loads(body))


def play(connected, name, side):
    """Plays `side` of the recording, and checks what the product says as the other."""
    recorded = recording(3, name)
    other = "listener" if side == "connector" else "connector"
    assert recorded[side][1][3] == proof(
        side, recorded["connector"][0][3], recorded["listener"][0][3]
    )

    # A later release may say more in its HELLO, which changes the proofs.
    connected.sendall(encode_frame(*recorded[side][0]))
    hellos = {side: recorded[side][0][3], other: read_frame(connected)[3]}
    assert json.loads(hellos[other]).keys() >= json.loads(recorded[other][0][3]).keys()
    assert 3 in json.loads(hellos[other])["versions"]
    proofs = {key: proof(key, hellos["connector"], hellos["listener"]) for key in hellos}
    connected.sendall(encode_frame(PROOF, fields=proofs[side]))
    assert read_frame(connected) == (PROOF, 0, 0, proofs[other], b"")

    turns = {key: [(key, frame) for frame in frames[2:]] for key, frames in recorded.items()}
    if name == "link":
        order = turns[side] + turns[other]
    else:  # Each request has one answer, which cannot come before it.
        pairs = itertools.zip_longest(turns["connector"], turns["listener"])
        order = filter(None, itertools.chain(*pairs))
    for speaker, frame in order:
        if speaker == side:
            connected.sendall(encode_frame(*frame))
        else:
            assert_means_the_same(next_frame(connected), frame)


@contextlib.contextmanager
def answering(connector):
    """Yields the socket to which `connector(address)` has connected, and that call's future."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.settimeout(30)
        connecting = in_thread(connector, listening.getsockname())
        with listening.accept()[0] as connected:
            connected.settimeout(30)
            yield connected, connecting


@pytest.mark.parametrize("name", SIDES)
def test_a_recorded_connector_is_understood(name):
    with deterministic(), SIDES[name][1]() as address, raw_socket(address) as connected:
        play(connected, name, "connector")


@pytest.mark.parametrize("name", SIDES)
def test_a_recorded_listener_is_understood(name):
    with deterministic(), answering(SIDES[name][0]) as (connected, connecting):
        play(connected, name, "listener")
        connecting.result(30)


def attach():
    members = {"session": NONCE, "resumes": False, "unanswered": [], "novelty": 1}
    return encode_frame(ATTACH, fields=json.dumps(members).encode())


def test_what_a_later_release_may_add_is_ignored():
    with serving(nn.Identity()) as address, raw_socket(address) as connected:
        connected.sendall(hello("remote", versions=[3, 4], novelty={"any": "thing"}) + attach())
        assert json.loads(read_frame(connected)[3])["versions"] == [3]
        assert next_frame(connected)[0] == ATTACHED
        connected.sendall(encode_frame(200, 1, 2, b"fields", bytes(100_000)))
        connected.sendall(encode_frame(CALL, 128, 1, bytes(18), gw.dumps(((5,), {}, b"", []))))
        assert gw.loads(next_frame(connected)[4]) == 5


def test_a_client_passes_over_what_a_later_server_may_send():
    attached, description = recording(3, "manual")["listener"][2:4]
    greeting = json.dumps(json.loads(attached[3]) | {"novelty": 1}).encode()
    with answering(lambda address: gw.Remote(address)()) as (connected, calling):
        connected.sendall(hello("remote", versions=[3, 4], novelty={"any": "thing"}))
        assert [next_frame(connected)[0] for _ in range(2)] == [HELLO, ATTACH]
        connected.sendall(encode_frame(ATTACHED, fields=greeting))
        for body in description[4], gw.dumps(5):
            number = next_frame(connected)[2]
            connected.sendall(encode_frame(HEARTBEAT) + encode_frame(200))
            connected.sendall(encode_frame(REPLY, 128, number, bytes(8) + b"more", body))
        assert calling.result(30) == 5


def test_no_version_in_common_is_a_clear_error():
    with serving(nn.Identity()) as address, raw_socket(address) as connected:
        connected.sendall(hello("remote", versions=[4]))
        assert "link protocol [3], and the other [4]" in read_frame(connected)[3].decode()


@contextlib.contextmanager
def listening_for(name):
    if name != "link":
        with serving(nn.Identity(), token=TOKEN) as address:
            yield address
    else:
        with gw.listen(token=TOKEN) as listener:
            yield listener.address


EARLIER = [(1, "remote"), (1, "link"), (2, "manual"), (2, "link")]


@pytest.mark.parametrize(("version", "name"), EARLIER)
def test_an_earlier_connector_is_told_why_it_is_refused(version, name):
    with listening_for(name) as address, raw_socket(address) as connected:
        connected.sendall(encode_frame(*recording(version, name)["connector"][0]))
        kind, _, number, fields, _ = read_frame(connected)
        assert (kind, number) == (FAILURE, 0)
        refusal = {"error": "LinkError", "message": ANOTHER_VERSION.format(version), "retry": False}
        assert json.loads(fields) == refusal
        assert read_frame(connected) is None


@pytest.mark.parametrize(("version", "name"), EARLIER)
def test_an_earlier_listener_is_a_clear_error(version, name):
    connector = link_connector if name == "link" else manual_connector
    with answering(connector) as (connected, connecting):
        assert version not in json.loads(read_frame(connected)[3])["versions"]
        connected.sendall(encode_frame(*recording(version, name)["listener"][0]))
        with pytest.raises(gw.LinkError, match=re.escape(ANOTHER_VERSION.format(version))):
            connecting.result(30)


@pytest.mark.parametrize("connector", [manual_connector, link_connector])
def test_the_refusal_of_an_earlier_listener_is_passed_on(connector):
    message = "one side speaks link protocol [2], and the other [3]"
    refusal = json.dumps({"error": "LinkError", "message": message}).encode()
    with answering(connector) as (connected, connecting):
        assert read_frame(connected)[0] == HELLO
        connected.sendall(encode_frame(FAILURE, fields=refusal))
        with pytest.raises(gw.LinkError, match=re.escape(message)):
            connecting.result(30)


if __name__ == "__main__":
    exchanges = {
        name: {side: base64.b64encode(data).decode() for side, data in record(name).items()}
        for name in SIDES
    }
    with open(sys.argv[1], "x") as file:
        print(json.dumps(exchanges, indent=1), file=file)
