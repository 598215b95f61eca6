"""Addresses, tokens, TLS, limits and bad bytes. Every peer here is the test's own, on loopback."""

import contextlib
import json
import random
import socket
import ssl
import stat
import struct
import subprocess

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._transport.address import Address, parse_address
from gradwire._transport.frames import Kind
from support.compare import assert_bit_equal
from support.links import (
    BACKWARD,
    CALL,
    RUN_OPS,
    STEP,
    Calling,
    attach,
    encode_frame,
    hello,
    in_thread,
    linked,
    raw_session,
    raw_socket,
    read_frame,
    serving,
    tapped,
)

CALL_FIELDS = struct.pack("<QQ?B", 0, 1, False, 0)
OP_FAILED = 32
NO_ARGUMENTS = gw.dumps(((), {}, b"", []))


@pytest.mark.parametrize(
    ("given", "host", "port"),
    [
        ("127.0.0.1:7000", "127.0.0.1", 7000),
        ("tcp://localhost:1", "localhost", 1),
        (":7000", "127.0.0.1", 7000),
        (7000, "127.0.0.1", 7000),
        (("localhost", 5), "localhost", 5),
        ("[::1]:80", "::1", 80),
        ("unix:socket", "socket", None),
        ("unix:///run/socket", "/run/socket", None),
        ("./socket", "./socket", None),
    ],
)
def test_addresses(given, host, port):
    assert parse_address(given) == Address(host, port)
    assert parse_address(str(Address(host, port))) == Address(host, port)


@pytest.mark.parametrize(
    "given", ["localhost", "host:99999", "host:-1", "unix:", "http://a:1", None]
)
def test_bad_addresses(given):
    with pytest.raises(ValueError, match="an address is"):
        parse_address(given)


@pytest.mark.parametrize(
    "options",
    [{"timeout": None}, {"timeout": 0}, {"timeout": torch.inf}, {"token": ""}, {"codec": "gzip"}],
    ids=str,
)
def test_bad_options_fail_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        gw.Remote(1, **options)


def test_only_loopback_goes_without_a_token():
    # Resolving a literal address opens no socket, and comes before any bind or connect.
    for host in ("0.0.0.0", "::", "192.0.2.1"):
        with pytest.raises(gw.LinkError, match="token="):
            Address(host, 1).resolve(has_token=False)
        assert Address(host, 1).resolve(has_token=True)
    with gw.listen() as listener:
        assert listener.address.startswith("127.0.0.1:")


def test_a_unix_socket_is_private_and_replaces_only_a_dead_one(tmp_path):
    path = tmp_path / "socket"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with gw.listen(path):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        with pytest.raises(gw.LinkError, match="cannot listen"):
            gw.listen(path)
    path.write_text("precious")
    with pytest.raises(gw.LinkError, match="cannot listen"):
        gw.listen(path)
    assert path.read_text() == "precious"


def test_nobody_there(tmp_path):
    with pytest.raises(gw.LinkTimeout, match="could not connect"):
        gw.connect(tmp_path / "socket", timeout=0.1)
    with gw.listen(timeout=0.05) as listener, pytest.raises(gw.LinkTimeout, match="nobody"):
        listener.accept()


@pytest.mark.parametrize(
    ("server", "client", "message"),
    [("right", "wrong", "wrong"), ("right", None, "only one side"), (None, "any", "only one side")],
)
def test_tokens_must_match(server, client, message):
    with serving(nn.Identity(), token=server) as address:
        with pytest.raises(gw.LinkError, match=message):
            gw.Remote(address, token=client)(1)
        assert gw.Remote(address, token=server)(1) == 1


def test_the_token_never_crosses_and_a_recording_is_no_use():
    token = b"correct horse battery staple"
    with serving(nn.Identity(), token=token) as address:
        with tapped(address) as (tap, sent, received), gw.Remote(tap, token=token) as remote:
            assert remote("visible") == "visible"
        assert b"visible" in sent
        assert token not in sent + received
        with raw_socket(address) as again:
            again.sendall(sent)
            assert read_frame(again)[0] == Kind.HELLO
            assert b"token is wrong" in read_frame(again)[3]


