"""A record whose tables do not fit its program is refused, by whatever reads it."""

import contextlib
import random
import warnings

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._cli import main
from gradwire._format.steps import Step
from support.mutations import LIMITS, mutated
from support.processes import in_fresh_process
from support.steps import mlp, recorded


def small_record():
    model = mlp(nn.Dropout())[:3]
    return recorded(model, torch.optim.SGD(model.parameters(), 0.1), torch.ones(1, 16))


def first_row(*row):
    return lambda rows: [row, *rows[1:]]


@pytest.mark.parametrize(
    ("field", "change", "problem"),
    [
        ("version", lambda _: 2, "newer gradwire"),
        ("program", lambda _: b"", "no program"),
        ("values", lambda rows: rows[:-1], "another program"),
        ("values", first_row(99, 0, False, False), "geometry is out of range"),
        ("values", first_row(0, 5, False, False), "later memory"),
        ("places", first_row("sideways", -1, -1, -1), "unknown phase"),
        ("places", first_row("forward", 99, -1, -1), "call is out of range"),
        ("places", first_row("forward", -1, 7, -1), "origin"),
        ("places", first_row("forward", -1, -1, 99), "line is out of range"),
        ("geometries", first_row("float32", (-1,), (1,), "cpu"), "out of range"),
        ("geometries", first_row("float32", (1,), (), "cpu"), "wrong fields"),
        ("lines", first_row(1, 1), "wrong fields"),
        ("outline", lambda parts: [[], *parts[1:]], "module is out of range"),
        ("outputs", lambda _: [10**6], "value is out of range"),
        ("roles", lambda _: {}, "no role"),
        ("stored", lambda _: {}, "missing"),
    ],
)
def test_a_table_that_is_wrong(field, change, problem, monkeypatch, tmp_path, capsys):
    payload = small_record()._to_step().to_payload()
    monkeypatch.setattr(Step, "to_payload", lambda _: payload | {field: change(payload[field])})
    gw.save(small_record(), path := tmp_path / "wrong.gw")
    for read in gw.load, gw.replay, gw.diff, gw.describe:
        with pytest.raises(gw.FormatError, match=problem):
            read(path)
    for command in "verify", "inspect":
        assert main([command, str(path)]) == 1
        assert problem in capsys.readouterr().err


def test_a_tensor_that_is_not_what_its_table_says(monkeypatch):
    payload = small_record()._to_step().to_payload()
    payload["stored"][0] = torch.zeros(3)
    monkeypatch.setattr(Step, "to_payload", lambda _: payload)
    with pytest.raises(gw.FormatError, match="another shape"):
        gw.loads(gw.dumps(small_record()))


def test_a_flipped_bit_or_a_lost_end():
    message = gw.dumps(small_record())
    for at in range(0, len(message), 101):
        for wrong in message[:at], message[:at] + bytes([message[at] ^ 4]) + message[at + 1 :]:
            with pytest.raises(gw.FormatError):
                gw.diff(wrong)


def compare_mutations(count):
    """Returns how many were compared. Anything but a verdict or a gradwire.Error is a finding."""
    record, dice, compared = small_record(), random.Random(0), 0
    message, limits = gw.dumps(record), LIMITS._replace(replay_bytes=1 << 24)
    warnings.simplefilter("ignore")
    for _ in range(count):
        wrong = mutated(message, dice)
        with contextlib.suppress(gw.Error):
            str(gw.describe(wrong, limits=limits))
        with contextlib.suppress(gw.Error):
            str(gw.describe(gw.replay(wrong, limits=limits)))
        with contextlib.suppress(gw.Error):
            gw.diff(record, wrong, limits=limits).to_html()
            compared += 1
    return compared


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.timeout(1200)
def test_changed_metadata_with_repaired_checksums(count):
    assert 0 < in_fresh_process(compare_mutations, count, timeout=1100) < count
