"""Damaged, truncated, foreign and wrongly signed bytes, and options that make no sense."""

import io
import pickle

import pytest
import safetensors.torch
import torch

import gradwire as gw
from support.compare import assert_bit_equal
from support.routes import both_routes, both_routes_and_cut, leaf, send

KEY = b"a key that both sides hold"


@pytest.fixture(params=["loads", "stream", "load", "mmap"])
def read(request, tmp_path):
    """Each way to read a message, as a function of its bytes."""

    def read_by(message, **options):
        if request.param == "loads":
            return gw.loads(message, **options)
        if request.param == "stream":
            return gw.load(io.BytesIO(message), **options)
        (tmp_path / "a.gw").write_bytes(message)
        return gw.load(tmp_path / "a.gw", mmap=request.param == "mmap", **options)

    return read_by


def small_message(route, **options):
    x = leaf(3)
    return send(route, lambda: {"y": (x * 2).tanh(), "step": 4}, names={"x": x}, **options)[1]


def flipped(message, position):
    damaged = bytearray(message)
    damaged[position] ^= 1 << position % 8
    return damaged


def test_errors_share_one_base():
    for kind in gw.FormatError, gw.LimitError, gw.GraphError, gw.LinkError:
        assert issubclass(kind, gw.Error)
    assert issubclass(gw.LinkTimeout, gw.LinkError)
    assert issubclass(gw.Error, Exception)


@both_routes_and_cut
@pytest.mark.parametrize("graph", [True, False])
def test_a_flipped_bit_in_any_byte_is_found(route, graph):
    message = small_message(route)
    for position in range(len(message)):
        with pytest.raises(gw.FormatError):
            gw.loads(flipped(message, position), graph=graph)


def test_damage_to_tensor_data_is_called_damage(read):
    message = gw.dumps(torch.randn(800_000))
    for position in 5000, 2**20, len(message) - 5000:
        with pytest.raises(gw.FormatError, match=r"damaged|checksum"):
            read(flipped(message, position))


@both_routes
def test_a_message_cut_short_anywhere_is_called_truncated(route):
    message = small_message(route)
    for length in range(8, len(message)):
        with pytest.raises(gw.FormatError, match="truncated"):
            gw.loads(message[:length])


def test_a_truncated_file_is_called_truncated(read):
    message = gw.dumps(torch.randn(1000))
    for length in 20, 100, 2000, len(message) - 1:
        with pytest.raises(gw.FormatError, match="truncated"):
            read(message[:length])


def test_an_empty_file_is_an_error(read):
    with pytest.raises(gw.FormatError, match=r"empty|truncated"):
        read(b"")


def test_bytes_after_the_message_are_an_error():
    with pytest.raises(gw.FormatError):
        gw.loads(gw.dumps(1) + b"\0")


def torch_saved(**options):
    file = io.BytesIO()
    torch.save({"w": torch.ones(3)}, file, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (torch_saved, r"torch\.save"),
        (lambda: torch_saved(_use_new_zipfile_serialization=False), r"torch\.save"),
        (lambda: safetensors.torch.save({"w": torch.ones(3)}), "safetensors"),
        (lambda: pickle.dumps(list(range(100))), r"not a gradwire|pickle"),
        (lambda: b"Some text. " * 20, "not a gradwire"),
        (lambda: b"text", "not a gradwire"),
    ],
)
def test_a_foreign_file_is_recognised(make, text, read):
    with pytest.raises(gw.FormatError, match=text):
        read(make())


def test_a_signed_message_loads_with_its_key(read):
    tensor = torch.randn(300_000)
    assert_bit_equal(read(gw.dumps(tensor, key=KEY), key=KEY), tensor)


@pytest.mark.parametrize("senders_key", [None, b"another key"])
def test_a_key_demands_its_signature(senders_key, read):
    with pytest.raises(gw.FormatError, match="sign"):
        read(small_message("recorded", key=senders_key), key=KEY)


def test_a_signature_covers_every_byte():
    message = small_message("saved", key=KEY)
    for position in range(len(message)):
        with pytest.raises(gw.FormatError):
            gw.loads(flipped(message, position), key=KEY)


def test_the_signature_is_checked_before_anything_is_decoded(read):
    # Decoding would find that the weights are missing, which is a GraphError.
    layer = torch.nn.Linear(2, 2)
    message = gw.dumps(layer(leaf(1, 2)), model=layer, weights="ref", key=b"another key")
    with pytest.raises(gw.FormatError, match="sign"):
        read(message, key=KEY)


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "reference"},
        {"hooks": "ignore"},
        {"codec": "gzip"},
        {"record": "yes"},
        {"model": "front"},
        {"names": {"x": 3}},
        {"names": {3: torch.ones(1)}},
        {"key": 5},
        {"key": b""},
    ],
    ids=str,
)
def test_a_wrong_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        gw.dumps(leaf(2).exp(), **options)