def test_the_listener_proves_itself_too():
    def echo_the_proof():
        with impostor.accept()[0] as connected:
            read_frame(connected)
            connected.sendall(hello("link", nonce="00"))
            connected.sendall(encode_frame(Kind.PROOF, fields=read_frame(connected)[3]))
            read_frame(connected)

    with socket.create_server(("127.0.0.1", 0)) as impostor:
        in_thread(echo_the_proof)
        with pytest.raises(gw.LinkError, match="does not hold the token"):
            gw.connect(impostor.getsockname(), token="secret")


def test_the_wrong_kind_of_peer_is_told_so():
    with serving(nn.Identity()) as address, pytest.raises(gw.LinkError, match=r"Remote\(\)"):
        gw.connect(address)
    with gw.listen() as listener, pytest.raises(gw.LinkError, match=r"connect\(\)"):
        gw.Remote(listener.address)(1)


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A server's context with a new certificate for 127.0.0.1, and a client's that trusts it."""
    folder = tmp_path_factory.mktemp("tls")
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    )
    subprocess.run(request.split(), cwd=folder, check=True, capture_output=True)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(folder / "certificate.pem", folder / "key.pem")
    return server, ssl.create_default_context(cafile=folder / "certificate.pem")


def test_tls_hides_the_values(tls):
    with (
        serving(nn.Identity(), tls=tls[0], token="secret") as address,
        tapped(address) as (tap, sent, received),
    ):
        assert gw.Remote(tap, tls=tls[1], token="secret")("hidden text") == "hidden text"
    assert sent
    assert b"hidden text" not in sent + received


def test_tls_carries_large_messages_both_ways_at_once(tls):
    def exchange(link):
        x = torch.randn(3_000_000, requires_grad=True)
        ticket = link.send(x * 1)
        link.recv().square().sum().backward()
        ticket.backward()
        assert_bit_equal(x.grad, 2 * x)

    with linked(tls=tls[1], far={"tls": tls[0]}) as (near, far):
        other = in_thread(exchange, far)
        exchange(near)
        other.result()
        with pytest.raises(gw.LinkTimeout):
            near.recv(timeout=0.05)


def test_tls_mismatches_are_named(tls):
    with serving(nn.Identity(), tls=tls[0]) as address:
        with pytest.raises(gw.LinkError, match="certificate"):
            gw.Remote(address, tls=True)(1)
        with pytest.raises(gw.LinkError, match="tls="):
            gw.Remote(address)(1)
        assert gw.Remote(address, tls=tls[1])(1) == 1
    with serving(nn.Identity()) as address, pytest.raises(gw.LinkError, match="tls="):
        gw.Remote(address, tls=tls[1])(1)
    with pytest.raises(ValueError, match="server's SSLContext"):
        gw.listen(tls=True)


def test_a_message_over_the_peer_s_limit_is_never_sent():
    small = gw.Limits(message_bytes=4096)
    with serving(lambda size, *_: torch.ones(size), limits=small) as address:
        remote = gw.Remote(address, limits=small)
        with pytest.raises(gw.LimitError, match="allow 4096"):
            remote(1, torch.ones(2000))
        with pytest.raises(gw.LimitError, match="allow 4096"):
            remote(2000)
        assert remote(2).tolist() == [1, 1]


def test_a_slow_reader_gets_the_weights_of_one_moment():
    back = Calling(lambda self: self.weight, weight=nn.Parameter(torch.zeros(8_000_000)))
    with serving(back) as address, raw_session(address) as slow:
        slow.sendall(encode_frame(CALL, 0, 1, CALL_FIELDS, NO_ARGUMENTS))
        slow.recv(1, socket.MSG_PEEK)
        nn.init.ones_(back.weight)
        assert not gw.loads(read_frame(slow)[4]).any()


def test_a_full_server_makes_a_client_wait():
    with serving(nn.Identity(), limits=gw.Limits(connections=1)) as address:
        with gw.Remote(address) as first:
            pending = first(torch.ones(1, requires_grad=True))
            with pytest.raises(gw.LinkTimeout, match="1 connections"):
                gw.Remote(address, timeout=1.0)(1)
            pending.backward()
        assert gw.Remote(address)(2) == 2


def test_messages_that_pile_up_are_limited():
    with linked(limits=gw.Limits(pending=3)) as (near, far):
        ticket = near.send(torch.ones(1, requires_grad=True))
        for number in range(4):
            far.send(number)
        with pytest.raises(gw.LimitError, match="more than 3 messages"):
            ticket.backward()


def test_silent_strangers_hold_up_nobody():
    with (
        serving(nn.Identity(), limits=gw.Limits(connections=1)) as address,
        contextlib.ExitStack() as stack,
    ):
        strangers = [stack.enter_context(raw_socket(address)) for _ in range(140)]
        assert gw.Remote(address)(1) == 1
        assert strangers[0].recv(1) == b""


GARBAGE = {
    "text": b"GET / HTTP/1.1\r\n\r\n",
    "noise": random.Random(0).randbytes(5000),
    "half a header": encode_frame(CALL)[:20],
    "a bad checksum": encode_frame(CALL)[:-1] + b"?",
    "damaged fields": encode_frame(CALL, fields=CALL_FIELDS)[:-1] + b"!",
    "a huge body": encode_frame(CALL, body_size=1 << 62),
    "half a body": encode_frame(CALL, 0, 1, CALL_FIELDS, b"abc", body_size=100_000),
    "a request out of order": encode_frame(CALL, 0, 2, CALL_FIELDS, NO_ARGUMENTS),
    "short fields": encode_frame(CALL, 0, 1, b"", NO_ARGUMENTS),
    "an ATTACH with no session": encode_frame(Kind.ATTACH, fields=b"{}"),
    "an unknown kind": encode_frame(99),
    "a link's frame": encode_frame(Kind.MESSAGE),
    "a deep HELLO": encode_frame(Kind.HELLO, fields=b"[" * 5000),
    "a HELLO with no timeout": hello("remote", timeout="soon"),
}


@pytest.fixture(scope="module")
def server():
    with serving(nn.Tanh(), timeout=0.5) as address:
        yield address


def assert_still_serving(address):
    assert gw.Remote(address)(torch.zeros(1)).tolist() == [0]


@pytest.mark.parametrize("greetings", range(3))
@pytest.mark.parametrize("name", GARBAGE)
def test_garbage_ends_only_its_own_connection(server, name, greetings):
    with raw_socket(server) as connected:
        connected.sendall(b"".join([hello("remote"), attach(name)][:greetings]) + GARBAGE[name])
        while frame := read_frame(connected):
            assert frame[0] in (
                Kind.HELLO,
                Kind.ATTACHED,
                Kind.FAILURE,
                Kind.GOODBYE,
                Kind.HEARTBEAT,
            )
    assert_still_serving(server)


def test_bad_requests_are_answered_with_their_error(server):
    requests = [
        (CALL, CALL_FIELDS, b"not a message", "FormatError"),
        (CALL, CALL_FIELDS, bytes(100_000), "FormatError"),
        (CALL, CALL_FIELDS, gw.dumps([1, 2, 3]), "FormatError"),
        (CALL, CALL_FIELDS, gw.dumps(((), {}, b"mode", [])), "FormatError"),
        (CALL, CALL_FIELDS, gw.dumps(((), {}, b"", [5])), "FormatError"),
        (BACKWARD, bytes(27), b"", "FormatError"),
        (BACKWARD, bytes(27), gw.dumps(({}, [])), "GraphError"),
        (STEP, bytes(9), gw.dumps({}), "GraphError"),
    ]
    with raw_session(server) as connected:
        for number, (kind, fields, body, error) in enumerate(requests, start=1):
            connected.sendall(encode_frame(kind, 0, number, fields, body))
            answer = read_frame(connected)
            assert answer[:3] == (Kind.FAILURE, 0, number)
            assert json.loads(answer[3])["error"] == error
    assert_still_serving(server)


def test_a_bad_batch_of_ops_is_reported_in_each_later_reply(server):
    with raw_session(server) as connected:
        connected.sendall(encode_frame(RUN_OPS, 0, 1, bytes(10), gw.dumps([1, 2, 3])))
        connected.sendall(encode_frame(CALL, 0, 2, CALL_FIELDS, NO_ARGUMENTS))
        for number in (1, 2):
            kind, flags, answered, _, body = read_frame(connected)
            assert (kind, flags & OP_FAILED, answered) == (Kind.REPLY, OP_FAILED, number)
            assert "not an op record" in gw.loads(body)[-1]
    assert_still_serving(server)
