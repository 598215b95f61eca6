"""Version 1 of the wire protocol, held to exchanges that were recorded when it was frozen.

Each side of the product is played the other side's bytes, and must answer with frames that mean
what the recorded ones do. Run as a script, with tests/ on the path and the name of a new file, this
records the exchanges of a later version.
"""

import base64
import contextlib
import hmac
import itertools
import json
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

RECORDED = Path(__file__).parent / "version1" / "exchanges.json"
TOKEN, NONCE = "recorded", "00" * 16
# Every value is a small integer, so no processor rounds differently.
X = [[1.0, 2.0], [3.0, -4.0]]


@contextlib.contextmanager
def remote_listener():
    back = nn.Linear(2, 2)
    back.load_state_dict({"weight": torch.tensor(X), "bias": torch.zeros(2)})
    optimizer = torch.optim.SGD(back.parameters(), lr=1.0)
    with serving(back, optimizer=optimizer, step="manual", token=TOKEN) as address:
        yield address
    assert back.bias.tolist() == [-2, -2]


def remote_connector(address):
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


SIDES = {"remote": (remote_connector, remote_listener), "link": (link_connector, link_listener)}


@contextlib.contextmanager
def fixed_randomness():
    """The numbers are counted apart from `secrets`, on which NumPy draws as it is imported."""
    with (
        mock.patch("secrets.token_hex", return_value=NONCE),
        mock.patch("gradwire._link.client.passes.random_number", side_effect=itertools.count(1001)),
    ):
        yield


def record(service):
    connector, listener = SIDES[service]
    with fixed_randomness(), listener() as address, tapped(address) as (tap, sent, received):
        in_thread(connector, tap).result()
    return {"connector": sent, "listener": received}


def frames_in(text):
    near, far = socket.socketpair()
    with near, far:
        near.sendall(base64.b64decode(text))
        near.close()
        return list(iter(lambda: read_frame(far), None))


def proof(side, first, second):
    transcript = b"gradwire link " + side.encode() + len(first).to_bytes(2, "little")
    return hmac.digest(TOKEN.encode(), transcript + first + second, "sha256")


def play(connected, service, side):
    """Plays `side` of the recording, and checks what the product says as the other."""
    recorded = {
        key: frames_in(text) for key, text in json.loads(RECORDED.read_text())[service].items()
    }
    other = "listener" if side == "connector" else "connector"
    assert recorded[side][1][3] == proof(
        side, recorded["connector"][0][3], recorded["listener"][0][3]
    )

    # A later release may say more in its HELLO, which changes the proofs.
    connected.sendall(encode_frame(*recorded[side][0]))
    hellos = {side: recorded[side][0][3], other: read_frame(connected)[3]}
    assert json.loads(hellos[other]).keys() >= json.loads(recorded[other][0][3]).keys()
    proofs = {key: proof(key, hellos["connector"], hellos["listener"]) for key in hellos}
    connected.sendall(encode_frame(2, fields=proofs[side]))
    assert read_frame(connected) == (2, 0, 0, proofs[other], b"")

    connected.sendall(b"".join(encode_frame(*frame) for frame in recorded[side][2:]))
    for kind, flags, number, fields, body in recorded[other][2:]:
        found = read_frame(connected)
        assert found[:3] == (kind, flags, number)
        if kind == 3:
            assert json.loads(found[3])["error"] == json.loads(fields)["error"]
        else:
            assert found[3].startswith(fields)
        assert_bit_equal(found[4] and gw.loads(found[4]), body and gw.loads(body))


@pytest.mark.parametrize("service", SIDES)
def test_a_recorded_connector_is_understood(service):
    with SIDES[service][1]() as address, raw_socket(address) as connected:
        play(connected, service, "connector")


@pytest.mark.parametrize("service", SIDES)
def test_a_recorded_listener_is_understood(service):
    with fixed_randomness(), socket.create_server(("127.0.0.1", 0)) as listening:
        listening.settimeout(30)
        connecting = in_thread(SIDES[service][0], listening.getsockname())
        with listening.accept()[0] as connected:
            connected.settimeout(30)
            play(connected, service, "listener")
            connecting.result(30)


def test_what_a_later_release_may_add_is_ignored():
    with serving(nn.Identity()) as address, raw_socket(address) as connected:
        connected.sendall(hello("remote", versions=[1, 2], novelty={"any": "thing"}))
        assert json.loads(read_frame(connected)[3])["versions"] == [1]
        connected.sendall(encode_frame(200, 1, 2, b"fields", bytes(100_000)))
        connected.sendall(encode_frame(8, 128, 1, bytes(16) + b"more", gw.dumps(((5,), {}))))
        assert gw.loads(read_frame(connected)[4]) == 5


def test_a_client_passes_over_what_a_later_server_may_send():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.settimeout(30)
        calling = in_thread(gw.Remote(listening.getsockname()))
        with listening.accept()[0] as connected:
            connected.sendall(hello("remote") + encode_frame(128) + encode_frame(200))
            connected.sendall(encode_frame(13, 128, 1, b"more", gw.dumps(5)))
            assert calling.result(30) == 5


def test_no_version_in_common_is_a_clear_error():
    with serving(nn.Identity()) as address, raw_socket(address) as connected:
        connected.sendall(hello("remote", versions=[2]))
        assert "link protocol [1], and the other [2]" in read_frame(connected)[3].decode()


if __name__ == "__main__":
    exchanges = {
        service: {side: base64.b64encode(data).decode() for side, data in record(service).items()}
        for service in SIDES
    }
    with open(sys.argv[1], "x") as file:
        print(json.dumps(exchanges, indent=1), file=file)
